"""Chat in the terminal, a line a turn. Each turn reads only what is new, as the cache is kept. End with Ctrl-D."""

import argparse
import inspect
import sys

from transformers import DynamicCache, TextStreamer

import hf_specsample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-new-tokens", type=int, default=256)
args = parser.parse_args()

model, draft, tokenizer = hf_specsample.load_pair(args.target, args.draft)
cache = DynamicCache(config=model.config)  # the draft's cache is kept for as long as this one lives
# transformers renamed this argument after 5.17.
keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
messages, cached = [], []

print("Say something.", file=sys.stderr)
for line in sys.stdin:
    messages.append(dict(role="user", content=line.strip()))
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    prompt = inputs["input_ids"][0].tolist()

    # The template may tokenise the last reply differently from how it was generated: keep only what still matches.
    pairs = zip(cached, prompt[:-1], strict=False)
    reused = next((i for i, (old, new) in enumerate(pairs) if old != new), min(len(cached), len(prompt) - 1))
    if reused < len(cached):
        cache.crop(reused - len(cached))

    ids = model.generate(
        **inputs,
        **{keyword: cache},
        assistant_model=draft,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        max_new_tokens=args.max_new_tokens,
    )[0].tolist()
    cached = ids[: cache.get_seq_length()]
    messages.append(dict(role="assistant", content=tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)))
    print(f"[{reused} tokens reused; {hf_specsample.last_stats(model)}]", file=sys.stderr)
