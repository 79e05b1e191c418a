"""benchmarks/offload.py, on tiny models."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.tools.hub import saved

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "offload.py"


def test_every_way_is_timed_on_prompts_of_both_kinds(tmp_path):
    target, draft = saved.chat_pair(tmp_path)
    rows = [dict(question_id=81, turns=["Why?", "And?"]), dict(task_id="HumanEval/3", prompt="def f():")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--target", target, "--draft", draft, "--prompts", tmp_path / "rows.jsonl", "--ids", "81,HumanEval/3"]
    # In a process of its own, as it sets up logging.
    done = subprocess.run([sys.executable, SCRIPT, *flags, "--tokens=32"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ways = re.findall(r"^\| (\w+) +\| +[\d.]+ \| +[\d.]+ GB \|$", done.stdout, re.MULTILINE)
    assert ways == ["plain", "assisted", "undrafted", "speculative"]
    assert "HumanEval/3, speculative" in done.stdout
