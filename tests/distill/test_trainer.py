import copy

import accelerate
import datasets
import pandas
import peft
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.distill import DraftTrainer, DraftTrainingArguments
from hf_specsample.distill.resuming import last_checkpoint
from tests import toys
from tests.distill import helpers
from tests.distill.helpers import Killed, pair, texts, trainer, weights

HELD_OUT = texts(12, seed=1)
LORA = dict(r=4, lora_alpha=8, target_modules="all-linear")


def gain(subject):
    before = subject.evaluate()["eval_overlap"]
    subject.train()
    return subject.evaluate()["eval_overlap"] - before


def acceptance(target, draft):
    inputs = toys.tokenizer()(HELD_OUT * 4, padding=True, return_tensors="pt", return_token_type_ids=False)
    options = dict(do_sample=True, top_k=0, max_new_tokens=8, speculative_config=dict(draft_length=1, seed=0))
    hf_specsample.generate(target, **inputs, assistant_model=draft, **options)
    return hf_specsample.last_stats(target).acceptance_rate


def test_acceptance_rises_and_survives_a_reload(tmp_path):
    target, draft = pair()
    before = acceptance(target, draft)
    subject = trainer(tmp_path, target, draft, texts(160), held_out=HELD_OUT, num_train_epochs=4)
    subject.train()
    subject.save_model()
    reloaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert acceptance(target, reloaded) == acceptance(target, draft) > before + 0.05
    assert reloaded.config.use_cache


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("t5", {}),
        ("llama", dict(loss="reverse_kl", answers="draft")),
        ("llama", dict(loss="total_variation", top_k=0)),
        ("llama", dict(loss="acceptance", temperature=0)),
        ("llama", dict(bf16=True, temperature=0.7, answers_per_prompt=2, num_train_epochs=1)),
        ("llama", dict(extra=dict(peft_config=peft.LoraConfig(**LORA)), learning_rate=1e-2)),
    ],
)
def test_held_out_overlap_rises(kind, settings, tmp_path):
    target, draft = pair(kind)
    if kind == "t5":
        draft = toys.perturbed(target, 1.0)
    assert gain(trainer(tmp_path, target, draft, texts(96), held_out=HELD_OUT, **settings)) > 0.02


def test_reported_overlap_is_over_the_whole_vocabulary_on_answer_tokens(tmp_path):
    target, draft = pair()
    tokenizer, shared = toys.tokenizer(chat=True), []
    for text in HELD_OUT[:3]:
        messages = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = target.generate(inputs["input_ids"], max_new_tokens=8, do_sample=False)
        sides = [model(ids).logits[0, inputs["input_ids"].shape[1] - 1 : -1].softmax(-1) for model in (target, draft)]
        shared.append(torch.minimum(*sides).sum(-1))
    subject = trainer(tmp_path, target, draft, chat=True, temperature=0, top_k=2)
    assert subject.evaluate(HELD_OUT[:3])["eval_overlap"] == pytest.approx(torch.cat(shared).mean().item(), abs=1e-5)


def test_accumulation_equals_one_large_batch(tmp_path):
    results = []
    for size, steps in [(8, 1), (2, 4)]:
        target, draft = pair(eos_token_id=list(range(2, 20)))  # answers of many lengths
        batching = dict(per_device_train_batch_size=size, gradient_accumulation_steps=steps)
        options = dict(optim="sgd", max_grad_norm=0, learning_rate=0.05, warmup_steps=0, save_strategy="no")
        trainer(tmp_path, target, draft, texts(8), **batching, **options).train()
        results.append(weights(draft))
    torch.testing.assert_close(*results)
    assert (results[0] - weights(pair()[1])).abs().max() > 1e-3


@pytest.mark.parametrize("answers", ["target", "draft"])
@pytest.mark.parametrize(("target_width", "draft_width"), [(128, 96), (96, 128)])
def test_padded_vocabularies_train(target_width, draft_width, answers, tmp_path):
    target, draft = toys.causal_lm(vocab_size=target_width), toys.causal_lm(seed=1, vocab_size=draft_width)
    assert gain(trainer(tmp_path, target, draft, texts(48), held_out=HELD_OUT, answers=answers)) > 0
    assert weights(draft).isfinite().all()


def test_a_peft_or_offloaded_target_teaches_as_its_plain_twin_does(tmp_path):
    adapted = toys.seeded(lambda: peft.get_peft_model(pair()[0], peft.LoraConfig(**LORA, init_lora_weights=False)))
    merged = copy.deepcopy(adapted).merge_and_unload()
    offloaded = accelerate.disk_offload(copy.deepcopy(merged), tmp_path / "disk", torch.device("cpu"))
    results = []
    for target in (merged, adapted, offloaded, pair()[0]):
        subject = trainer(tmp_path / str(len(results)), target, pair()[1], num_train_epochs=1)
        subject.train()
        results.append(subject.evaluate()["eval_overlap"])
    assert results[:3] == pytest.approx([results[0]] * 3, abs=1e-3)
    assert results[3] != pytest.approx(results[0], abs=1e-3)


def test_the_target_is_left_as_it_was(tmp_path):
    target, draft = pair(attention_dropout=0.5)
    original = copy.deepcopy(target.train())
    trainer(tmp_path, target, draft, top_k=0).train()
    assert torch.equal(weights(target), weights(original))
    assert (target.config, target.generation_config) == (original.config, original.generation_config)
    assert all(module.training and not module._forward_pre_hooks for module in target.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in target.parameters())


def test_the_best_checkpoint_is_kept_not_the_last(tmp_path):
    class Ruin(tf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == state.max_steps:
                model.lm_head.weight.data.neg_()

    subject = trainer(tmp_path, *pair(), extra=dict(callbacks=[Ruin()]))
    subject.train()
    first, last = (entry["eval_overlap"] for entry in subject.state.log_history if "eval_overlap" in entry)
    assert subject.evaluate()["eval_overlap"] == first > last
    subject.create_model_card()
    assert f"{first:.3f}" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        dict(),
        dict(save_strategy="steps", save_steps=2),
        dict(save_strategy="steps", save_steps=2, answers="draft"),
        dict(save_strategy="steps", save_steps=2, lora=True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*checkpoint-6 is passed over")
def test_training_resumes_to_the_same_weights(settings, tmp_path):
    def run(folder, *callbacks):
        options = dict(settings, num_train_epochs=3, load_best_model_at_end=False)
        extra = dict(callbacks=list(callbacks), peft_config=peft.LoraConfig(**LORA) if options.pop("lora", 0) else None)
        subject = trainer(folder, *pair(attention_dropout=0.2), extra=extra, **options)
        subject.train(resume_from_checkpoint=True)
        return weights(subject.model)

    with pytest.raises(Killed):
        run(tmp_path / "killed", helpers.KillAt(5))
    (tmp_path / "killed/checkpoint-6").mkdir()  # as if killed while saving
    (tmp_path / "killed/checkpoint-6/trainer_state.json").write_text('{"global_st')
    assert last_checkpoint(tmp_path / "killed")[-1] in "34"
    assert torch.equal(run(tmp_path / "killed", helpers.KillAt(1)), run(tmp_path / "whole"))


def test_held_out_prompts_are_never_trained_on(tmp_path):
    rows = datasets.Dataset.from_dict({"prompt": texts(20) * 3})
    for held_out, count in [(None, 2), (texts(5), 5)]:
        subject = trainer(tmp_path, *pair(), rows, held_out=held_out)
        assert (len(subject.eval_dataset), len(subject.train_dataset)) == (count, 60 - 3 * count)
        assert not set(subject.eval_dataset) & set(subject.train_dataset)


def test_given_answers_follow_the_serving_prompt(tmp_path):
    rows = [{"prompt": "hi", "answer": "yes"}]
    subject = trainer(tmp_path, *pair(), rows, chat=True, answers="given", eval_strategy="no")
    ((sample,),) = (batch["samples"] for batch in subject.get_train_dataloader())
    decode = subject.processing_class.decode
    assert (decode(sample.prompt), decode(sample.answer)) == ("<s>user: hi</s><s>assistant: ", "yes</s>")
    assert sample.top_log_probs.shape == (4, 17)


def test_over_long_prompts_are_counted(tmp_path):
    with pytest.warns(UserWarning, match=r"2 of 26 prompts are longer than 24 tokens .*train_dataset\[24\]"):
        subject = trainer(tmp_path, *pair(max_position_embeddings=32), [*texts(), "a" * 25, "b" * 99])
    assert len(subject.train_dataset) + len(subject.eval_dataset) == 24


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(loss="kl"), "loss must be one of forward_kl"),
        (dict(temperature=-1), "temperature must be"),
        (dict(top_k=1.5), "top_k must be an integer"),
        (dict(answers="draft", answers_per_prompt=2), "answers_per_prompt"),
        (dict(answers="given"), r"train_dataset\[0\]: no token to supervise"),
        (dict(max_prompt_length=2), "24 of 24 prompts are longer"),
        (dict(max_new_tokens=512), "does not fit a context of 512"),
        (dict(data=["a", "a"]), "two different prompts"),
        (dict(data=["a"], held_out=["a"]), "none is left"),
        (dict(data=[]), "train_dataset is empty"),
        (dict(data="prompts.jsonl"), "a list or a Dataset"),
        (dict(data=pandas.DataFrame({"prompt": texts(), "answer": texts()})), "a list or a Dataset .* not DataFrame"),
        (dict(extra=dict(data_collator=list)), "no use for data_collator"),
    ],
)
def test_bad_input_is_named(settings, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        trainer(tmp_path, *pair(), **settings)


def test_pairs_that_cannot_be_trained_are_refused(tmp_path):
    target, draft = pair()
    common = dict(target=target, train_dataset=texts(), processing_class=toys.tokenizer())
    cases = [(target, "shares weights"), (helpers.t5(), "decoder-only"), (draft.requires_grad_(False), "no trainable")]
    for model, message in cases:
        with pytest.raises(ValueError, match=message):
            DraftTrainer(model, args=DraftTrainingArguments(output_dir=str(tmp_path)), **common)
