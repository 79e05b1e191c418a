"""Teacher-forced passes that never hold logits for more than one chunk of positions."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..runners import compat
from ..runners.cpu.swap import fast_kernels
from ..sampling.vocabulary import align, embeddable
from .losses import Loss, bucketed, likeliest, log_probs
from .samples import Sample, cached_top

CHUNK = 256  # positions
_ORDINARY_TOKEN = 3  # the lowest ids are often padding, whose logits may all be zero
# For a slice of positions: the target's log-probabilities, and their tokens unless they cover the vocabulary.
Reference = Callable[[slice], tuple[Tensor, Tensor | None]]


@contextlib.contextmanager
def frozen(model: torch.nn.Module) -> Iterator[None]:
    """No dropout and no gradients, and afterwards the model as it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), fast_kernels([compat.base_model(model)]):
            yield
    finally:
        for module, training in modes:
            module.training = training


def padded(rows: Sequence[Sequence[int]], *, left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and their mask, both [rows, longest]."""
    longest = max(map(len, rows))
    gaps = [[-1] * (longest - len(row)) for row in rows]
    ids = torch.tensor([[*gap, *row] if left else [*row, *gap] for gap, row in zip(gaps, rows, strict=True)])
    return ids.clamp(min=0), (ids >= 0).long()


def decoder_start(model: Any) -> int | None:
    """The token that an encoder-decoder's answer follows; None for a decoder-only model."""
    base = compat.base_model(model)
    if not base.config.is_encoder_decoder:
        return None
    configs = (base.generation_config, base.config)
    tokens = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in configs)
    if (start := next((token for token in tokens if token is not None), None)) is None:
        raise ValueError(f"{type(base).__name__} has no decoder_start_token_id")
    return int(start)


class Scorer:
    """A model split before its output layer, which then runs on supervised positions only."""

    def __init__(self, model: Any, start: int | None) -> None:
        self.model = model
        self._start = start
        self._base = compat.base_model(model)
        self._head = self._base.get_output_embeddings()
        if self._head is None or self._base.main_input_name != "input_ids":
            raise ValueError(
                f"{type(self._base).__name__} cannot be distilled: it needs text input and an output layer"
            )
        raw: list[Tensor] = []
        with frozen(model), self._head.register_forward_hook(lambda _, args, output: raw.append(output.clone())):
            logits = model(**self._one_token()).logits
        if len(raw) != 1:
            raise ValueError(f"{type(self._base).__name__} cannot be distilled: it does not call its output layer once")
        self.vocab_size: int = logits.shape[-1]
        self._head_is_last = torch.equal(raw[0].float().cpu(), logits.float().cpu())

    def readable(self, ids: Tensor) -> Tensor:
        size = self._base.config.get_text_config(decoder=True).vocab_size
        size = getattr(self._base.get_input_embeddings(), "num_embeddings", size)
        return embeddable(ids, size).to(compat.input_device(self._base))

    def hidden(self, samples: Sequence[Sample], wrapper: Any = None) -> Tensor:
        """The states that predict each answer token, [tokens, hidden]. `wrapper` is the model under DDP, if any."""
        if self._start is None:
            ids, mask = padded([(*sample.prompt, *sample.answer[:-1]) for sample in samples])
            inputs = dict(input_ids=self.readable(ids))
            spans = [(len(sample.prompt) - 1, sample.length - 1) for sample in samples]
        else:
            prompts, mask = padded([sample.prompt for sample in samples])
            ids, _ = padded([(self._start, *sample.answer[:-1]) for sample in samples])
            inputs = dict(input_ids=self.readable(prompts), decoder_input_ids=self.readable(ids))
            spans = [(0, len(sample.answer)) for sample in samples]
        states: list[Tensor] = []

        def intercept(_: Any, args: tuple[Tensor, ...]) -> Tensor:
            states.append(args[0][:, -ids.shape[1] :])  # a tuned prompt adds positions in front
            return args[0][:, -1:]

        with self._head.register_forward_pre_hook(intercept):
            model = self.model if wrapper is None else wrapper
            model(**inputs, attention_mask=mask.to(inputs["input_ids"].device), use_cache=False)
        return torch.cat([row[start:end] for row, (start, end) in zip(states[0], spans, strict=True)])

    def logits(self, hidden: Tensor) -> Tensor:
        """[positions, hidden] to [positions, vocabulary]."""
        if self._head_is_last:
            return self._head(hidden)
        # The model caps, scales or shifts its logits. Swapping `hidden` into a one-token pass applies its own code.
        with self._head.register_forward_pre_hook(lambda _, args: hidden[None].to(args[0].device)):
            return self.model(**self._one_token()).logits[0]

    def _one_token(self) -> dict[str, Any]:
        ids = self.readable(torch.full((1, 1), _ORDINARY_TOKEN))
        inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        return inputs if self._start is None else inputs | dict(decoder_input_ids=ids)


def cached_reference(samples: Sequence[Sample]) -> Reference:
    tokens, values = cached_top(samples)
    return lambda chunk: (values[chunk], tokens[chunk])


def live_reference(target: Scorer, hidden: Tensor, temperature: float) -> Reference:
    def reference(chunk: slice) -> tuple[Tensor, None]:
        with frozen(target.model), torch.autocast(hidden.device.type, enabled=False):
            return log_probs(target.logits(hidden[chunk]), temperature), None

    return reference


def top_probabilities(target: Scorer, samples: Sequence[Sample], temperature: float, k: int) -> tuple[Tensor, Tensor]:
    with frozen(target.model):
        parts = [likeliest(log_probs(target.logits(h), temperature), k) for h in target.hidden(samples).split(CHUNK)]
    return torch.cat([tokens for tokens, _ in parts]), torch.cat([values for _, values in parts])


def compare(
    measures: Sequence[Loss],
    logits: Callable[[Tensor], Tensor],
    hidden: Tensor,
    reference: Reference,
    *,
    vocab_size: int,
    temperature: float,
    chunk_size: int | None = None,
) -> Tensor:
    """Each measure at each position, [measures, positions]. `logits` is the draft's output layer."""

    def measure(states: Tensor, chunk: slice) -> Tensor:
        expected, tokens = reference(chunk)
        values = log_probs(align(logits(states), vocab_size), temperature)
        if tokens is not None:
            values = bucketed(values, tokens.to(values.device))
        return torch.stack([function(expected.to(values.device), values) for function in measures])

    chunk_size = chunk_size or CHUNK
    *early, last = [slice(start, start + chunk_size) for start in range(0, len(hidden), chunk_size)]
    # The backward pass rebuilds each chunk's logits. It starts at the last chunk, so that one may keep its own.
    parts = [checkpoint(measure, hidden[chunk], chunk, use_reentrant=False) for chunk in early]
    return torch.cat([*parts, measure(hidden[last], last)], -1)
