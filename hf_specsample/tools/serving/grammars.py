"""Replies that must have a form: xgrammar's structural tags, as logits processors."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xgrammar
from torch import Tensor

from ...lazy import lazy
from .errors import ApiError
from .schemas import enforceable

Form = dict[str, Any]  # a structural tag's format

CALL, END_OF_CALL = "<tool_call>", "</tool_call>"
_MOST_SPACES = 16  # in a row; without a limit a model can write nothing else
_CACHE_BYTES = 64 << 20
_CONTROL = re.compile(rb"[\x00-\x09\x0b\x0c\x0e-\x1f]")  # JSON forbids these in a string; xgrammar may not


def json_form(schema: Any, param: str) -> Form:
    return dict(type="json_schema", json_schema=enforceable(schema, param), max_whitespace_cnt=_MOST_SPACES)


def call_form(function: Mapping[str, Any]) -> Form:
    try:
        arguments = json_form(function.get("parameters") or dict(type="object", properties={}), "tools")
    except ApiError:
        if function.get("strict"):
            raise
        arguments = json_form(dict(type="object"), "tools")
    begin = f'{CALL}\n{{"name": {json.dumps(function["name"])}, "arguments": '
    return dict(type="tag", begin=begin, content=arguments, end=f"}}\n{END_OF_CALL}")


def only_calls(functions: Sequence[Mapping[str, Any]]) -> Form:
    return dict(type="tags_with_separator", tags=list(map(call_form, functions)), separator="\n", at_least_one=True)


def text_or_calls(functions: Sequence[Mapping[str, Any]]) -> Form:
    return dict(type="triggered_tags", triggers=[CALL], tags=list(map(call_form, functions)))


def either(*forms: Form) -> Form:
    return dict(type="or", elements=forms)


def after_reasoning(end: str, form: Form) -> Form:
    reasoning = dict(type="tag", begin="", content=dict(type="any_text"), end=end)
    return dict(type="sequence", elements=[reasoning, dict(type="regex", pattern="\n{0,2}"), form])


class Grammar(NamedTuple):
    compiled: Any
    banned: list[int]  # tokens that it allows, and that would spoil the text

    def accepts(self, text: str) -> bool:
        matcher = xgrammar.GrammarMatcher(self.compiled, terminate_without_stop_token=True)
        return matcher.accept_string(text) and matcher.is_terminated()


class Grammars:
    """Those of one tokenizer."""

    def __init__(self, tokenizer: Any, vocab: int, specials: Mapping[int, str]) -> None:
        self._tokenizer, self._vocab, self._specials = tokenizer, vocab, specials

    def compile(self, form: Form, param: str) -> Grammar:
        spelt = json.dumps(dict(type="structural_tag", format=form), ensure_ascii=False)
        try:
            compiled = self._compiler.compile_structural_tag(spelt)
        except (RuntimeError, ValueError) as error:
            reason = re.sub(r"^\[.*?\] \S+: ", "", str(error)).strip()  # less its time and line of code
            raise ApiError(param, f"this server cannot enforce it: {reason}") from None
        if form["type"] == "triggered_tags":  # most of it is free text
            return Grammar(compiled, [])
        specials = [token for token, text in self._specials.items() if text not in spelt]
        return Grammar(compiled, specials + self._controls)

    @lazy
    def token_bytes(self) -> list[bytes]:
        return self._info.decoded_vocab

    @lazy
    def _controls(self) -> list[int]:
        return [token for token, spelling in enumerate(self.token_bytes) if _CONTROL.search(spelling)]

    @lazy
    def _info(self) -> Any:
        # Each matcher is told its request's own stop tokens.
        stops = [self._tokenizer.eos_token_id or 0]
        return xgrammar.TokenizerInfo.from_huggingface(self._tokenizer, vocab_size=self._vocab, stop_token_ids=stops)

    @lazy
    def _compiler(self) -> Any:
        return xgrammar.GrammarCompiler(self._info, max_threads=1, cache_limit_bytes=_CACHE_BYTES)


class Constraint:
    """A logits processor for one reply."""

    def __init__(self, grammar: Grammar, stops: Sequence[int]) -> None:
        self._matcher = xgrammar.GrammarMatcher(grammar.compiled, override_stop_tokens=list(stops))
        self._vocab = grammar.compiled.tokenizer_info.vocab_size
        self._mask = xgrammar.allocate_token_bitmask(1, self._vocab)
        self._banned = torch.tensor(sorted({*grammar.banned} - {*stops}), dtype=torch.long)
        self._has_begun = False

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_begun and not self._matcher.accept_token(int(ids[0, -1])):
            raise ValueError("the request's settings leave no token that its format allows")
        self._has_begun = True
        self._matcher.fill_next_token_bitmask(self._mask)
        scores = scores.index_fill(1, self._banned[self._banned < scores.shape[1]].to(scores.device), -torch.inf)
        scores[:, self._vocab :] = -torch.inf
        vocab = min(self._vocab, scores.shape[1])
        xgrammar.apply_token_bitmask_inplace(scores, self._mask.to(scores.device), vocab_size=vocab)
        return scores
