"""The fields that all requests for text share. One that is not declared is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from ...config import options_in
from .errors import ApiError

MOST_CHOICES = 128
MESSAGES = Field(min_length=1, max_length=10_000, fail_fast=True)  # more would hold other requests up
_OPTIONS = ("draft_length", "verification", "lookup", "fast_kernels", "seed")  # that a request may set

Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(ge=1e-3, le=1e3)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Choices = Annotated[int, Field(ge=1, le=MOST_CHOICES)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
_LISTED = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Stops = Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=64), _LISTED]


def without_nulls(given: Any) -> Any:
    """A null is a field left out, also in a `json_schema`. In the schema itself it is a value."""
    if not isinstance(given, dict):
        return given
    own = {name: value for name, value in given.items() if value is not None}
    return own | {name: without_nulls(own[name]) for name in own.keys() & {"json_schema"}}


class Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return without_nulls(given)


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationConfig(Fields):
    """The settings of transformers' that shape one reply. None of them chooses a draft, a cache or code."""

    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Count | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    epsilon_cutoff: Fraction | None = None
    eta_cutoff: Fraction | None = None
    repetition_penalty: Factor | None = None
    no_repeat_ngram_size: Count | None = None
    max_new_tokens: Positive | None = None
    min_new_tokens: Count | None = None
    eos_token_id: Annotated[list[Count], _LISTED] | None = None
    suppress_tokens: list[Count] | None = None
    bad_words_ids: Annotated[list[list[Count]], Field(min_length=1)] | None = None
    stop_strings: Stops | None = None
    speculative_config: dict[str, Any] = {}
    # A saved config has these too. They change no reply.
    num_beams: Literal[1] = Field(default=1, exclude=True)
    use_cache: bool = Field(default=True, exclude=True)
    bos_token_id: int = Field(default=0, exclude=True)
    pad_token_id: int = Field(default=0, exclude=True)
    transformers_version: str = Field(default="", exclude=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        """It may come as JSON in a string. A saved one has private notes too."""
        given = pydantic_core.from_json(given, allow_inf_nan=False) if isinstance(given, str) else given
        return {name: given[name] for name in given if name[:1] != "_"} if isinstance(given, dict) else given

    @pydantic.field_validator("speculative_config")
    @classmethod
    def _checked(cls, options: dict[str, Any]) -> dict[str, Any]:
        if others := [name for name in options if name not in _OPTIONS]:
            raise ValueError(f"a request cannot set {others[0]}, only {', '.join(_OPTIONS)}")
        return options_in(options)


class TextRequest(Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops = []
    # Labels, which change no reply.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, str] = {}
    # What a server with one queue and no disk does in any case.
    service_tier: Literal["auto", "default"] = "auto"
    prompt_cache_retention: Literal["in_memory"] = "in_memory"
    store: Literal[False] = False
    # Those of local servers.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Factor | None = None
    repeat_penalty: Factor | None = None
    generation_config: GenerationConfig = GenerationConfig()


class Definition(Fields):
    """Of a function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Conversation(TextRequest):
    """What a chat and a response share. Each spells its `tools` and `tool_choice` in its own way."""

    parallel_tool_calls: bool = True
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}


Kind = TypeVar("Kind", bound=Fields)


def parsed(kind: type[Kind], body: bytes) -> Kind:
    try:
        given = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(None, f"the body is not JSON: {error}") from None
    return validated(kind, given)


def validated(kind: type[Kind], given: Any) -> Kind:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as errors:
        # Of a union's complaints, the deepest is about the member that was meant.
        found = [(_path(error, given), error) for error in errors.errors(include_url=False)]
        path, error = max(found, key=lambda pair: len(pair[0]))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    is_unknown = error["type"] == "extra_forbidden"
    raise ApiError(param or None, "this server does not support it" if is_unknown else error["msg"])


def _path(error: Any, given: Any) -> list[str | int]:
    """The error's place, without the names that pydantic gives to the members of unions."""
    path = []
    for step in error["loc"]:
        if step == "generation_config":  # it may be JSON in a string
            return list(error["loc"])
        if (isinstance(given, dict) and step in given) or (isinstance(given, list) and isinstance(step, int)):
            path.append(step)
            given = given[step]
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path
