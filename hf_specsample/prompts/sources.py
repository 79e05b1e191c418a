"""Files and data sets by name."""

import re
from pathlib import Path
from typing import Any

from .example import Example
from .json_files import json_records
from .messages import without_gaps
from .records import to_example
from .table_files import table_records
from .text_files import Reader, file_records, text_records

_READERS = {
    ".txt": text_records,
    ".text": text_records,
    ".json": json_records,
    ".jsonl": json_records,
    ".ndjson": json_records,
    ".csv": table_records,
    ".tsv": table_records,
}
_SUFFIXES = [*_READERS, ".parquet"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(:.+)?")


def read_examples(source: str, *, column: str | None = None, split: str | None = None) -> list[Example]:
    """The prompts in a text, JSON Lines, JSON, CSV or Parquet file, a data set folder, or a data set on the Hub.

    Args:
        source: A path, or a Hub name with an optional configuration: `owner/name` or `owner/name:configuration`.
        column: The column with the prompts. None looks for `prompt`, `text`, `messages`, `conversations` or `turns`.
        split: The split of a folder or a Hub data set. None takes `train`, or the only one.

    Raises:
        ValueError: With the file, the line and the cause, for anything broken or ambiguous.
    """
    examples = [to_example(record, origin, column) for origin, record in read_records(str(source), column, split)]
    if not examples:
        raise ValueError(f"{source}: there are no prompts in it")
    return examples


def read_records(source: str, column: str | None, split: str | None) -> list[tuple[str, Any]]:
    """What `read_examples` makes its examples of, each after its origin. Images and audio stay bytes."""
    path = Path(source).expanduser()
    if path.is_file() and split is not None:
        raise ValueError(f"{source}: a single file has no split {split!r}")
    if path.is_file() and path.suffix.lower() != ".parquet":
        return list(file_records(source, _reader(source), column))
    if not path.exists() and (path.suffix.lower() in _SUFFIXES or not _HUB_NAME.fullmatch(source)):
        raise ValueError(f"{source}: no such file")
    rows = _dataset(source, path, split).to_list()
    return [(f"{source}, row {number}", without_gaps(row)) for number, row in enumerate(rows, 1)]


def _reader(source: str) -> Reader:
    if (reader := _READERS.get(Path(source).suffix.lower())) is None:
        raise ValueError(f"{source}: cannot tell the format from the name. End it in one of {', '.join(_SUFFIXES)}")
    return reader


def _dataset(source: str, path: Path, split: str | None) -> Any:
    try:
        import datasets
    except ImportError:
        raise ValueError(
            f"{source} is not a text, JSON or CSV file, and other sources need the `train` extra: pip install datasets"
        ) from None
    try:
        if path.is_file():
            return datasets.Dataset.from_parquet(str(path))
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            loaded = datasets.load_from_disk(str(path))
            return _choose(loaded if isinstance(loaded, dict) else {"train": loaded}, split)
        name = [str(path)] if path.is_dir() else source.split(":", 1)
        if split is not None:
            return datasets.load_dataset(*name, split=split)
        return _choose(datasets.load_dataset(*name), None)
    except Exception as error:  # datasets, Arrow and the Hub client each have their own
        problem = "cannot read it" if path.exists() else "no such file, and no data set of that name could be loaded"
        raise ValueError(f"{source}: {problem}: {error.__cause__ or error}") from error


def _choose(splits: dict[str, Any], split: str | None) -> Any:
    name = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        raise ValueError(f"it has no split {name!r}. Choose one of {', '.join(splits)} with --split")
    return splits[name]
