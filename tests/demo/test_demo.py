"""The demo's three runs, its page, and the app around them."""

import html
import re
import threading

import pytest
import torch

from hf_specsample import SpeculativeStats
from hf_specsample.demo import app, page
from hf_specsample.demo.runs import Run, Runs, compare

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
    for runs in compare(target, draft, inputs, seed=5, **settings):
        assert (runs.plain.done or not runs.kernels.tokens) and (runs.kernels.done or not runs.speculative.tokens)
    assert runs.plain.ids == runs.kernels.ids == runs.speculative.ids == expected
    assert runs.plain.stats is None and runs.kernels.stats.drafted == 0 < runs.speculative.stats.drafted
    assert [origin for _, origin in runs.speculative.tokens].count("accepted") == runs.speculative.stats.accepted


def test_leaving_the_page_stops_the_generation():
    (target, draft), threads = toys.pair(), threading.active_count()
    updates = compare(target, draft, toys.prompts(), seed=0, max_new_tokens=5000)
    runs = next(updates)
    updates.close()
    assert len(runs.plain.tokens) < 5000 and threading.active_count() <= threads


def test_a_failure_reaches_the_caller():
    with pytest.raises(ValueError, match="temperature"):
        list(compare(*toys.pair(), toys.prompts(), seed=0, do_sample=True, temperature=-1.0, max_new_tokens=4))


def test_model_text_stays_text():
    tokenizer, text = toys.tokenizer(), '</div><b onclick="x">&amp; ${1+1} {{value}} \\n'
    run = Run([(token, "accepted") for token in tokenizer.encode(text)], 1.0, done=True)
    markup = page.render(Runs(run, run, run), tokenizer)
    assert texts(markup) == [text] * 3
    assert not re.search(r"<b onclick|[${}\\]", markup)


def test_a_character_split_across_tokens_is_shown_whole():
    tokenizer = byte_tokenizer()
    run = Run(list(zip(tokenizer.encode("aé"), ["accepted", "accepted", "recovered"], strict=True)), 1.0)
    markup = page.render(Runs(speculative=run), tokenizer)
    assert '<span class="accepted">a</span><span class="recovered">é</span></div>' in markup


def test_the_gain_from_speculation_is_shown_apart_from_that_of_the_kernels():
    tokens, stats = [(5, "bonus")] * 12, SpeculativeStats(new_tokens=12, rounds=4, drafted=10, accepted=8)
    runs = Runs(Run(tokens, 6.0, True), Run(tokens, 3.0, True), Run(tokens, 2.0, True, stats))
    markup = page.render(runs, toys.tokenizer()).replace("\N{MULTIPLICATION SIGN}", "x")
    for figure in ("2.00x from the loop and kernels", "1.50x from speculation", "3.00x in all", "(80%)", "the same"):
        assert figure in markup
    runs.speculative.tokens = [*tokens[:4], (6, "bonus")]
    assert "part at token 5" in page.render(runs, toys.tokenizer())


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
