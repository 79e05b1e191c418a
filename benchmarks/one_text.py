"""Whether the draft changes a reply's logits, how often the reply parts from plain's, and which is nearer float32.

It decodes the built-in prompts of `hf-specsample bench` greedily. The digest covers every logit, so two runs with
other thread counts can be compared by it. Exits with 1 if a draft length changed a logit.
"""

import argparse
import hashlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers as tf
from torch import Tensor

import hf_specsample
from hf_specsample.tools.bench import builtin, workload
from hf_specsample.tools.cli import values
from hf_specsample.tools.text.tables import markdown

LENGTHS = (0, 7, "auto")


class Reply(NamedTuple):
    tokens: Tensor
    logits: Tensor  # [tokens, vocab]


class Comparison(NamedTuple):
    is_one_text: bool
    has_parted: bool
    text: Tensor  # as far as ours and plain's are the same
    ours: Tensor  # the logits along it, the last of which chose the tokens that part
    plain: Tensor


def reply(generate: Any, ids: Tensor, tokens: int, **options: Any) -> Reply:
    settings = dict(max_new_tokens=tokens, do_sample=False, return_dict_in_generate=True, output_logits=True)
    output = generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings, **options)
    return Reply(output.sequences[0, ids.shape[1] :], torch.cat(output.logits))


def speculative(target: Any, draft: Any, ids: Tensor, tokens: int, length: int | str) -> Reply:
    options = dict(assistant_model=draft, speculative_config={"draft_length": length})
    result = reply(lambda **arguments: hf_specsample.generate(target, **arguments), ids, tokens, **options)
    if fallback := hf_specsample.last_stats(target).fallback:
        raise RuntimeError(f"the call did not speculate, so it proves nothing: {fallback}")
    return result


def compare(target: Any, draft: Any, ids: Tensor, tokens: int) -> Comparison:
    ours, *others = (speculative(target, draft, ids, tokens, length) for length in LENGTHS)
    plain = reply(target.generate, ids, tokens)
    digest = hashlib.sha256(ours.logits.numpy().tobytes()).hexdigest()[:12]
    same = [mine == theirs for mine, theirs in zip(ours.tokens.tolist(), plain.tokens.tolist(), strict=False)]
    shared = len(same) if all(same) else same.index(False) + 1
    is_one_text = all(torch.equal(ours.logits, other.logits) for other in others)
    ending = "is plain's" if all(same) else f"parts from plain's at token {shared}"
    print(f"digest {digest}, {'the same' if is_one_text else 'NOT THE SAME'} at every length; the text {ending}")
    text = torch.cat([ids[0], ours.tokens[: shared - 1]])
    return Comparison(is_one_text, not all(same), text, ours.logits[:shared], plain.logits[:shared])


def errors(logits: Tensor, exact: Tensor) -> list[str]:
    """The root mean square error, and the mean Kullback-Leibler divergence from the exact distribution."""
    wanted, given = exact.double().log_softmax(-1), logits.double().log_softmax(-1)
    divergence = (wanted.exp() * (wanted - given)).sum(-1).mean()
    return [f"{(logits - exact).square().mean().sqrt():.4f}", f"{divergence:.5f}"]


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=values.positive_int, default=len(builtin.EXAMPLES), help="of prompts")
    parser.add_argument("--tokens", type=values.positive_int, default=48)
    args = parser.parse_args(argv)
    tokenizer = tf.AutoTokenizer.from_pretrained(args.target)
    target, draft = map(tf.AutoModelForCausalLM.from_pretrained, (args.target, args.draft))
    prompts = [torch.tensor([example.encode(tokenizer)]) for example in workload.select(builtin.EXAMPLES, args.count)]
    results = [compare(target, draft, ids, args.tokens) for ids in prompts]

    ours, plain = torch.cat([result.ours for result in results]), torch.cat([result.plain for result in results])
    identical, parted = sum(result.is_one_text for result in results), sum(result.has_parted for result in results)
    print(f"{identical} of {len(results)} replies have bit-identical logits at lengths {LENGTHS}")
    print(f"{parted} of {len(results)} part from plain's text, in {len(ours)} tokens compared")
    target.float()
    exact = torch.cat([target(result.text[None]).logits[0, -len(result.ours) :] for result in results])
    rows = [["hf_specsample", *errors(ours, exact)], ["plain", *errors(plain, exact)]]
    print(markdown([["Against float32", "Error of a logit", "KL divergence"], *rows]))
    return int(identical < len(results))


if __name__ == "__main__":
    sys.exit(main())
