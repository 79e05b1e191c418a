"""The code in the README and the manual runs, on toy models, and their links lead somewhere."""

import importlib
import itertools
import json
import re
import shlex
from pathlib import Path

import pytest
import torch

import hf_specsample
from hf_specsample.sampling import rules
from hf_specsample.tools.cli.main import main

from . import toys
from .clocks import priced
from .tools.serving.running import serving

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
# The Python of these has tests of its own.
SERVING = [page for page in PAGES if page.startswith("docs/serv")]
ARCHITECTURE = "docs/architecture.md"
PROMPTS = [f"Count from {number}." for number in range(12)]
QUICKLY = {
    "generate": "--max-new-tokens 24",
    "bench": "--max-new-tokens 24",
    "distill": "--max-new-tokens 8 --answers-per-prompt 1 --epochs 1 --timed-prompts 0",
}


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


def commands(page, program):
    """The arguments of each line that runs `program`."""
    lines = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", "").splitlines()
    return [words[1:] for words in (shlex.split(line, comments=True) for line in lines) if words[:1] == [program]]


@pytest.fixture(scope="module")
def with_toys(tmp_path_factory):
    """Puts small models in place of the manual's, wide enough for the kernels."""
    target, draft = (tmp_path_factory.mktemp("model").as_posix() for _ in range(2))
    for folder, model in zip((target, draft), toys.pair(noise=0.01, **toys.WIDE), strict=True):
        model.save_pretrained(folder)
        toys.tokenizer(chat=True).save_pretrained(folder)
    return lambda code: re.sub(r"HuggingFaceTB/[\w.-]+", lambda name: draft if "135M" in name[0] else target, code)


@pytest.fixture(autouse=True)
def in_a_folder_with_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("\n".join(PROMPTS))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in (*SERVING, ARCHITECTURE) and blocks(page, "python")]
)
def test_a_pages_python_runs_after_the_readmes(page, with_toys):
    names = {}
    with priced():
        for block in dict.fromkeys(blocks("README.md", "python") + blocks(page, "python")):
            exec(with_toys(block), names)
            stats = hf_specsample.last_stats(names["model"])
            if "trainer" not in names:
                assert stats.fallback is None and stats.accepted > stats.total_tokens / 4, block
            if "prefix_cache=True" in block:
                assert stats.cached_tokens == names["inputs"]["input_ids"].shape[1] - 1
    assert "trainer" not in names or Path(names["args"].output_dir, "model.safetensors").exists()


@pytest.mark.parametrize(
    "words",
    [words for page in PAGES for words in commands(page, "hf-specsample") if words[0] != "serve"],
    ids=lambda words: words[0],
)
def test_a_command_runs(words, with_toys, capsys):
    with priced():
        assert not main([*map(with_toys, words), *QUICKLY.get(words[0], "").split()])
    shown = capsys.readouterr()
    if "answers.jsonl" in words:
        answers = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
        assert len(answers) == len(PROMPTS) and all(answer["reply"] for answer in answers)
    elif words[0] == "generate":
        assert int(re.search(r"(\d+) of \d+ drafted", shown.out)[1]) >= 6  # lookup alone gets nowhere near
    elif words[0] == "bench":
        speculating = re.findall(r"^auto \(.*% +([\d.]+) +yes$", shown.out, re.MULTILINE)
        assert speculating and min(map(float, speculating)) > 1.3  # tokens a round
    else:
        assert Path(words[-1], "README.md").exists()


def test_the_servers_commands_parse(monkeypatch):
    started = []
    monkeypatch.setattr(importlib.import_module("hf_specsample.tools.cli.serve"), "run", started.append)
    lines = [words for page in PAGES for words in commands(page, "hf-specsample") if words[0] == "serve"]
    assert not any(map(main, lines)) and len(started) == len(lines) > 0


def test_the_readmes_server_answers_the_manuals_clients(with_toys, capsys):
    pytest.importorskip("transformers", minversion="5.25")
    ((_, *flags),) = [words for words in commands("README.md", "hf-specsample") if words[0] == "serve"]
    with serving(*map(with_toys, flags)) as server:
        code = with_toys("\n".join(block for page in SERVING for block in blocks(page, "python")))
        address = r"http://(127\.0\.0\.1|localhost):8000(/v1)?"
        assert re.search(address, code)  # or it would call whatever else listens there
        exec(re.sub(address, server.url, code), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize(("folder", "test"), [("drafters", "test_repetition"), ("runners", "test_math")])
def test_the_manuals_own_drafter_and_back_end(folder, test, monkeypatch):
    code = blocks(ARCHITECTURE, "python")
    assert len(code) == 4
    ((module, tests),) = [pair for pair in itertools.pairwise(code) if f"def {test}(" in pair[1]]
    names = {"__name__": f"hf_specsample.{folder}.new", "__package__": f"hf_specsample.{folder}"}
    exec(module + tests, names)
    names[test](monkeypatch)


def test_every_option_and_stat_is_in_the_reference():
    page = read("docs/api.md")
    fields = [*vars(hf_specsample.SpeculativeConfig()), *vars(hf_specsample.SpeculativeStats())]
    assert [name for name in fields if f"`{name}`" not in page] == []


def test_the_worked_round():
    """The rule gives the page's outcome from the page's numbers."""
    page = read("docs/how-it-works.md")
    rows = re.findall(r"^\| \d \| `\w+` \| ([\d.]+) \| ([\d.]+) \| [\d.]+ \| ([\d.]+) \| (\w+)", page, re.MULTILINE)
    draft, target, uniforms = torch.tensor([[float(number) for number in row[:3]] for row in rows]).T
    draft, target = (torch.stack([share, 1 - share], -1)[None] for share in (draft, torch.cat([target, target[:1]])))
    kept, _ = rules.rejection(torch.zeros((1, 5), dtype=torch.long), draft, target, uniforms[None])
    assert [row[3] for row in rows].index("rejected") == kept


def test_the_readmes_figures_are_those_that_have_a_method():
    figures = set(re.findall(r"\| \**(\d+\.\d+)", read("README.md")))
    assert figures and figures <= set(re.findall(r"\d+\.\d+", read("docs/performance.md")))


def test_the_readmes_make_targets_exist():
    targets = [target for (target,) in commands("README.md", "make")]
    assert targets and all(f"\n{target}:" in read("Makefile") for target in targets)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_links_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in read("README.md")] == []


def test_the_code_and_the_manual_name_only_files_that_exist():
    sources = [
        path
        for folder in ("hf_specsample", "benchmarks", "examples", "tests")
        for path in (ROOT / folder).rglob("*.py")
    ]
    pages = {page for path in (*sources, "Makefile") for page in re.findall(r"docs/[\w-]+\.md", read(path))}
    assert pages <= set(PAGES)
    files = set(re.findall(r"`(\w+/[\w/]+\.py)`", read(ARCHITECTURE))) - {"drafters/repeat.py", "runners/math.py"}
    assert [name for name in files if not (ROOT / name).exists() and not (ROOT / "hf_specsample" / name).exists()] == []
