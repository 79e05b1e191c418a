"""/v1/completions"""

from typing import Annotated, Any, Literal

from pydantic import Field

from .. import fields
from ..answers import Choices, Json
from ..errors import ApiError
from ..parsing import CONTENT, Delta
from ..plans import Plan
from ..replies import Prompt
from ..served import Served

_Ids = Annotated[list[fields.Count], Field(fail_fast=True)]


class CompletionRequest(fields.TextRequest):
    prompt: str | _Ids | Annotated[list[str | _Ids], Field(fail_fast=True)]
    max_tokens: fields.Positive | None = None
    n: fields.Choices = 1
    best_of: fields.Choices | None = None
    logprobs: fields.Alternatives | None = None
    echo: bool = False
    suffix: Literal[""] = ""


class CompletionAnswer(Choices):
    def __init__(self, served: Served, body: bytes) -> None:
        request = fields.parsed(CompletionRequest, body)
        served.require(request.model)
        is_one = isinstance(request.prompt, str) or not request.prompt or isinstance(request.prompt[0], int)
        given: Any = [request.prompt] if is_one else request.prompt
        if len(given) * request.n > fields.MOST_CHOICES:
            raise ApiError("prompt", f"a request may have {fields.MOST_CHOICES} choices in all")
        if request.best_of not in (None, request.n):
            raise ApiError("best_of", "this server takes it only where it equals n")
        if request.echo and request.logprobs is not None:
            raise ApiError("echo", "this server has no logprobs for a prompt; leave out echo or logprobs")
        prompts = [Prompt(_ids_of(served, prompt), is_continued=True) for prompt in given]
        plan = Plan(served, request, request.max_tokens, request.n, request.logprobs)
        super().__init__(plan, prompts, "cmpl-", "text_completion")
        texts = [one if isinstance(one, str) else served.tokenizer.decode(one) for one in given for _ in plan.seeds()]
        self._starts = list(map(len, texts))  # offsets count from the prompt's start
        if request.echo:
            self._deltas = [[Delta(CONTENT, text)] for text in texts]

    def _fields(self, index: int, deltas: list[Delta]) -> Json:
        entries = [entry for delta in deltas for entry in delta.logprobs]
        logprobs = dict(
            tokens=[entry["token"] for entry in entries],
            token_logprobs=[entry["logprob"] for entry in entries],
            top_logprobs=[{one["token"]: one["logprob"] for one in (*own["top_logprobs"], own)} for own in entries],
            text_offset=[self._starts[index] + offset for delta in deltas for offset in delta.offsets],
        )
        return dict(text="".join(delta.text for delta in deltas), logprobs=logprobs)


def _ids_of(served: Served, prompt: str | list[int]) -> list[int]:
    ids = served.encode(prompt, "prompt") if isinstance(prompt, str) else prompt
    served.require_fit(ids, "prompt")
    served.require_known(ids, "prompt")
    return ids
