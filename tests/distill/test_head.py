"""Training an EAGLE-3 head through `DraftTrainer`."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.distill import DraftTrainer, HeadTrainingArguments
from hf_specsample.distill.head.vocabulary import likeliest_ids, reduced_reference
from hf_specsample.distill.samples import Sample
from hf_specsample.drafters.heads import eagle3_layouts
from hf_specsample.drafters.heads.files import Saved
from tests import toys
from tests.distill import helpers
from tests.distill.helpers import Killed, head_trainer, pair, texts, weights

HELD_OUT = texts(12, seed=1)


def drafted(head, sample, states, start, steps):
    """What `lm_head` reads at each step of the drafting path, from pair `start` on and along the true tokens."""
    ids, cache = torch.tensor([sample.tokens]), tf.DynamicCache()
    carry, positions, results = head.fuse(states[None, : start + 1]), torch.arange(start + 1), []
    for _ in range(steps):
        normed, carry = head(head.embed_tokens(ids[:, positions + 1]), carry, positions[None], None, cache)
        results.append(normed[0, 0])
        positions = positions[-1:] + 1
    return results


def test_unrolled_steps_are_those_of_drafting(tmp_path):
    subject = head_trainer(tmp_path, pair(eos_token_id=list(range(2, 20)))[0], num_train_epochs=1)
    subject.train()
    samples = list({len(sample.answer): sample for sample in subject.get_train_dataloader().dataset}.values())
    assert {1, 2, 7} <= {len(sample.answer) for sample in samples}
    states = [sample.states() for sample in samples]
    hidden, steps, places = subject.model(samples, states, 3)
    expected, offset = {}, 0
    for sample, own in zip(samples, states, strict=True):
        for place in range(len(sample.answer)):
            rows = drafted(
                subject.head, sample, own, len(sample.prompt) - 2 + place, min(3, len(sample.answer) - place)
            )
            expected |= {(step, offset + place + step): row for step, row in enumerate(rows)}
        offset += len(sample.answer)
    found = dict(zip(zip(steps.tolist(), places.tolist(), strict=True), hidden, strict=True))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_reported_overlap_is_that_of_the_drafting_path_with_the_whole_target(tmp_path):
    target, shared = pair()[0], []
    subject = head_trainer(tmp_path, target, temperature=0, num_train_epochs=1)
    subject.train()
    head = subject.head
    for text in HELD_OUT[:3]:
        prompt = toys.tokenizer()(text)["input_ids"]
        ids = target.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        outputs = target(ids, output_hidden_states=True)
        states = torch.cat([outputs.hidden_states[tap][0] for tap in head.settings.taps], -1)
        for start in range(len(prompt) - 1, ids.shape[1] - 2):
            (hidden,) = drafted(head, Sample(tuple(ids[0].tolist())), states, start, 1)
            true = outputs.logits[0, start + 1].softmax(-1)[head.target_ids()]
            shared.append(torch.minimum(true, head.lm_head(hidden).softmax(-1)).sum().item())
    assert subject.evaluate(HELD_OUT[:3])["eval_overlap"] == pytest.approx(sum(shared) / len(shared), abs=1e-5)


def test_the_trainers_own_prompts_can_be_evaluated_and_predict_is_refused(tmp_path):
    subject = head_trainer(tmp_path, pair()[0], texts(8), held_out=HELD_OUT[:3])
    assert subject.evaluate(subject.eval_dataset)["eval_overlap"] == subject.evaluate(HELD_OUT[:3])["eval_overlap"]
    with pytest.raises(TypeError, match="no predict"):
        subject.predict(HELD_OUT)


def test_the_vocabulary_holds_the_likeliest_tokens_and_the_target_is_renormalised_to_it():
    tokens, chances = torch.tensor([[7, 4], [9, 7]]), torch.tensor([[0.5, 0.2, 0.3], [0.6, 0.3, 0.1]])
    samples = [Sample((1,), (7, 9), tokens, chances.log())]
    assert likeliest_ids(samples, 12, 5).tolist() == [0, 1, 4, 7, 9]
    ids = likeliest_ids(samples, 12, 2)
    values, indices = reduced_reference(samples, torch.tensor([1, 0]), ids)(slice(None))
    assert (ids.tolist(), indices.tolist()) == ([7, 9], [[1, 0], [0, 2]])
    torch.testing.assert_close(values.exp(), torch.tensor([[0.6, 0.3, 0.1], [0.625, 0, 0.375]]))


def tokens_a_round(target, head):
    options = dict(do_sample=True, top_k=0, max_new_tokens=8, assistant_model=head)
    found = []
    for seed, text in enumerate(HELD_OUT):
        ids = torch.tensor([toys.tokenizer()(text)["input_ids"]])
        hf_specsample.generate(target, ids, **options, speculative_config=dict(draft_length=3, lookup=False, seed=seed))
        found.append(hf_specsample.last_stats(target).tokens_per_round)
    return sum(found) / len(found)


def test_a_trained_head_drafts_better_and_survives_a_reload(tmp_path):
    target = pair()[0]
    subject = head_trainer(
        tmp_path,
        target,
        texts(96),
        held_out=HELD_OUT,
        answers_per_prompt=4,
        top_k=64,
        per_device_train_batch_size=16,
        learning_rate=1e-2,
    )
    overlap, rounds = subject.evaluate()["eval_overlap"], tokens_a_round(target, subject.head)
    subject.train()
    subject.save_model()
    reloaded = eagle3_layouts.load(Saved(str(tmp_path)))
    assert subject.evaluate()["eval_overlap"] > overlap + 0.05
    assert tokens_a_round(target, reloaded) == tokens_a_round(target, subject.head) > rounds + 0.05
    assert "An EAGLE-3 head" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", dict(loss="forward_kl", draft_vocab_size=1000)),
        ("gemma2", dict(loss="reverse_kl", bf16=True, temperature=0.7)),
        ("llama", dict(loss="total_variation", answers="given", unroll_steps=1)),
    ],
)
def test_held_out_overlap_rises(kind, settings, tmp_path):
    target = pair(kind)[0].to(torch.bfloat16 if settings.get("bf16") else torch.float32)
    rows = [{"prompt": text, "answer": text[::-1].upper()} for text in texts(64)]
    subject = head_trainer(tmp_path, target, rows, held_out=HELD_OUT, **settings)
    before = subject.evaluate()["eval_overlap"]
    subject.train()
    assert subject.evaluate()["eval_overlap"] > before + 0.01


def test_fresh_states_and_wrapped_targets_teach_the_same(tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = toys.seeded(lambda: peft.get_peft_model(pair()[0], config))
    merged = copy.deepcopy(adapted).merge_and_unload()
    original = weights(merged)
    offloaded = accelerate.disk_offload(copy.deepcopy(merged), tmp_path / "disk", torch.device("cpu"))
    losses = []
    for index, target in enumerate([merged, merged, adapted, offloaded, pair()[0]]):
        subject = head_trainer(tmp_path / str(index), target, num_train_epochs=1, cache_states=index != 1)
        losses.append(subject.train().training_loss)
        assert (tmp_path / f"{index}/_answers/states").exists() == (index != 1)
    assert losses[:4] == pytest.approx([losses[0]] * 4, abs=1e-3)
    assert losses[4] != pytest.approx(losses[0], abs=1e-3)
    assert torch.equal(weights(merged), original) and all(weight.grad is None for weight in merged.parameters())


def test_training_resumes_to_the_same_weights(tmp_path):
    def run(folder, *callbacks):
        subject = head_trainer(
            folder, pair()[0], extra=dict(callbacks=list(callbacks)), save_strategy="steps", save_steps=4
        )
        subject.train(resume_from_checkpoint=True)
        return weights(subject.head)

    with pytest.raises(Killed):
        run(tmp_path / "killed", helpers.KillAt(10))
    assert torch.equal(run(tmp_path / "killed", helpers.KillAt(1)), run(tmp_path / "whole"))


def test_what_cannot_be_trained_is_named(tmp_path):
    target, draft = pair()
    cases = [
        (lambda: head_trainer(tmp_path, helpers.t5()), "decoder-only target"),
        (lambda: head_trainer(tmp_path, target, answers="draft"), "cannot write answers"),
        (lambda: head_trainer(tmp_path, target, top_k=0), "top_k must be an integer >= 1"),
        (lambda: head_trainer(tmp_path, target, unroll_steps=0), "unroll_steps must be"),
        (lambda: head_trainer(tmp_path, target, gradient_checkpointing=True), "has no gradient_checkpointing"),
        (lambda: head_trainer(tmp_path, target).save_model(), "call train"),
        (lambda: head_trainer(tmp_path, pair(eos_token_id=list(range(96)))[0]).train(), "ends at its first token"),
    ]
    for call, message in cases:
        with pytest.raises(ValueError, match=message):
            call()
    common = dict(target=target, train_dataset=texts(), processing_class=toys.tokenizer())
    with pytest.raises(TypeError, match="leave out model"):
        DraftTrainer(draft, args=HeadTrainingArguments(output_dir=str(tmp_path)), **common)
    with pytest.raises(TypeError, match="pass a draft as model"):
        DraftTrainer(**common)
