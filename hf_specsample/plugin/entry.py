"""The ways in: a function, a switch on one model, and a mixin for a class."""

import os
import weakref
from typing import Any, TypeVar

import torch
import transformers as tf

from ..memory import memory_of
from ..runners import compat
from .attachment import Attachment, attach
from .dispatch import dispatch
from .options import Options

Model = TypeVar("Model", bound=torch.nn.Module)


def generate(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(*args, **kwargs)` with speculative sampling, leaving `model` as it is."""
    return dispatch(model, require_generate(model), args, kwargs, attached_to(model))


def enable(model: Model, draft: torch.nn.Module | str | os.PathLike[str] | None = "auto", **options: Any) -> Model:
    """Make `model.generate` use speculative sampling, until `disable`. Returns `model`.

    With a draft or any option, every call speculates. With None alone, only a call that asks for it does.
    Both replace what an earlier `enable` attached, and a call's own arguments override them one by one.

    Args:
        draft: "auto" for the best drafters that need no download, "self" for a 4-bit copy of `model`, "mtp" for its
            prediction layers, a model, or a Hub name or folder.
        options: Fields of `SpeculativeConfig`.
    """
    require_generate(model)
    base = compat.base_model(model)
    attached = attach(base, draft, options)
    for part in _parts(model):
        if not isinstance(vars(part).get("generate"), _Enabled):
            vars(part)["generate"] = _Enabled(part, vars(part).get("generate"))
    vars(base)["generate"].attached = attached
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, and free what was kept: graphs, prefixes, the 4-bit copy and named drafts. Returns `model`."""
    memory = memory_of(compat.base_model(model))
    for owner in (model, *memory.drafted_by):
        own = memory_of(compat.base_model(owner))
        own.graphs, own.prefixes = {}, {}
    memory.drafts.clear()
    memory.copies.pop(4, None)
    memory.written_without_copy = 0.0
    for part in _parts(model):
        if isinstance(enabled := vars(part).get("generate"), _Enabled):
            del vars(part)["generate"]
            if enabled.previous is not None:
                vars(part)["generate"] = enabled.previous
    return model


class SpeculativeSamplingMixin:
    """List it before the model class: `class Fast(SpeculativeSamplingMixin, LlamaForCausalLM)`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if tf.GenerationMixin in cls.__mro__[: cls.__mro__.index(SpeculativeSamplingMixin)]:
            raise TypeError(f"{cls.__name__} must list SpeculativeSamplingMixin before the model class")

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return dispatch(self, super().generate, args, kwargs)  # type: ignore[misc]


class _Enabled:
    """An instance attribute in place of `generate`. Unlike a closure, it follows its model through pickle and copy."""

    def __init__(self, model: torch.nn.Module, previous: Any, attached: Attachment | None = None) -> None:
        self.previous = previous
        self.attached = attached or Attachment()  # a wrapper's stays empty, as its base has it
        self._kind = type(model)
        state = self._state = vars(model)
        # The model's state holds this object in turn. That cycle is cut as the model goes, so `del` frees it at once.
        self._model = weakref.ref(model, lambda _: state.pop("generate", None))

    @property
    def model(self) -> Any:
        """Like a bound method, it works after its model's last name has gone, as in `enable(load()).generate()`."""
        if (model := self._model()) is None:
            model = object.__new__(self._kind)
            vars(model).update(self._state)
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "previous": self.previous, "attached": self.attached}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _Enabled.__init__(self, **state)

    @property
    def __wrapped__(self) -> Any:
        """The `generate` that it stands in for; `inspect.signature` reads this too."""
        return self._stock(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        return dispatch(model, self._stock(model), args, kwargs, self.attached.as_options() or attached_to(model))

    def _stock(self, model: Any) -> Any:
        return self.previous or type(model).generate.__get__(model)


def attached_to(model: torch.nn.Module) -> Options:
    enabled = vars(compat.base_model(model)).get("generate")
    return enabled.attached.as_options() if isinstance(enabled, _Enabled) else {}


def _parts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """A PEFT wrapper may change the inputs before its base sees them, and pipelines may call either."""
    parts = dict.fromkeys([compat.original(model), compat.base_model(model)])
    return [part for part in parts if hasattr(type(part), "generate")]


def require_generate(model: Any) -> Any:
    if not isinstance(model, torch.nn.Module) or not isinstance(compat.base_model(model), tf.GenerationMixin):
        raise TypeError(f"expected a transformers model that can generate, not {type(model).__name__}")
    return model.generate
