"""Check hf_specsample on a CUDA GPU: its speed and its tests. It takes under ten minutes and downloads nothing.

It needs torch, transformers, accelerate and pytest, and about 24 GB of GPU memory for the 8B shape.
Each part runs in a process of its own, under a time limit, and the report is written after each.
If the last parts run out of time, run them alone with --parts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import torch
import transformers as tf

from hf_specsample.tools.bench import files

FORMAT_VERSION = 1
ON_THE_CPU = "GPU_CHECK_TINY"  # tells the tests
SECONDS = 560  # for all parts together; the imports come on top
_ROOT = Path(__file__).parents[1]
_KEPT_OUTPUT = 6000  # characters


class Part(NamedTuple):
    name: str
    seconds: float
    arguments: list[str]  # for Python; the path of the part's own report follows them


_TESTS = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-o", "junit_family=xunit1"]
_TESTS += ["tests/runners/placement/test_gpu.py", "--junit-xml"]


def _speed(*arguments: str) -> list[str]:
    return ["-m", "benchmarks.gpu", "--repeats=1", *arguments, "--json"]


_MAIN_WAYS = ("--ways", "compiled-plain", "head", "draft")
PARTS = [  # the most important first
    Part("8b", 200, _speed("--shapes=8b", "--tokens=100", *_MAIN_WAYS)),
    Part("tests", 110, _TESTS),
    Part("8b-rows", 200, _speed("--shapes=8b", "--tokens=100", "--batch-size=8", *_MAIN_WAYS)),
    Part("8b-assisted", 200, _speed("--shapes=8b", "--tokens=60", "--ways", "compiled-assisted", "eager")),
    Part("demo", 200, _speed("--shapes=demo", "--tokens=100", *_MAIN_WAYS)),
]
TINY = [Part("tests", 600, _TESTS), Part("tiny", 600, _speed("--tiny", "--tokens=32", "--prompt-tokens=8"))]


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    environment = dict(gpus=gpus, torch=str(torch.__version__), transformers=tf.__version__)
    report: dict[str, Any] = dict(version=FORMAT_VERSION, tiny=args.tiny, environment=environment, parts={})
    deadline = time.monotonic() + SECONDS
    for part in TINY if args.tiny else [part for part in PARTS if part.name in args.parts]:
        seconds = min(part.seconds, deadline - time.monotonic())
        result = report["parts"][part.name] = _run(part._replace(seconds=seconds), is_tiny=args.tiny)
        print(f"{part.name}: {result['outcome']} in {result['seconds']:.0f} s", result["output"], sep="\n", flush=True)
        files.save_json(args.json, report)
    print(f"The report is in {args.json}.")
    return int(any(result["outcome"] != "passed" for result in report["parts"].values()))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="run the same code with tiny models on the CPU")
    parser.add_argument("--parts", choices=names, nargs="+", default=names)
    parser.add_argument("--json", type=Path, metavar="FILE", default=Path("gpu_check.json"))
    args = parser.parse_args(argv)
    if not args.tiny and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --tiny runs the same code on the CPU")
    try:
        files.require_writable(args.json)
    except ValueError as error:
        parser.error(str(error))
    return args


def _run(part: Part, *, is_tiny: bool) -> dict[str, Any]:
    environment = os.environ | {ON_THE_CPU: str(int(is_tiny)), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment["USE_HUB_KERNELS"] = "0"  # or `from_pretrained` on a GPU would want to download some
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "report"), Path(folder, "log")
        with log.open("wb") as output:  # a pipe would stay open in a killed part's compilers
            command = [sys.executable, *part.arguments, str(path)]
            options: dict[str, Any] = dict(cwd=_ROOT, env=environment, stdout=output, stderr=output)
            try:
                outcome = "failed" if subprocess.run(command, timeout=part.seconds, **options).returncode else "passed"
            except subprocess.TimeoutExpired:
                outcome = "timed out"
        read = _cases if "pytest" in part.arguments else lambda path: json.loads(path.read_bytes())
        results = read(path) if path.exists() else None
        text = log.read_text(encoding="utf-8", errors="replace")[-_KEPT_OUTPUT:]
    # Scripted models have no near ties, so there any other text is wrong.
    if isinstance(results, dict) and any(mode["differences"] for mode in results["modes"]):
        outcome = "failed"
    return dict(outcome=outcome, seconds=time.monotonic() - began, results=results, output=text)


def _cases(path: Path) -> list[dict[str, Any]]:
    outcomes = {"failure": "failed", "error": "failed", "skipped": "skipped"}
    return [
        dict(
            name=case.get("name"),
            outcome=next((outcomes[child.tag] for child in case if child.tag in outcomes), "passed"),
            measured={entry.get("name"): entry.get("value") for entry in case.iter("property")},
        )
        for case in ElementTree.parse(path).iter("testcase")
    ]


if __name__ == "__main__":
    sys.exit(main())
