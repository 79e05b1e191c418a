"""Loading a target with its drafts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ... import notices
from ...config import OWN_DRAFTS, is_count
from ...drafters import copy_obstacles as obstacles
from ...drafters.heads import mtp_weights
from ...location import HUB_OPTIONS, Location, Name
from ...memory import memory_of
from ...runners import compat
from ...runners.projections import projections_of
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.drafts import SavedDraft, TokenizerMismatch
from ..checkpoints.named import named_draft
from ..entry import enable
from .budget import Budget, Device, Footprint, label, readable

CACHE_TOKENS = 2048
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_SHARDING = ("tp_plan", "device_mesh", "distributed_config")


class LoadedDraft(NamedTuple):
    name: str
    model: Any  # None if it comes from the target, and `name` is then the `draft` of a `SpeculativeConfig`
    tokenizer: Any  # None if it shares the target's


class Models(NamedTuple):
    target: Any
    drafts: list[LoadedDraft]
    tokenizer: Any


def load_pair(
    target: Name,
    draft: Name | None = None,
    *,
    device_map: Any = "auto",
    max_memory: Mapping[Device, int | str] | None = None,
    offload_folder: Name | None = None,
    dtype: torch.dtype | str = "auto",
    draft_device: Device | torch.device | None = None,
    cache_tokens: int = CACHE_TOKENS,
    other_tokenizer: bool = False,
    trust_remote_code: bool = False,
    **target_options: Any,
) -> tuple[Any, Any, Any]:
    """`(target, draft, tokenizer)`, with the target enabled. Each name is a Hub id, a folder or a PEFT adapter.

    Args:
        draft: May also be a trained head. "auto", "self" and "mtp" are attached to the target, and None is returned.
        device_map: With "auto" or another of accelerate's strategies, the draft goes whole on the fastest device that
            holds it and the target is split or offloaded over the rest. A device or a dict places the target as given.
        max_memory: What both models and their caches may take on each device, such as `{0: "20GB", "cpu": "60GB"}`.
        offload_folder: For offloaded weights that cannot be read from the checkpoint in place.
        dtype: For both models. "auto" keeps each one's saved type.
        draft_device: Overrides the choice of the draft's device.
        cache_tokens: How many tokens, over all rows of a batch, to keep cache room for.
        other_tokenizer: Allow a draft with another tokenizer, which then drafts through text.
        target_options: Passed to the target's `from_pretrained`. `revision` and `subfolder` hold for all of its files,
            and `token`, `cache_dir`, `local_files_only` and `proxies` for the draft's and an adapter's base's too.
    """
    try:
        models = load_models(
            target,
            [] if draft is None else [draft],
            device_map=device_map,
            max_memory=max_memory,
            offload_folder=offload_folder,
            dtype=dtype,
            draft_device=draft_device,
            cache_tokens=cache_tokens,
            other_tokenizer=other_tokenizer,
            trust_remote_code=trust_remote_code,
            **target_options,
        )
    except TokenizerMismatch as error:
        raise ValueError(f"{error}; to draft through text, pass other_tokenizer=True") from None
    loaded_draft = models.drafts[0].model if models.drafts else None
    if models.drafts and loaded_draft is None:
        enable(models.target, draft)
    return models.target, loaded_draft, models.tokenizer


def load_models(
    target_name: Name,
    draft_names: Sequence[Name],
    *,
    device_map: Any,
    max_memory: Mapping[Device, int | str] | None,
    dtype: torch.dtype | str,
    draft_device: Device | torch.device | None,
    cache_tokens: int,
    other_tokenizer: bool,
    trust_remote_code: bool,
    **target_options: Any,
) -> Models:
    """`load_pair` for any number of drafts. Everything that can be checked is checked before a weight is read."""
    if not is_count(cache_tokens):
        raise ValueError(f"cache_tokens must be an integer >= 0, not {cache_tokens!r}")
    dtype = _as_dtype(dtype)
    sharded = any(target_options.get(name) is not None for name in _SHARDING)
    planned = device_map in STRATEGIES and not sharded
    if max_memory is not None and not planned:
        raise ValueError('max_memory needs a device_map that plans, such as "auto", and a target that is not sharded')
    hub_options = {name: target_options.pop(name, None) for name in HUB_OPTIONS}
    target = Checkpoint.at(Location.of(target_name, trust_remote_code, **hub_options))
    tokenizer = target.required_tokenizer()
    drafts = [_find_draft(name, target, tokenizer, other_tokenizer) for name in draft_names]

    devices, no_copy, has_room = [draft_device] * len(drafts), None, None
    if planned:
        # The skeleton does not show a quantisation that is only asked for now, which rules the copy out.
        with_copy = target_options.get("quantization_config") is None
        plan = _plan(target, drafts, max_memory, dtype, cache_tokens, draft_device, with_copy=with_copy)
        devices, target_options["max_memory"], no_copy, has_room = plan
    model = target.load(device_map=None if sharded else device_map, dtype=dtype, **target_options)
    base = compat.base_model(model)
    memory_of(base).checkpoint = target
    notices.log.info("target %s: %s", target.name, _describe(base))
    memory_of(base).no_room, memory_of(base).has_room_for_copy = no_copy, has_room
    if max_memory is not None and "mtp" not in drafts and mtp_weights.declared_layers(base.config):
        memory_of(base).no_mtp = 'max_memory keeps room for its prediction layers only with the draft "mtp"'
    loaded = [_load_draft(draft, base, device, dtype) for draft, device in zip(drafts, devices, strict=True)]
    return Models(enable(model, None), loaded, tokenizer)


def _find_draft(name: Name, target: Checkpoint, tokenizer: Any, other_tokenizer: bool) -> SavedDraft | str:
    """A draft that comes from the target stays a name."""
    if name == "mtp":
        mtp_weights.require_layers(target.name, target.config)
    if name in OWN_DRAFTS:
        return str(name)
    return SavedDraft.at(target.location.other(name), target.config, tokenizer, other_tokenizer=other_tokenizer)


def _load_draft(draft: SavedDraft | str, target: Any, device: Any, dtype: torch.dtype | str) -> LoadedDraft:
    if isinstance(draft, SavedDraft):
        device = compat.input_device(target) if device is None else device
        return LoadedDraft(draft.name, draft.load(target, device, dtype), draft.tokenizer)
    if draft == "mtp":
        named_draft(draft, target)
    return LoadedDraft(draft, None, None)


def _as_dtype(dtype: Any) -> torch.dtype | str:
    resolved = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if resolved != "auto" and not (isinstance(resolved, torch.dtype) and resolved.is_floating_point):
        raise ValueError(f'dtype must be "auto" or a floating-point type such as "bfloat16", not {dtype!r}')
    return resolved


def _plan(
    target: Checkpoint,
    drafts: list[SavedDraft | str],
    max_memory: Mapping[Device, int | str] | None,
    dtype: torch.dtype | str,
    cache_tokens: int,
    draft_device: Device | torch.device | None,
    *,
    with_copy: bool,
) -> tuple[list[Any], dict[Device, int], str | None, bool | None]:
    """Each draft's device, the bytes left for the target's weights, and the plan's two words on its 4-bit copy."""
    budget = Budget(max_memory)
    skeleton = target.skeleton(dtype)
    size = Footprint.of(skeleton, cache_tokens)
    devices, caches = [draft_device] * len(drafts), size.cache
    for index, draft in enumerate(drafts):
        if isinstance(draft, SavedDraft):
            name, draft_skeleton = draft.name, draft.checkpoint.skeleton(dtype)
        elif draft == "mtp":
            name, draft_skeleton = draft, mtp_weights.skeleton(skeleton)
        else:
            continue
        draft_size = Footprint.of(draft_skeleton, cache_tokens)
        devices[index] = budget.place_draft(name, draft_size, draft_device)
        caches += draft_size.cache
    no_copy, has_room = _plan_copy(budget, skeleton, size, drafts) if with_copy else (None, None)
    has_room = None if max_memory is None and not has_room else has_room
    room = budget.for_target(target.name, size)
    notices.log.info(
        "keeping %s for the caches of %d tokens; the target's %s of weights may use %s",
        readable(caches),
        cache_tokens,
        readable(size.weights),
        ", ".join(f"{readable(left)} on {label(device)}" for device, left in room.items()),
    )
    return devices, room, no_copy, has_room


def _plan_copy(
    budget: Budget, skeleton: Any, target: Footprint, drafts: list[SavedDraft | str]
) -> tuple[str | None, bool | None]:
    """Why "self" has no room, if so; and whether a copy that nobody asks for has, or None if each call is to look.

    No room is kept for a copy that could not run. Each call finds the reason for that itself.
    """
    device = budget.for_a_copy(target)
    layers = projections_of(skeleton, on_card=device != "cpu")
    if device is None or obstacles.in_model(skeleton, layers, on_card=device != "cpu"):
        return None, None
    size, left = obstacles.size_of(layers, on_card=device != "cpu"), budget.beside(device, target)
    # For "auto", it pushes to disk only a target that goes there in any case.
    if "self" not in drafts and not ("auto" in drafts and left < 0):
        return None, None if left >= size else False
    if (shortage := budget.place_copy(device, size, target)) is None:
        notices.log.info("keeping %s on %s for the target's 4-bit copy", readable(size), label(device))
    return shortage, shortage is None


def _describe(model: Any) -> str:
    places = getattr(model, "hf_device_map", None) or {"": model.device}
    sizes: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        owners = [module for module in places if not module or f"{name}.".startswith(f"{module}.")]
        sizes[label(places[max(owners, key=len)] if owners else weight.device)] += weight.nbytes
    return ", ".join(f"{readable(size)} on {place}" for place, size in sizes.items())
