"""A gated delta-net layer over the KV store, in PyTorch: for the modules and cuda runners, and the kernel's reference.

transformers' own `forward` has one length for all rows, and loops in Python over a draft. This calls the same
submodules, and takes up to `_CHUNK` tokens in a fixed number of operations that read nothing back from the device.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .modules import PassCache
from .recurrence import Recurrence, Sizes, advanced

_CHUNK = 64  # tokens
_LENGTH_EPSILON = 1e-6
_FASTEST_DECAY = -60.0  # its logarithm


def delta_net(cache: PassCache, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """In place of `module.forward`."""
    states = args[0] if args else kwargs["hidden_states"]
    inputs, gates, betas, decays = _projected(module, states)
    sizes = Sizes(inputs.shape[2], module.conv_kernel_size, module.num_v_heads, module.head_k_dim, module.head_v_dim)
    held, places = cache.recurrence(module.layer_idx, sizes, inputs)
    positions, real, goals = (part.to(inputs.device) for part in places)
    starts = positions.masked_fill(~real, 2**30).amin(1, keepdim=True).where(real.any(1, keepdim=True), 0)

    mixed = _convolved(module.conv1d, held, inputs, starts, real)
    queries, keys, values = mixed.float().split([module.key_dim, module.key_dim, module.value_dim], 2)
    queries, keys = (_unit_heads(part, sizes) for part in (queries, keys))
    values = values.unflatten(2, (sizes.heads, -1)).transpose(1, 2)
    powers = -module.A_log.float().exp() * nn.functional.softplus(decays.float() + module.dt_bias)
    # Padding leaves the state as it is.
    powers, betas = (
        part.where(real[..., None], 0).mT[..., None] for part in (powers.clamp(min=_FASTEST_DECAY), betas.sigmoid())
    )

    state, outputs, updates = held.state_at(starts), [], []
    chunks = (part.split(_CHUNK, 2) for part in (queries * sizes.key**-0.5, keys, values, betas.float(), powers))
    for query, key, value, beta, power in zip(*chunks, strict=True):
        output, update = _chunk(state, query, key, value, beta, power)
        outputs.append(output)
        updates.append(update)
        if real.shape[1] > _CHUNK:
            state = advanced(state, key, update, power)
    _record(held, inputs, (keys, torch.cat(updates, 2), powers), positions, real, starts, goals)
    output = torch.cat(outputs, 2).transpose(1, 2).to(inputs.dtype)
    output = module.norm(output.reshape(-1, sizes.value), gates.reshape(-1, sizes.value))
    return module.out_proj(output.reshape(*real.shape, -1))


def _projected(module: Any, states: Tensor) -> tuple[Tensor, ...]:
    """The convolution's inputs, the output gates, the betas and the decays."""
    if not hasattr(module, "in_proj_ba"):
        return tuple(own(states) for own in (module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a))
    *parts, gates, betas, decays = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(states), module.in_proj_ba(states)
    )
    return torch.cat([part.flatten(2) for part in parts], 2), gates, betas, decays


def _convolved(convolution: Any, held: Recurrence, inputs: Tensor, starts: Tensor, real: Tensor) -> Tensor:
    """Each row's tokens are moved up to its earlier ones, past any padding, and back afterwards."""
    earlier = held.sizes.taps - 1
    places = (real.cumsum(1) - 1).where(real, real.shape[1])[..., None].expand_as(inputs) + earlier
    line = nn.functional.pad(held.inputs_before(starts, earlier), (0, 0, 0, real.shape[1] + 1))
    mixed = convolution(line.scatter(1, places, inputs).mT).mT.gather(1, places)
    return nn.functional.silu(mixed).where(real[..., None], 0)


def _unit_heads(values: Tensor, sizes: Sizes) -> Tensor:
    """[rows, heads, tokens, size], each of length 1, and repeated for the value heads that share it."""
    heads = values.unflatten(2, (-1, 1, sizes.key))
    heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + _LENGTH_EPSILON)
    return heads.expand(-1, -1, -1, sizes.heads // heads.shape[2], -1).flatten(2, 3).transpose(1, 2)


def _chunk(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, powers: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the updates. Each update depends on the earlier ones, by a triangular system."""
    total = powers.cumsum(2)
    between = (total - total.mT).tril().exp().tril()  # the decay from each token to each later one
    wanted = betas * (values - total.exp() * (keys @ state))
    updates = torch.linalg.solve_triangular(betas * between * (keys @ keys.mT), wanted, upper=False, unitriangular=True)
    return total.exp() * (queries @ state) + (between * (queries @ keys.mT)) @ updates, updates


def _record(
    held: Recurrence, inputs: Tensor, parts: tuple[Tensor, ...], positions: Tensor, real: Tensor, *ends: Tensor
) -> None:
    """Bring the states up to their goals, and put the latest tokens in the rings. It is harmless to do so twice."""
    (keys, updates, powers), (starts, goals) = parts, ends
    goals = goals.minimum(starts + real.sum(1, keepdim=True)).maximum(held.positions)
    is_early = (real & (positions < goals))[:, None, :, None]
    state = advanced(held.state_at(goals.minimum(starts)), *(part.where(is_early, 0) for part in parts))
    held.set_state(state, goals)
    is_late = real & (positions >= starts + real.sum(1, keepdim=True) - held.slots)
    slots = (positions % held.slots).where(is_late, held.slots)[:, None, :, None]
    for ring, new in (held.inputs, inputs[:, None]), (held.updates, torch.cat([keys, updates, powers.exp()], 3)):
        ring.scatter_(2, slots.expand_as(new), new.to(ring.dtype))
