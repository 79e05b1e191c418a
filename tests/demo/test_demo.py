"""The demo's three runs, its page, and the app around them."""

import html
import itertools
import re
import threading

import pytest
import torch

from hf_specsample import SpeculativeStats
from hf_specsample.demo import app, page
from hf_specsample.demo.runs import Run, compare
from hf_specsample.tools.bench.comparison import WAYS

from .. import toys
from ..tools.text.tokenizers import byte_tokenizer


@pytest.fixture(autouse=True)
def private_seed():
    with torch.random.fork_rng(devices=[]):
        yield


def texts(markup):
    panels = re.findall(r'<div class="text">(.*?)</div>', markup, re.DOTALL)
    return [html.unescape(re.sub(r"</?span[^>]*>", "", panel)) for panel in panels]


def test_the_three_runs_give_plain_generates_text_one_after_the_other():
    (target, draft), inputs, settings = toys.pair(), toys.prompts(), dict(do_sample=True, max_new_tokens=24)
    torch.manual_seed(5)
    expected = target.generate(**inputs, **settings)[0, 7:].tolist()
    for runs in compare(target, draft, toys.tokenizer(), 5, **inputs, **settings):
        assert all(not later.tokens or earlier.done for earlier, later in itertools.pairwise(runs.values()))
    plain, kernels, speculative = runs.values()
    assert [[token for token, _, _ in run.tokens] for run in runs.values()] == [expected] * 3
    assert plain.stats is None and kernels.stats.drafted == 0 < speculative.stats.drafted
    assert [origin for _, _, origin in speculative.tokens].count("accepted") == speculative.stats.accepted


def test_leaving_the_page_stops_the_generation():
    threads = threading.active_count()
    updates = compare(*toys.pair(), toys.tokenizer(), 0, **toys.prompts(), max_new_tokens=5000)
    runs = next(updates)
    updates.close()
    assert len(runs[WAYS[0]].tokens) < 5000 and threading.active_count() <= threads


def test_a_failure_reaches_the_caller():
    settings = dict(do_sample=True, temperature=-1.0, max_new_tokens=4)
    with pytest.raises(ValueError, match="temperature"):
        list(compare(*toys.pair(), toys.tokenizer(), 0, **toys.prompts(), **settings))


def test_model_text_stays_text():
    text = '</div><b onclick="x">&amp; ${1+1} {{value}} \\n'
    markup = page.render(dict.fromkeys(WAYS, Run([(5, text, "accepted")], 1.0, done=True)))
    assert texts(markup) == [text] * 3
    assert not re.search(r"<b onclick|[${}\\]", markup)


def test_a_character_split_across_tokens_is_shown_whole():
    tokenizer = byte_tokenizer()
    ids = [5, *tokenizer.encode("aé")]
    spelling = dict(prefix_allowed_tokens_fn=lambda _, text: [ids[len(text)]], max_new_tokens=3)
    *_, runs = compare(*toys.pair(vocab_size=256), tokenizer, 0, input_ids=torch.tensor([ids[:1]]), **spelling)
    assert re.search(r'"text"><span class="\w+">a</span><span class="\w+">é</span></div>', page.render(runs))


def test_the_gain_from_speculation_is_shown_apart_from_that_of_the_kernels():
    tokens, stats = [(5, "a", "bonus")] * 12, SpeculativeStats(new_tokens=12, rounds=4, drafted=10, accepted=8)
    runs = dict(zip(WAYS, [Run(tokens, 6.0, True), Run(tokens, 3.0, True), Run(tokens, 2.0, True, stats)], strict=True))
    for figure in ("2.00x from the kernels", "1.50x from speculation", "3.00x in all", "(80%)", "the same"):
        assert figure in page.render(runs)
    runs[WAYS[2]].tokens = [*tokens[:4], (6, "b", "bonus")]
    assert "from token 5 on" in page.render(runs)


def test_a_draft_that_is_no_separate_model_is_refused_before_anything_loads(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo", "--target", "missing", "--draft", "self"])
    with pytest.raises(SystemExit):
        app.main()
    assert "--draft must be a separate model" in capsys.readouterr().err


def test_the_app_answers_and_refuses_bad_input(monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    gradio = pytest.importorskip("gradio")
    blocks = app.build(*toys.pair(), toys.tokenizer(chat=True))
    (respond,) = (event.fn for event in blocks.fns.values())
    *_, markup = respond("Hello", 16, 1, 3)
    assert len(set(texts(markup))) == 1 and texts(markup)[0]
    for prompt, seed, message in [(" ", 0, "Give a prompt"), ("Hi", None, "a seed"), ("x" * 600, 0, "the limit is")]:
        with pytest.raises(gradio.Error, match=message):
            next(respond(prompt, 16, 0, seed))
