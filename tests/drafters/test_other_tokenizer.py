import copy

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hf_specsample.plugin.tokenizers import same_tokens

from .. import toys
from ..oracle import CACHE, GREEDY, SAMPLED, TRUSTING, assert_same

TEXT = "the kettle sings 🎵 привет мир, 你好世界 🙂🙂 and so it goes on; " * 12


def reversed_ids(tokenizer):
    vocabulary = {name: id if id < 3 else toys.VOCAB + 2 - id for name, id in tokenizer.get_vocab().items()}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
def test_tokenizers_of_equal_size_and_other_ids_are_told_apart(rule):
    (target, draft), tokenizer = toys.pair(noise=0), toys.tokenizer()
    other = reversed_ids(tokenizer)
    assert same_tokens(tokenizer, toys.tokenizer()) and not same_tokens(tokenizer, other)
    for weight in (draft.lm_head.weight, draft.model.embed_tokens.weight):
        weight.data[3:] = weight.data[3:].flip(0)
    before = copy.deepcopy(draft.state_dict())
    options = dict(config=dict(draft_length=3, verification=rule), only_ours=dict(assistant_tokenizer=other))
    kwargs = dict(do_sample=True, top_k=1, suppress_tokens=[0, 1, 2], tokenizer=tokenizer, **toys.prompts(4, 7))
    assert assert_same(target, draft, **options, **kwargs).acceptance_rate > 0.7
    torch.testing.assert_close(draft.state_dict(), before, rtol=0, atol=0)


def byte_pairs(size):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend)


def reciter(tokenizer, widths):
    """A model that continues TEXT from wherever the last few bytes that it was fed occur in it."""
    model = toys.causal_lm(vocab_size=len(tokenizer), max_position_embeddings=4096)
    names = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))  # one character for each byte
    script = "".join(tokenizer.tokenize(TEXT))

    def following(fed, end):
        last = "".join(names[token] for token in fed[:end])[-9:]
        rest = script.partition(last)[2]
        return [20.0 * len(name) * rest.startswith(name) for name in names]

    def recite(_, args, kwargs, output):
        fed = vars(output[CACHE]).setdefault("fed", [])
        widths.append(kwargs["input_ids"].shape[1])
        fed[int(kwargs["position_ids"][0, 0]) :] = kwargs["input_ids"][0].tolist()
        rows = [following(fed, len(fed) - back) for back in reversed(range(output.logits.shape[1]))]
        output.logits = torch.tensor([rows])

    model.register_forward_hook(recite, with_kwargs=True)
    return model


@pytest.mark.parametrize("sizes", [(256, 275), (275, 256), (266, 290)])
@pytest.mark.parametrize("runner", ["stock"], indirect=True)  # a reciter keeps its text on the cache
def test_characters_split_across_tokens_are_drafted_at_a_steady_cost(sizes, runner, monkeypatch):
    (tokenizer, other), widths, decoded = map(byte_pairs, sizes), [], []
    target, draft = reciter(tokenizer, []), reciter(other, widths)
    decode = type(tokenizer).decode
    monkeypatch.setattr(
        type(tokenizer), "decode", lambda self, ids, **k: decoded.append(len(ids)) or decode(self, ids, **k)
    )
    kwargs = dict(input_ids=torch.tensor([tokenizer.encode(TEXT)[:5]]), max_new_tokens=130, tokenizer=tokenizer)
    options = dict(config=TRUSTING, only_ours=dict(assistant_tokenizer=other), seeds=[0])
    stats = assert_same(target, draft, **options, **kwargs, **GREEDY)
    assert stats.tokens_per_round > 2
    assert max(widths) < 25 and max(decoded) < 45


@pytest.mark.hub
@pytest.mark.parametrize("mode", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_distilgpt2_drafts_for_smollm2(mode):
    names = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
    target, draft = (tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
    tokenizer, other = (tf.AutoTokenizer.from_pretrained(name, padding_side="left") for name in names)
    inputs = tokenizer(["Привет, мир! 🙂 " * 4, "你好世界 🎵 one two. " * 3], padding=True, return_tensors="pt")
    kwargs = dict(tokenizer=tokenizer, max_new_tokens=16, **inputs, **mode)
    ours = dict(assistant_tokenizer=other)
    assert assert_same(target, draft, gains=mode is GREEDY, only_ours=ours, seeds=[0], **kwargs).drafted
