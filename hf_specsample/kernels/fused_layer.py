"""The fast path of a whole Llama-family decoder layer, on its own weights and the call's own cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..memory import memory_of
from .attention import is_sdpa, sight
from .faults import attempt
from .growth import Growth, growing_layer, visible
from .linear import Matrix
from .run_ahead import RunAhead, Step
from .stack import Stack, Unsuitable, cache_records, compile_workers
from .swap import own_state
from .tensors import fits_view, is_inference, is_long_prompt, is_plain, leaves_to_torch

# Arguments that the layer reads, or that change nothing in it. Any other must be None or False.
_KNOWN_ARGUMENTS = {"attention_mask", "position_embeddings", "position_ids", "use_cache", compat.CACHE_KEYWORD}
_KNOWN_ARGUMENTS |= {"output_hidden_states", "return_dict", "cache_position", "token_type_ids"}

_MOST_ROWS_AHEAD = 128  # beyond this, every layer's states would take much memory, to save little time
_CHECKED_TOKENS = 3
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}  # of the relative distance


class FusedLayer:
    """It looks at the layer again whenever a hook, a part or a weight has been added, removed or replaced."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, growth: Growth, ahead: RunAhead) -> None:
        self.follower: tuple[nn.Module, FusedLayer] | None = None  # the model's next layer, and its fast path
        self._dtype, self._growth, self._ahead = dtype, growth, ahead
        self._findings: dict[Any, bool] = memory_of(model).kernels.setdefault("layers", {})
        self._parts: list[nn.Module] = []
        self._seen: list[Any] | None = None
        self._stack: Stack | None = None
        compile_workers(dtype)  # now, while a fault can still be survived

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if len(args) != 1 or not is_plain(args[0], self._dtype):
            self._ahead.drop()
            return None
        if (states := self._ahead.result(layer, args[0], kwargs)) is not None:
            return states
        first = self._step(layer, args[0], kwargs) if _is_plain_call(kwargs) else None
        return None if first is None else self._ahead.run([first, *self._steps_after(first)])

    def _steps_after(self, step: Step) -> Iterator[Step]:
        """Up to a user's hook, or to a layer with another kind of cache, which gets another mask."""
        batch, tokens, _ = step.work.inputs.shape
        if not self._ahead.pays or batch * tokens > _MOST_ROWS_AHEAD or compat.has_users_hooks(step.layer):
            return
        follower = self.follower
        while follower is not None and not compat.has_users_hooks(follower[0]):
            layer, path = follower
            following = path._step(layer, step.work.states, step.kwargs)
            if following is None or type(following.cached) is not type(step.cached):
                return
            yield following
            step, follower = following, path.follower

    def _step(self, layer: Any, inputs: Tensor, kwargs: dict[str, Any]) -> Step | None:
        if self._seen != compat.wiring(self._parts):
            self._parts = list(layer.modules())
            self._seen = compat.wiring(self._parts)
            self._stack = attempt(lambda: self._checked_stack(layer))
        attention, stack = compat.children_by_name(layer)["self_attn"], self._stack
        if stack is None or not is_sdpa(attention) or (attention.training and attention.attention_dropout):
            return None
        cached = growing_layer(kwargs[compat.CACHE_KEYWORD], attention.layer_idx)
        mask, turns = kwargs.get("attention_mask"), kwargs.get("position_embeddings")
        if cached is None or turns is None or not _fits(stack, inputs, turns):
            return None
        batch, tokens, _ = inputs.shape
        new = inputs.as_strided((batch, stack.kv_heads, tokens, stack.size), (0, 0, 0, 0))  # only a shape
        room = self._growth.make_room(cached, new, new)
        if room is None:
            return None
        keys, values = (visible(cached, states, tokens) for states in room)
        length = keys.shape[2]
        if mask is not None and not fits_view(mask, torch.bool, (batch, stack.heads, tokens, length)):
            return None
        seen = sight(length, mask, causal=mask is None and tokens > 1)
        is_prompt = is_long_prompt(tokens) or not cached.get_seq_length()
        work = stack.prepare(inputs.contiguous(), turns, cache_records([(keys, values)]), seen, is_prompt=is_prompt)
        return Step(layer, kwargs, work, cached, (cached.keys, cached.values), room)

    def _checked_stack(self, layer: Any) -> Stack | None:
        if not compat.has_stock_parts(layer) or not layer.self_attn.is_causal:
            return None
        if any(compat.has_users_hooks(part) or _is_patched(part) for part in self._parts[1:]):
            return None
        if not all(is_plain(weight, self._dtype) for weight in layer.parameters()):
            return None
        try:
            stack = Stack([layer], self._dtype, _own_matrix)
        except Unsuitable:
            return None
        kind = (type(layer), self._dtype, getattr(layer.self_attn, "use_rope", True))
        if kind not in self._findings and is_sdpa(layer.self_attn):
            self._findings[kind] = _agrees(stack, layer)
        return stack if self._findings.get(kind) else None


def _fits(stack: Stack, inputs: Tensor, turns: Sequence[Tensor]) -> bool:
    if inputs.ndim != 3 or not inputs.numel():
        return False
    batch, tokens, hidden = inputs.shape
    if hidden != stack.hidden or leaves_to_torch(stack.dtype, tokens):
        return False
    return len(turns) == 2 and all(fits_view(turn, stack.dtype, (batch, tokens, stack.size)) for turn in turns)


def _is_plain_call(kwargs: dict[str, Any]) -> bool:
    if kwargs.get(compat.CACHE_KEYWORD) is None or kwargs.get("is_causal") is False:
        return False
    if not is_inference() or compat.has_global_hooks():
        return False
    return all(name in _KNOWN_ARGUMENTS or value is None or value is False for name, value in kwargs.items())


def _is_patched(part: nn.Module) -> bool:
    return "forward" in own_state(part) or compat.is_compiled(part) or not compat.is_stock(type(part).forward)


def _own_matrix(projection: Any) -> Matrix:
    return Matrix(projection.weight.detach(), None if projection.bias is None else projection.bias.detach())


def _agrees(stack: Stack, layer: Any) -> bool:
    """With the layer's own code, on a few random tokens. It guards against a transformers that has changed."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    inputs = (0.01 * noise(1, _CHECKED_TOKENS, stack.hidden)).to(stack.dtype)  # small, or it would hide the rest
    angles = noise(1, _CHECKED_TOKENS, stack.size // 2).repeat(1, 1, 2)
    turns = (angles.cos().to(stack.dtype), angles.sin().to(stack.dtype))
    keys, values = inputs.new_empty((2, 1, stack.kv_heads, _CHECKED_TOKENS, stack.size))
    seen = sight(_CHECKED_TOKENS, None, causal=True)
    actual = stack.run(inputs, turns, cache_records([(keys, values)]), seen, is_prompt=False).float()
    expected = type(layer).forward(layer, inputs, position_embeddings=turns).float()
    return bool((actual - expected).norm() <= _TOLERANCE[stack.dtype] * expected.norm())
