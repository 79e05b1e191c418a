"""What a request may not ask for. The server answers a `ValueError` with status 400."""

from collections.abc import Callable, Mapping
from typing import Any

from ..config import options_in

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


def without_files(apply_chat_template: Callable[..., Any]) -> Callable[..., Any]:
    """A processor would open an image, a sound or a video that a message names by its path on the server."""

    def guarded(messages: list[dict[str, Any]], **options: Any) -> Any:
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        for part in parts:
            if "url" in part and not str(part["url"]).startswith(_MEDIA_SCHEMES):
                raise ValueError(f"a request cannot name a file: send its {part['type']} as a data: or http(s) URL")
        return apply_chat_template(messages, **options)

    return guarded
