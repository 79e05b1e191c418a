"""`hf-specsample generate --prompts`: answer every record of a file or a data set."""

import argparse
import dataclasses
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm

from ...distill.hashing import fingerprint
from ...plugin.batches import Answers
from ...plugin.dispatch import last_stats
from ...plugin.loading.pair import Models
from ...prompts import Example, sources
from ...prompts.records import to_example
from ...prompts.templated import mark_templated
from ..answer_file import AnswerFile, mark
from ..bench.files import require_writable
from ..bench.timing import one_answer
from ..lists import as_list
from ..text.escaping import one_line
from . import loading, options, values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many prompts", "Repeat the command to continue a run that was stopped.")
    group.add_argument("--prompts", metavar="SOURCE", help="a file or a data set, in place of the prompt")
    group.add_argument("--column", help="the column with the prompts")
    group.add_argument("--split", help="the split of a data set")
    group.add_argument("--output", type=Path, metavar="FILE", help="JSON Lines: each record with its reply")
    group.add_argument("--overwrite", action="store_true", help="discard what --output holds, and start afresh")
    group.add_argument(
        "--batch-size", type=values.positive_int, metavar="N", help="the most rows at a time (default: by the memory)"
    )


def check_flags(args: argparse.Namespace) -> None:
    if (args.prompt is None) == (args.prompts is None):
        raise ValueError("give either a prompt or --prompts")
    if args.prompts is None:
        for name in ("column", "split", "output", "overwrite", "batch_size"):
            if getattr(args, name):
                raise ValueError(f"--{name.replace('_', '-')} needs --prompts")
        return
    if args.compare or args.color != "auto":
        raise ValueError(f"{'--compare' if args.compare else '--color'} is for one prompt, not for --prompts")
    # Drawing again for just the replies that a kill cut short would favour short ones.
    if args.verification not in (None, "coupled"):
        raise ValueError("--prompts takes only --verification coupled, under which a stopped reply is drawn the same")
    if args.output is None:
        raise ValueError("--prompts needs --output, such as answers.jsonl")
    args.output = output = args.output.expanduser()
    require_writable(output)
    if output.exists() and not output.is_file():
        raise ValueError(f"--output must be a file that can be read again, and {output} is not")
    source = Path(args.prompts).expanduser().resolve()
    if source in output.resolve().parents or (source.exists() and output.exists() and output.samefile(source)):
        raise ValueError(f"--output {output} would change --prompts {args.prompts}: choose another place")


def run(args: argparse.Namespace) -> None:
    records = sources.read_records(args.prompts, args.column, args.split)
    examples, failures = _examples(records, args)
    if not examples:
        raise failures.get(0) or ValueError(f"{args.prompts}: there are no prompts in it")
    file, sampling = AnswerFile(args.output, [record for _, record in records]), options.sampling_kwargs(args)
    file.marks["settings"] = mark(sampling, args.column, args.system, args.raw, args.chat_template_kwargs)
    if args.seed is not None or not sampling["do_sample"]:
        file.marks["seed"] = args.seed if sampling["do_sample"] else None
    state = PartialState(cpu=str(args.device_map) == "cpu")
    if state.num_processes > 1 and args.device_map == "auto" and state.device.type != "cpu":
        args.device_map = state.device  # or every process would fill the first GPU
    with file.claimed(state.process_index):
        if not args.overwrite:
            file.read()  # to refuse it without waiting for the weights
        models = loading.load(args)
        file.marks["model"] = mark(fingerprint(models.target), models.tokenizer.chat_template)
        kept = {} if args.overwrite else {index: line for index, line in file.read().items() if not line.get("error")}
        (file.marks["seed"],) = broadcast_object_list([file.marks.get("seed", secrets.randbits(31))])
        config = dataclasses.replace(options.speculative_config(args), seed=file.marks["seed"])
        drafting = options.drafting_kwargs(config, models.tokenizer, next(iter(models.drafts), None), args.early_exit)
        answers = Answers(models.target, args.batch_size, sampling | one_answer(models.tokenizer) | drafting)
        state.wait_for_everyone()
        if state.is_main_process:
            file.replace(kept)
        state.wait_for_everyone()
        state.destroy_process_group()  # a wait at the end could time out, so whoever ends last finishes the file
        share = [index for index in range(len(records)) if index not in kept]
        share = share[state.process_index :: state.num_processes]
        prompts = _encoded({index: examples[index] for index in share if index in examples}, failures, models, args)
        for index in sorted(failures.keys() & share):
            file.append(index, None, None, str(failures[index]))
        _answer(answers, prompts, models, file, quiet=not state.is_main_process)
        _finish(file, len(records), len(kept), args.output)


def _examples(
    records: Sequence[tuple[str, Any]], args: argparse.Namespace
) -> tuple[dict[int, Example], dict[int, ValueError]]:
    examples, failures = {}, {}
    for index, (origin, record) in enumerate(records):
        try:
            examples[index] = example = to_example(record, origin, args.column)
        except ValueError as error:
            failures[index] = error
            continue
        if args.system is not None and example.messages[0]["role"] != "system":
            example.messages.insert(0, {"role": "system", "content": args.system})
    return examples, failures


def _encoded(
    examples: dict[int, Example], failures: dict[int, ValueError], models: Models, args: argparse.Namespace
) -> dict[int, list[int]]:
    """Adds to `failures` those that the tokenizer or the template refuses."""
    prompts, marked = {}, list(examples.values())
    if not args.raw:
        marked = mark_templated(marked, models.tokenizer, args.chat_template_kwargs)
    for index, example in zip(examples, marked, strict=True):
        try:
            prompts[index] = example.encode(models.tokenizer, args.chat_template_kwargs, raw=args.raw)
        except ValueError as error:
            failures[index] = error
    return prompts


def _answer(answers: Answers, prompts: dict[int, list[int]], models: Models, file: AnswerFile, *, quiet: bool) -> None:
    began, saved = time.perf_counter(), models.target.generation_config
    for index, reply in tqdm(answers.to(prompts), total=len(prompts), unit="prompt", disable=quiet or None):
        if isinstance(reply, Exception):
            file.append(index, None, None, str(reply) or type(reply).__name__)
            continue
        has_ended = reply[-1] in as_list(saved.eos_token_id)
        text = models.tokenizer.decode(reply[:-1] if has_ended else reply, skip_special_tokens=True)
        has_ended |= any(stop in models.tokenizer.decode(reply) for stop in as_list(saved.stop_strings))
        file.append(index, text, "stop" if has_ended else "length", None)
    if stats := last_stats(models.target):
        print(one_line(f"{stats.total_tokens / (time.perf_counter() - began):.1f} tokens/s; {stats}"), flush=True)


def _finish(file: AnswerFile, count: int, kept: int, path: Path) -> None:
    """Only a whole file is reported, as a launcher kills every process once one has failed."""
    lines = file.read()
    if len(lines) < count:
        return
    file.replace(lines)
    failed = [index for index in sorted(lines) if lines[index].get("error")]
    earlier = f", {kept} of them earlier" if kept else ""
    print(one_line(f"{path}: {count - len(failed)} of {count} prompts answered{earlier}"), flush=True)
    if failed:
        first = f"The first is on line {failed[0] + 1} of {path}: {lines[failed[0]]['error']}"
        raise ValueError(f"{len(failed)} of {count} prompts failed, and each has its `error`. {first}")
