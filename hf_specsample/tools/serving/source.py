"""Where the server gets its one model. Whatever name a request holds, nothing else is ever loaded."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf

from ...plugin.checkpoints.checkpoint import Checkpoint
from .guards import render_checked
from .model import ServedModel, log


@dataclass(frozen=True)
class Source:
    """It is pickled for the worker process, which alone calls `load`."""

    name: str
    trust_remote_code: bool
    template_values: dict[str, Any]  # from the command line
    load: Callable[[], ServedModel]

    def configs(self) -> tuple[tf.PreTrainedConfig, tf.GenerationConfig]:
        checkpoint = self._checkpoint()
        if checkpoint.config.is_encoder_decoder and not checkpoint.reads_audio():
            raise ValueError(
                f"{self.name!r} is an encoder-decoder model, whose replies transformers' server cuts short"
            )
        return checkpoint.config, checkpoint.generation_config()

    def processor(self) -> Any:
        processor = self._checkpoint().processor()
        processor.apply_chat_template = functools.partial(render_checked, processor, self.template_values)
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
