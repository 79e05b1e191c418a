"""Where the server gets its one model. Whatever name a request holds, nothing else is ever loaded."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf

from ..checkpoints.checkpoint import Checkpoint
from .guards import without_files
from .model import ServedModel, log


@dataclass(frozen=True)
class Source:
    """It is pickled for the worker process, which alone calls `load`."""

    name: str
    trust_remote_code: bool
    load: Callable[[], ServedModel]

    def configs(self) -> tuple[tf.PreTrainedConfig, tf.GenerationConfig]:
        checkpoint = self._checkpoint()
        if checkpoint.config.is_encoder_decoder and not checkpoint.reads_audio():
            raise ValueError(
                f"{self.name!r} is an encoder-decoder model, whose replies transformers' server cuts short"
            )
        try:
            return checkpoint.config, tf.GenerationConfig.from_pretrained(checkpoint.base)
        except OSError:  # none was saved
            return checkpoint.config, tf.GenerationConfig.from_model_config(checkpoint.config)

    def processor(self) -> Any:
        checkpoint = self._checkpoint()
        processor = tf.AutoProcessor.from_pretrained(checkpoint.base, trust_remote_code=self.trust_remote_code)
        if not isinstance(processor, tf.ProcessorMixin):
            return checkpoint.required_tokenizer()  # an adapter may bring its own
        processor.apply_chat_template = without_files(processor.apply_chat_template)
        return processor

    def model(self) -> ServedModel:
        # OpenMP keeps a team for each thread that has used it, and waits less eagerly once they outnumber the cores.
        # The server generates on a thread of its own, so this work goes on one that ends.
        with ThreadPoolExecutor(1) as thread:
            model = thread.submit(self._warmed_model).result()
        log.info("Ready.")
        return model

    def _warmed_model(self) -> ServedModel:
        with torch.random.fork_rng(devices=[]):  # the server has set its seed already
            model = self.load()
            model.warm_up()
        return model

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint.find(self.name, self.trust_remote_code)
