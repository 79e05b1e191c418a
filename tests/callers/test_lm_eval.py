import json

import pytest

import hf_specsample

from ..oracle import COUPLED

lm_eval = pytest.importorskip("lm_eval", reason="run by make test-callers")
pytestmark = pytest.mark.hub

# Of unequal lengths, so that a batch is padded and its rows stop apart.
QUESTIONS = {
    "What is the capital of France, and which river runs through it?": "Paris",
    "Why is the sky blue?": "scattering",
    "List the first eight prime numbers.": "2, 3, 5, 7, 11, 13, 17, 19",
    "What does the Python function len return for a list?": "its length",
}


@pytest.fixture
def task(tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text("\n".join(json.dumps(dict(question=key, answer=value)) for key, value in QUESTIONS.items()))
    return dict(
        task="questions",
        dataset_path="json",
        dataset_kwargs=dict(data_files=dict(test=str(path)), cache_dir=str(tmp_path)),
        test_split="test",
        output_type="generate_until",
        doc_to_text="{{question}}",
        doc_to_target="{{answer}}",
        generation_kwargs=dict(until=["."], max_gen_toks=32, do_sample=False),
        metric_list=[dict(metric="exact_match", aggregation="mean", higher_is_better=True)],
    )


@pytest.mark.parametrize("batch_size", [1, 2])
def test_generate_until_speculates_and_gives_plains_text(load_target, tokenizer, draft, task, batch_size):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    lm = HFLM(load_target(), tokenizer=tokenizer, batch_size=batch_size)

    def answers():
        tasks = dict(tasks=[dict(task)], task_manager=TaskManager(include_defaults=False))
        results = lm_eval.simple_evaluate(
            lm, **tasks, apply_chat_template=True, system_instruction="Be brief.", bootstrap_iters=0
        )
        return [sample["resps"][0][0] for sample in results["samples"]["questions"]]

    expected = answers()
    hf_specsample.enable(lm.model, draft, **COUPLED)
    assert answers() == expected and len(set(expected)) == len(QUESTIONS)
    stats = hf_specsample.last_stats(lm.model)
    assert stats.fallback is None and stats.accepted and stats.rounds < stats.new_tokens, stats
