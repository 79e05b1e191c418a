"""The one dispatcher behind every entry point."""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..config import SpeculativeConfig
from ..engine.decode import decode
from ..engine.request import Request
from ..memory import memory_of
from ..runners import compat
from ..runners.base import Prepared
from ..runners.cpu.swap import fast_kernels
from ..sampling.private import PrivateDraws
from ..stats import SpeculativeStats
from . import routing
from .arguments import take_request
from .call import OWN_ARGUMENTS, Call, take_stop_strings
from .options import Options, take_seed

# The model whose call is being left to stock `generate`, which may pass through that model's `enable` once more.
_left_to_stock: contextvars.ContextVar[Any] = contextvars.ContextVar("left_to_stock", default=None)


def last_stats(model: torch.nn.Module) -> SpeculativeStats | None:
    """The stats of the latest speculative call on `model` to finish, in any thread; None before the first."""
    return memory_of(compat.base_model(model)).stats


def dispatch(
    model: Any,
    stock: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    attached: Options | None = None,
) -> Any:
    """Run `stock`, the `generate` that `model` would have had, with our loop in place of its own."""
    if isinstance(kwargs.get("custom_generate"), str):
        return stock(*args, **kwargs)  # a repository decodes this call, and may be an export that takes our options
    call = Call(model, stock, args, kwargs)
    if attached is None or _left_to_stock.get() is call.base:
        attached = {}
    if _is_ours(call.kwargs.get("custom_generate")) or not (attached or call.speculates()):
        return stock(*args, **{name: value for name, value in kwargs.items() if name not in OWN_ARGUMENTS})
    streamer = None if call.kwargs.get("streamer") is None else _Stream(call.kwargs["streamer"])
    try:
        request, output = _route(call, stock, streamer, attached)
    finally:
        if streamer is not None:
            streamer.close()
    memory_of(call.base).stats = request.stats
    if isinstance(output, tf.utils.ModelOutput):
        output.speculative_stats = request.stats
    return output


def _route(call: Call, stock: Callable[..., Any], streamer: "_Stream | None", attached: Options) -> tuple[Request, Any]:
    if streamer is not None:
        call.kwargs["streamer"] = streamer
    if reason := routing.why_untouched(call):
        call.take("predicted_ids")
        request = Request(call.base, SpeculativeConfig(seed=take_seed(call, attached)))
        return request, _run_stock(call, stock, request, reason)
    request = take_request(call, attached)
    if reason := routing.why_without_draft(call):
        return request, _run_stock(call, stock, request, reason)
    take_stop_strings(call)
    # Our kernels would only use up the compile budget of a model that `generate` is about to compile.
    wants_kernels = request.config.fast_kernels and not compat.compiles_on_cpu(call.setting("compile_config"))
    with fast_kernels([model for model in (call.base, request.draft) if model is not None and wants_kernels]):
        output = stock(*call.args, **call.kwargs | {"custom_generate": _as_loop(functools.partial(_decode, request))})
    if not request.stats.rounds:
        request.fall_back(f"{type(call.base).__name__}.generate did not reach the standard decoding loop")
    return request, output


def _decode(request: Request, call: Prepared, ids: Tensor, processors: Any, criteria: Any, main_input: Any) -> Any:
    request.main_input = main_input
    output = decode(request, call, ids, processors, criteria)
    if request.streamer is not None:
        request.streamer.end()
    return output


def inside_generate(stock: Callable[..., Any], then: Callable[..., Any], **kwargs: Any) -> Any:
    """`then(call, ids, processors, criteria)`, once `stock` has prepared those from `kwargs`."""
    return stock(**kwargs, custom_generate=_as_loop(lambda *prepared, main_input: then(*prepared)))


def _as_loop(then: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, as PEFT and transformers inspect it. Stock `generate` calls it with everything prepared."""

    def custom_generate(
        model: tf.PreTrainedModel,
        input_ids: Tensor,
        logits_processor: tf.LogitsProcessorList,
        stopping_criteria: tf.StoppingCriteriaList,
        generation_config: tf.GenerationConfig,
        inputs_tensor: Tensor | None = None,
        **model_kwargs: Any,
    ) -> Any:
        call = Prepared(model, generation_config, model_kwargs)
        return then(call, input_ids, logits_processor, stopping_criteria, main_input=inputs_tensor)

    return custom_generate


def _is_ours(custom_generate: Any) -> bool:
    """An enabled model sees the call again when a wrapper or `hf_specsample.generate` has dispatched it."""
    return getattr(custom_generate, "__module__", None) == __name__


class _Stream:
    """The caller's streamer, which must be ended after an exception too, or its reader would wait for ever."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._open = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def put(self, tokens: Tensor) -> None:
        self._open = True
        self._streamer.put(tokens)

    def end(self) -> None:
        self._open = False
        self._streamer.end()

    def close(self) -> None:
        if self._open:
            self.end()


def _run_stock(call: Call, stock: Callable[..., Any], request: Request, reason: str) -> Any:
    request.fall_back(reason)
    mark = _left_to_stock.set(call.base)
    try:
        seed = request.config.seed
        with contextlib.nullcontext() if seed is None else PrivateDraws(seed):
            return stock(*call.args, **call.kwargs)
    finally:
        _left_to_stock.reset(mark)
