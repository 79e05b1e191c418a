"""Greedy calls of other engines, each in a process of its own.

`openvino_genai` must be importable, and their folder holds:

    build/bin/                  llama-speculative-simple and llama-bench, built with GGML_NATIVE=ON
    target.gguf, draft.gguf     the target in F16, and the draft in Q8_0
    target-q4.gguf              the target in Q4_0, by llama-quantize
    openvino-target/, -draft/   what LLMPipeline(file, "CPU", enable_save_ov_model=True) saves beside a copy of each
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

LLAMA_CPP_LENGTH, OPENVINO_LENGTH = 3, 4  # of their drafts
_CONTEXT = 4096
_WARM_UP_TOKENS = 16


class Timing(NamedTuple):
    first: float  # seconds to the first token
    speed: float  # tokens a second from then on


class Job(NamedTuple):
    folder: Path
    text: str
    ids: list[int]
    tokens: int
    end_token: int
    threads: int


def llama_cpp(job: Job) -> Timing:
    flags = {"-m": job.folder / "target.gguf", "-md": job.folder / "draft.gguf", "-p": job.text, "-c": _CONTEXT}
    flags |= {"--spec-type": "draft-simple", "--spec-draft-n-max": LLAMA_CPP_LENGTH, "--temp": 0}
    log = _llama_program(job, "llama-speculative-simple", flags, "--no-escape").stderr
    reading, writing = re.search(r"encoded .* in +(\S+) seconds", log), re.search(r"decoded .* speed: +(\S+)", log)
    if not reading or not writing:
        raise RuntimeError(f"llama.cpp's log has no timings:\n{log}")
    return Timing(float(reading[1]), float(writing[1]))


def llama_cpp_at_4_bits(job: Job) -> Timing:
    """With no draft its speed does not depend on the text, so `llama-bench` gets only the lengths."""
    flags = {"-m": job.folder / "target-q4.gguf", "-p": len(job.ids), "-r": 1, "-o": "json"}
    reading, writing = json.loads(_llama_program(job, "llama-bench", flags).stdout)
    return Timing(len(job.ids) / reading["avg_ts"], writing["avg_ts"])


def _llama_program(job: Job, name: str, flags: dict, *switches: str) -> subprocess.CompletedProcess[str]:
    words = [str(word) for pair in (flags | {"-n": job.tokens, "-t": job.threads}).items() for word in pair]
    command = [job.folder / "build" / "bin" / name, *words, *switches]
    return subprocess.run(command, capture_output=True, check=True, encoding="utf-8", errors="replace")


def openvino(job: Job) -> Timing:
    request = json.dumps(job._replace(folder=str(job.folder)))
    done = subprocess.run([sys.executable, __file__], input=request, stdout=subprocess.PIPE, check=True, text=True)
    return Timing(*json.loads(done.stdout.splitlines()[-1]))


def _openvino_call(job: Job) -> Timing:
    import numpy as np
    import openvino_genai as genai
    from openvino import Tensor

    draft = genai.draft_model(str(job.folder / "openvino-draft"), "CPU")
    engine = genai.LLMPipeline(str(job.folder / "openvino-target"), "CPU", draft_model=draft)
    config = engine.get_generation_config()
    config.num_assistant_tokens = OPENVINO_LENGTH
    config.stop_token_ids = {job.end_token}
    # The warm-up reads the prompt's end backwards, so that it leaves no prefix in the engine's cache.
    for ids, tokens in [(job.ids[: -2 * _WARM_UP_TOKENS : -1], _WARM_UP_TOKENS), (job.ids, job.tokens)]:
        config.max_new_tokens = tokens
        inputs = genai.TokenizedInputs(Tensor(np.array([ids])), Tensor(np.ones((1, len(ids)), np.int64)))
        began = time.perf_counter()
        result = engine.generate(inputs, config)
        seconds = time.perf_counter() - began
    first = result.perf_metrics.get_ttft().mean / 1000
    return Timing(first, (len(result.tokens[0]) - 1) / (seconds - first))


ENGINES = {"llama.cpp": llama_cpp, "llama.cpp-q4": llama_cpp_at_4_bits, "openvino": openvino}

if __name__ == "__main__":
    folder, *rest = json.load(sys.stdin)
    print(json.dumps(_openvino_call(Job(Path(folder), *rest))))
