"""An export works in a new process that cannot import the package."""

import json
import os
import subprocess
import sys

import pytest

from hf_specsample.tools.hub import contents, publish

from . import saved, stand_in

GENERATE = """
import json, sys
absent, target, draft, *places = sys.argv[1:]
sys.modules.update(dict.fromkeys(absent.split(",")))  # importing these now fails
import torch
from transformers import AutoModelForCausalLM

target, draft = (AutoModelForCausalLM.from_pretrained(name) for name in (target, draft))
call = dict(inputs=torch.tensor([[5, 6, 7]]), max_new_tokens=16, return_dict_in_generate=True)
plain = target.generate(**call)
for place in places:
    output = target.generate(
        **call, assistant_model=draft, num_assistant_tokens=3, custom_generate=place, trust_remote_code=True
    )
    print(json.dumps([torch.equal(output.sequences, plain.sequences), output.speculative_stats.accepted > 0]))
"""

# Runs app.py up to the point where it would serve.
SPACE = """
import json, os, runpy, sys
import gradio

def launch(app, **options):
    import hf_specsample
    analytics = app.analytics_enabled or gradio.analytics.analytics_enabled()
    print(json.dumps([hf_specsample.__file__, analytics, options["share"], options.get("server_name")]))

gradio.Blocks.launch = launch
runpy.run_path("app.py", run_name="__main__")
"""


def python(script, *args, cwd, **environment):
    environment = os.environ | {"HF_HOME": str(cwd / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"} | environment
    for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_MODULES_CACHE"):
        environment.pop(name, None)
    paths = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    done = subprocess.run(
        [sys.executable, "-c", script, *args], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_folder_and_a_hub_repository_need_neither_the_package_nor_its_extras(exported, tmp_path):
    files = {name: text.encode() for name, text in contents.repository_files("someone/speculate").items()}
    absent = "hf_specsample,numba,llvmlite,peft,datasets,matplotlib,gradio"
    with stand_in.serving() as hub:
        hub.repositories["models/someone/speculate"] = files
        arguments = [absent, *saved.chat_pair(tmp_path), "someone/speculate", str(exported)]
        results = python(GENERATE, *arguments, cwd=tmp_path, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0")
    assert results == [[True, True]] * 2
    assert hub.downloaded == files.keys() - {"README.md"}


def test_a_space_runs_on_its_own_copy_without_analytics_or_a_public_address(tmp_path):
    pytest.importorskip("gradio")
    target, draft = saved.chat_pair(tmp_path)
    space = tmp_path / "space"
    publish.write(contents.space_files(), space)
    (result,) = python(SPACE, "--target", target, "--draft", draft, cwd=space, HF_HUB_OFFLINE="1")
    assert result == [str(space / "hf_specsample/__init__.py"), False, False, None]
