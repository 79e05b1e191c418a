"""The code in the README and the manual runs, and their links lead somewhere."""

import itertools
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

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def with_toys(tmp_path_factory):
    """Puts tiny models in place of the README's."""
    folders = {}
    for size, model in zip(("1.7B", "135M"), toys.pair(noise=0.01), strict=True):
        folders[size] = tmp_path_factory.mktemp("model").as_posix()
        model.save_pretrained(folders[size])
        toys.tokenizer(chat=True).save_pretrained(folders[size])
    return lambda code: re.sub(r"HuggingFaceTB/SmolLM2-([\w.]+)-Instruct", lambda match: folders[match[1]], code)


def accepted_in(output):
    """The count in each line of stats."""
    return [int(count) for count in re.findall(r"(\d+) of \d+ drafted tokens accepted", output)]


def test_the_readmes_python(with_toys, capsys):
    names = {}
    with priced():
        exec(with_toys("\n".join(blocks("README.md", "python"))), names)
    stats = hf_specsample.last_stats(names["model"])
    assert stats.fallback is None and stats.tokens_per_round > 2  # lookup alone gets nowhere near
    assert accepted_in(capsys.readouterr().out) == [stats.accepted]


def test_the_readmes_commands(with_toys, capsys):
    lines = with_toys("".join(blocks("README.md", "sh"))).replace("\\\n", "").splitlines()
    for words in (shlex.split(line, comments=True) for line in lines):
        if words[:1] == ["hf-specsample"]:
            with priced():
                assert not main([*words[1:], "--max-new-tokens", "24"])
        elif words[:1] == ["make"]:
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    output = capsys.readouterr().out
    assert min(accepted_in(output)) >= 12
    (tokens_per_round,) = re.findall(r"^auto \(.*% +([\d.]+) +yes$", output, re.MULTILINE)
    assert float(tokens_per_round) > 2


@pytest.mark.parametrize(("folder", "test"), [("drafters", "test_repetition"), ("runners", "test_math")])
def test_the_manuals_own_drafter_and_back_end(folder, test, monkeypatch):
    code = blocks("docs/architecture.md", "python")
    ((module, tests),) = [pair for pair in itertools.pairwise(code) if f"def {test}(" in pair[1]]
    names = {"__name__": f"hf_specsample.{folder}.new", "__package__": f"hf_specsample.{folder}"}
    exec(module + tests, names)
    names[test](monkeypatch)


def test_the_python_of_the_page_on_batches():
    (model, draft), tokenizer = toys.pair(), toys.tokenizer()
    texts = [tokenizer.decode(range(5, end)) for end in (12, 30)]
    names = dict(hf_specsample=hf_specsample, model=model, draft=draft, tokenizer=tokenizer, texts=texts)
    exec("\n".join(blocks("docs/batches.md", "python")).replace("=256", "=8"), names)
    assert list(names["results"]) == ["req_0", "req_1"] and all(names["replies"])
    model.generate(torch.tensor(names["prompts"][1:]), max_new_tokens=2)
    assert hf_specsample.last_stats(model).cached_tokens == len(names["prompts"][1]) - 1


def test_every_option_and_stat_is_in_the_reference():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    fields = [*vars(hf_specsample.SpeculativeConfig()), *vars(hf_specsample.SpeculativeStats())]
    assert [name for name in fields if f"`{name}`" not in page] == []


def test_the_worked_round():
    """The rule gives the page's outcome from the page's numbers."""
    page = (ROOT / "docs/how-it-works.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \d \| `\w+` \| ([\d.]+) \| ([\d.]+) \| [\d.]+ \| ([\d.]+) \| (\w+)", page, re.MULTILINE)
    draft, target, uniforms = torch.tensor([[float(number) for number in row[:3]] for row in rows]).T
    draft, target = (torch.stack([share, 1 - share], -1)[None] for share in (draft, torch.cat([target, target[:1]])))
    kept, _ = rules.rejection(torch.zeros((1, 5), dtype=torch.long), draft, target, uniforms[None])
    assert [row[3] for row in rows].index("rejected") == kept


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
