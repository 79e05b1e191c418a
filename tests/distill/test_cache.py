import pytest
import safetensors.torch
import torch

from hf_specsample.distill import cache, scoring
from tests.distill.helpers import Killed, pair, trainer


def answers(folder, target, **settings):
    subject = trainer(folder, target, pair("t5" if target.config.is_encoder_decoder else "llama")[1], **settings)
    return subject.get_train_dataloader().dataset


@pytest.fixture
def written(monkeypatch):
    """The batches that the target has answered."""
    batches, write = [], cache.write
    monkeypatch.setattr(cache, "write", lambda *args, **kwargs: batches.append(args[1]) or write(*args, **kwargs))
    return batches


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_cached_probabilities_are_the_targets_own_at_the_temperature(kind, tmp_path):
    target, _ = pair(kind)
    target.generation_config.update(repetition_penalty=2.0, num_beams=2, eos_token_id=list(range(2, 20)))
    answers(tmp_path, target, temperature=0.7)
    samples = answers(tmp_path, target, temperature=0.7)
    assert len({len(sample.answer) for sample in samples}) > 2
    assert not any(2 <= token < 20 for sample in samples for token in sample.answer[:-1])
    _, expected = scoring.top_probabilities(scoring.Scorer(target, scoring.decoder_start(target)), samples, 0.7, 16)
    torch.testing.assert_close(torch.cat([sample.top_log_probs for sample in samples]), expected, atol=1e-4, rtol=0)


def test_an_interrupted_run_writes_only_the_rest_and_ends_the_same(tmp_path, written):
    target, _ = pair()

    def kill(*_):
        if len(written) == 3:
            raise Killed

    with target.register_forward_hook(kill), pytest.raises(Killed):
        answers(tmp_path / "killed", target, generation_batch_size=6)
    written.clear()
    resumed = answers(tmp_path / "killed", target, generation_batch_size=6)
    assert len(written) == 2
    assert resumed == answers(tmp_path / "whole", target, generation_batch_size=6)


def test_training_on_a_full_cache_never_runs_the_target(tmp_path):
    target, draft = pair()
    answers(tmp_path, target, save_strategy="no")
    subject, calls = trainer(tmp_path, target, draft, save_strategy="no"), []
    target.register_forward_hook(lambda *_: calls.append(1))
    assert subject.train().global_step == 6
    assert not calls


def test_another_target_or_setting_is_never_served_from_the_cache(tmp_path, written):
    answers(tmp_path, pair()[0])
    answers(tmp_path, pair()[0], learning_rate=1.0, loss="acceptance")
    assert len(written) == 1
    tuned, _ = pair()
    tuned.lm_head.weight.data[5, 5] += 1
    answers(tmp_path, tuned)
    for settings in (dict(temperature=0.5), dict(top_k=4), dict(max_new_tokens=4), dict(seed=1)):
        answers(tmp_path, pair()[0], **settings)
    assert len(written) == 6


@pytest.mark.parametrize("damage", ["cut", "version"])
def test_a_damaged_or_foreign_file_is_written_again(damage, tmp_path, written):
    first = answers(tmp_path, pair()[0])
    (path,) = (tmp_path / "_answers").iterdir()
    data = path.read_bytes()
    foreign = safetensors.torch.save(safetensors.torch.load(data), metadata={"version": "0"})
    path.write_bytes(data[:-9] if damage == "cut" else foreign)
    assert answers(tmp_path, pair()[0]) == first
    assert len(written) == 2
