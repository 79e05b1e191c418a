"""The pieces of a streamed text add up to the text."""

import pytest
import transformers as tf
from tokenizers import Tokenizer, decoders, models

from hf_specsample.tools.text.pieces import Pieces

from .tokenizers import byte_tokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"


def pieces_of(tokens, tokenizer):
    pieces = Pieces(tokenizer)
    return [*map(pieces.add, tokens), pieces.rest()]


def sentencepiece_like():
    names = ["▁a", "▁b", "<0xC3>", "<0xA9>", "<0xE4>"]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("make", [byte_tokenizer, tf.ByT5Tokenizer], ids=["Rust", "Python"])
def test_a_character_goes_to_the_token_that_completes_it(make):
    tokenizer = make()
    tokens = tokenizer.encode("a猫b", add_special_tokens=False)
    assert pieces_of(tokens, tokenizer) == ["a", "", "", "猫", "b", ""]


def test_half_a_character_at_the_end_is_not_lost():
    tokenizer = byte_tokenizer()
    assert pieces_of(tokenizer.encode("a猫")[:-1], tokenizer) == ["a", "", "", BROKEN]


def test_a_space_survives_a_special_token_before_it():
    tokenizer = sentencepiece_like()
    assert "".join(pieces_of([0, tokenizer.eos_token_id, 1], tokenizer)) == "a b"


def test_a_continued_text_keeps_its_first_space():
    assert [Pieces(sentencepiece_like(), before).add(1) for before in ([], [0])] == ["b", " b"]


def test_a_stray_byte_after_a_whole_character_stops_nothing():
    assert "".join(pieces_of([0, 2, 3, 4, 1, 0], sentencepiece_like())) == f"aé{BROKEN} b a"
