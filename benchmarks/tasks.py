"""The paper's two tasks, each with its sampling settings and its score."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_specsample.prompts import Example
from hf_specsample.prompts.example import require_whole_characters
from hf_specsample.prompts.json_files import json_records
from hf_specsample.prompts.text_files import file_records

from . import scores

Row = dict[str, Any]


class Summaries:
    """Spec-Bench rows, with `turns` and `reference`. Those of a category other than summarisation are skipped."""

    name = "ROUGE-2"
    compare = staticmethod(scores.compare_means)

    def __init__(self, path: Path, new_tokens: int) -> None:
        rows = [(place, row) for place, row in read_rows(path) if _is_summary(row)]
        self.rows = _shortest_first(path, rows, "turns", "reference")
        self._new_tokens = new_tokens

    def settings(self, tokenizer: Any) -> dict[str, Any]:
        return dict(max_new_tokens=self._new_tokens, temperature=1.0, top_p=0.8)

    def encode(self, row: Row, tokenizer: Any) -> list[int]:
        return Example.asking(row["turns"], row["source"]).encode(tokenizer)

    def score(self, row: Row, text: str) -> float:
        return scores.rouge_2(text, row["reference"])


class HumanEval:
    """The model continues the function's source, with no chat template, up to the next top-level statement."""

    name = "HumanEval pass rate"
    compare = staticmethod(scores.compare_rates)
    _STOPS = ("\ndef ", "\nclass ", "\nif ", "\nprint", "\nassert ", "\n#", "\n```")

    def __init__(self, path: Path, new_tokens: int, seconds: float) -> None:
        self.rows = _shortest_first(path, list(read_rows(path)), "prompt", "test", "entry_point")
        self._new_tokens, self._seconds = new_tokens, seconds

    def settings(self, tokenizer: Any) -> dict[str, Any]:
        stops = dict(stop_strings=list(self._STOPS), tokenizer=tokenizer)
        return dict(max_new_tokens=self._new_tokens, temperature=0.8, top_p=0.95, **stops)

    def encode(self, row: Row, tokenizer: Any) -> list[int]:
        # Most tokenizers join a newline to the indentation after it, so the model must write both.
        return list(tokenizer(row["prompt"].rstrip())["input_ids"])

    def score(self, row: Row, text: str) -> float:
        for stop in self._STOPS:
            text = text.partition(stop)[0]
        program = f"{row['prompt'].rstrip()}{text}\n\n{row['test']}\n\ncheck({row['entry_point']})"
        return float(scores.runs_to_end(program, self._seconds))


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each row, after its file and line."""
    for place, row in file_records(str(path), json_records):
        if not isinstance(row, dict):
            raise ValueError(f"{place}: expected a JSON object")
        yield place, row


def _is_summary(row: Row) -> bool:
    return "category" not in row or str(row["category"]).startswith("summar")


def _shortest_first(path: Path, rows: list[tuple[str, Row]], *fields: str) -> list[Row]:
    """By the first of `fields`, the prompt: a subset then costs the least, and its batches hold little padding."""
    if not rows:
        raise ValueError(f"{path}: there are no problems of this task in it")
    problems = [{"source": place, **{name: text_in(row, name, place) for name in fields}} for place, row in rows]
    return sorted(problems, key=lambda problem: len(problem[fields[0]]))


def text_in(row: Row, name: str, place: str) -> str:
    value = row.get(name)
    value = value[0] if isinstance(value, list) and value else value
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{place}: no text in {name!r}")
    require_whole_characters(value, place)
    return value
