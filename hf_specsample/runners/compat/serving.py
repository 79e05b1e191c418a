"""transformers' chat and response templates, Whisper's languages, and the loader's renaming."""

from typing import Any

import transformers as tf
from packaging.version import Version

_SERVES_SINCE = "5.25"  # for its response templates


def require_server() -> None:
    if Version(tf.__version__).release < Version(_SERVES_SINCE).release:
        raise ImportError(
            f"serve needs transformers {_SERVES_SINCE} or later, not {tf.__version__}; the `serve` extra installs it"
        )


def renamed_weights(model: tf.PreTrainedModel) -> dict[str, str] | None:
    """The patterns that turn the names in older checkpoints into the model's own."""
    return getattr(model, "_checkpoint_conversion_mapping", None)


def template_variables(processor: tf.ProcessorMixin) -> frozenset[str]:
    """Those that its chat template reads."""
    from transformers.utils.chat_template_utils import _get_template_variables

    template = processor.chat_template
    return _get_template_variables(template.get("default") if isinstance(template, dict) else template)


def require_template(template: str) -> None:
    """Raises Jinja's error for one that does not compile."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    _compile_jinja_template(template)


def response_template(processor: Any, config: tf.PreTrainedConfig) -> dict[str, Any] | None:
    """The tokenizer's, or else the one that transformers has for the family."""
    from transformers.cli.serving.utils import get_response_template

    return get_response_template(processor, config)


def begun_reply(template: dict[str, Any], prompt: str) -> str:
    """What `prompt` has written of the reply. Nothing, if it was made for another response `template`."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    begun = load_response_template(template).truncate_past_last_anchor(prompt)
    return "" if begun == prompt else begun


def response_parser(fields: dict[str, Any], begun: str, tools: list[Any]) -> Any:
    """For the `fields` of a response template."""
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser(dict(start_anchor_pattern=r"\A", fields=fields), begun, tools=tools)


def whisper_languages() -> dict[str, str]:
    """Their names, by their codes."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES
