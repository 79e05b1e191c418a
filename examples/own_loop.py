"""Write the loop yourself with SpeculativeSampler: draw a draft, score it in one pass, verify it, and rewind."""

import argparse
import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TemperatureLogitsWarper

from hf_specsample import SpeculativeSampler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-new-tokens", type=int, default=48)
parser.add_argument("--draft-length", type=int, default=4)
parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.target)
target, draft = (AutoModelForCausalLM.from_pretrained(name) for name in (args.target, args.draft))
caches = {model: DynamicCache(config=model.config) for model in (target, draft)}
processors = [TemperatureLogitsWarper(args.temperature)] if args.temperature else []
sampler = SpeculativeSampler(processors, do_sample=bool(args.temperature), generator=torch.Generator().manual_seed(0))
# transformers renamed this argument after 5.17.
keyword = "cache" if "cache" in inspect.signature(target.forward).parameters else "past_key_values"


@torch.no_grad()
def logits(model, ids):
    """For the tokens that the model's cache does not hold yet."""
    return model(ids[:, caches[model].get_seq_length() :], **{keyword: caches[model]}).logits


messages = [dict(role="user", content="Write a Python function that checks whether a number is prime.")]
ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
reply, rounds = [], 0

while len(reply) < args.max_new_tokens and tokenizer.eos_token_id not in reply:
    drafted, draft_probs = ids, []
    for _ in range(args.draft_length):
        token, probs = sampler.draw(drafted, logits(draft, drafted)[:, -1])
        drafted = torch.cat([drafted, token[:, None]], 1)
        draft_probs.append(probs)

    target_logits = logits(target, drafted)[:, -args.draft_length - 1 :]
    tokens, counts = sampler.verify(ids, drafted[:, ids.shape[1] :], torch.stack(draft_probs, 1), target_logits)
    kept = tokens[:, : counts[0]]
    ids, reply, rounds = torch.cat([ids, kept], 1), reply + kept[0].tolist(), rounds + 1

    for cache in caches.values():  # forget the rejected tokens; neither model has read the last one kept
        if (surplus := cache.get_seq_length() - (ids.shape[1] - 1)) > 0:
            cache.crop(-surplus)

if tokenizer.eos_token_id in reply:
    reply = reply[: reply.index(tokenizer.eos_token_id)]
reply = reply[: args.max_new_tokens]
print(tokenizer.decode(reply, skip_special_tokens=True))
print(f"{len(reply)} tokens in {rounds} rounds")
