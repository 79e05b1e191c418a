"""What a request may not ask for. The server answers a `ValueError` with status 400."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers as tf

from ...config import options_in
from ...runners import compat

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/audio/transcriptions",
    "/v1/models",
    "/health",
    "/load_model",  # `transformers chat` starts with it; it loads nothing but the target
)

# A request's `generation_config` becomes keyword arguments of `generate`. These choose a draft, or code to run.
_SERVERS_CHOICE = (
    "assistant_model",
    "assistant_tokenizer",
    "assistant_early_exit",
    "assistant_ensemble_weight",
    "use_mtp",
    "speculation_type",
    "custom_generate",
    "generation_config",
)
# The server passes these to `apply_chat_template` itself, beside a request's `chat_template_kwargs`.
_SERVERS_ARGUMENTS = (
    "add_generation_prompt",
    "tools",
    "return_tensors",
    "return_dict",
    "tokenize",
    "load_audio_from_video",
)
_MEDIA_SCHEMES = ("data:", "http://", "https://")


def check_settings(settings: Mapping[str, Any]) -> None:
    for name in _SERVERS_CHOICE:
        if (value := settings.get(name)) is not None and value is not False:
            raise ValueError(f"a request cannot set {name}: the server's command line chooses the model and the draft")
    try:
        options = options_in(settings.get("speculative_config"))
    except TypeError as error:
        raise ValueError(str(error)) from None
    if "draft" in options:
        raise ValueError("a request cannot name a draft: the server's command line chooses it")


def render_checked(processor: Any, trusted: Mapping[str, Any], messages: list[Any], /, **options: Any) -> Any:
    """`apply_chat_template`, which would open an image, a sound or a video that is named by its path on the server."""
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    for part in parts:
        if "url" in part and not str(part["url"]).startswith(_MEDIA_SCHEMES):
            raise ValueError(f"a request cannot name a file: send its {part['type']} as a data: or http(s) URL")
    for name, value in options.items():
        is_trusted = name in _SERVERS_ARGUMENTS or (name, value) in trusted.items()
        if not (is_trusted or _is_plain_value(processor, name, value)):
            raise ValueError(
                f"a request cannot set {name} in chat_template_kwargs, "
                "which takes only strings, numbers and booleans for the chat template's own variables"
            )
    return type(processor).apply_chat_template(processor, messages, **options)


def _is_plain_value(processor: Any, name: str, value: Any) -> bool:
    if name in inspect.signature(type(processor).apply_chat_template).parameters:
        return False
    if isinstance(value, str) and isinstance(processor, tf.ProcessorMixin):
        return name in compat.template_variables(processor)  # it takes any other as an input, such as `images`
    return isinstance(value, str | int | float | None)
