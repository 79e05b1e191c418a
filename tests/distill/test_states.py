"""The target's hidden states: taken while it writes, kept on disk, and always those of a plain pass."""

import peft
import pytest
import safetensors.torch
import torch

from hf_specsample.distill import DraftTrainingArguments, cache, writing
from hf_specsample.distill.samples import Sample
from hf_specsample.distill.scoring import Scorer
from hf_specsample.distill.taps import states_of
from tests import toys
from tests.distill.helpers import Killed, head_trainer, pair

TAPS = (0, 1)
PROMPTS = [(5, 6, 7, 8), (9, 10), (5, 6, 7, 8), (9, 10), (5, 6, 7, 11)]


def plain_states(target, sample, taps=TAPS):
    states = target(input_ids=torch.tensor([sample.tokens[:-1]]), output_hidden_states=True).hidden_states
    return torch.cat([states[tap][0, 1 - sample.length :] for tap in taps], -1)


def write(target, prompts, folder):
    settings = writing.generation_settings(target, DraftTrainingArguments(output_dir=str(folder), max_new_tokens=6))
    samples = [Sample(prompt) for prompt in prompts]
    return writing.write(Scorer(target, None), samples, settings, seed=0, vocab_size=toys.VOCAB, top_k=4, taps=TAPS)


@pytest.mark.parametrize("prompts", [PROMPTS, [*PROMPTS, (4,)]], ids=["repeated", "one token"])
@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", toys.WIDE), ("gpt2", {}), ("mistral", dict(sliding_window=3))]
)
def test_states_taken_while_writing_are_those_of_a_plain_pass(kind, settings, prompts, tmp_path):
    target = toys.causal_lm(kind, eos_token_id=list(range(2, 20)), **settings)
    written = write(target, prompts, tmp_path)
    assert len({len(sample.answer) for sample in written}) > 1
    bare = [Sample(sample.prompt, sample.answer) for sample in written]
    for sample, read in zip(written, states_of(bare, Scorer(target, None), TAPS), strict=True):
        for states in (sample.states(), read):
            torch.testing.assert_close(states, plain_states(target, sample), atol=1e-4, rtol=1e-4)
    assert not target._forward_hooks and not target._forward_pre_hooks


def test_a_repeated_prompt_is_read_once_and_gets_the_same_answers(tmp_path, monkeypatch):
    target, shapes = toys.causal_lm(), []
    with target.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
        shared = write(target, PROMPTS, tmp_path)
    assert [shape for shape in shapes if shape[1] > 1] == [(3, 3)]
    monkeypatch.setattr(writing, "_has_plain_rows", lambda model: False)
    assert shared == write(target, PROMPTS, tmp_path)
    assert shared[0].answer != shared[2].answer


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_a_tuned_prompt_adds_no_states(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    target = toys.seeded(lambda: peft.get_peft_model(toys.causal_lm(), config))
    written = write(target, PROMPTS, tmp_path)
    for sample, states in zip(written, states_of(written, Scorer(target, None), TAPS), strict=True):
        torch.testing.assert_close(states, plain_states(target, sample), atol=1e-4, rtol=1e-4)


def samples_of(folder, target, **settings):
    return head_trainer(folder, target, save_strategy="no", **settings).get_train_dataloader().dataset


def test_states_take_their_stated_size_and_spare_the_target(tmp_path):
    target, calls = pair()[0], []
    subject = head_trainer(tmp_path, target, save_strategy="no", answers_per_prompt=2, generation_batch_size=64)
    samples = subject.get_train_dataloader().dataset
    (path,) = tmp_path.glob("_answers/states/*")
    tokens = sum(len(sample.prompt) + 2 * subject.args.max_new_tokens for sample in subject.train_dataset)
    stored = sum(tensor.nbytes for tensor in safetensors.torch.load_file(path).values())
    assert 0.8 < stored / (tokens * 2 * 32 * 4) <= 1
    torch.testing.assert_close(samples[-1].states(), plain_states(target, samples[-1], subject.head.settings.taps))
    target.register_forward_hook(lambda *_: calls.append(1))
    assert subject.train().global_step and not calls


@pytest.mark.parametrize("damage", ["cut", "version", "gone"])
def test_lost_states_are_computed_again_for_the_same_answers(damage, tmp_path):
    first = samples_of(tmp_path, pair()[0])
    expected = [sample.states() for sample in first]
    (path,) = tmp_path.glob("_answers/states/*")
    data = path.read_bytes()
    zeros = {name: tensor * 0 for name, tensor in safetensors.torch.load(data).items()}
    path.unlink()
    if damage != "gone":
        path.write_bytes(data[:-9] if damage == "cut" else safetensors.torch.save(zeros, metadata={"version": "0"}))
    again = samples_of(tmp_path, pair()[0])
    assert again == first
    torch.testing.assert_close([sample.states() for sample in again], expected, atol=1e-4, rtol=1e-4)


def test_answers_are_not_kept_without_their_states(tmp_path, monkeypatch):
    def kill(*_):
        raise Killed

    monkeypatch.setattr(cache.AnswerCache, "_save_states", kill)
    with pytest.raises(Killed):
        samples_of(tmp_path, pair()[0])
    assert not list(tmp_path.rglob("*.safetensors"))
