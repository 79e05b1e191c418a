"""Run a target that does not fit in memory. Its weights are fetched once a round rather than once a token."""

import argparse
import tempfile

import hf_specsample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-new-tokens", type=int, default=48)
parser.add_argument("--memory", default="2GB", help="for both models and their caches")
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    # The draft stays whole in memory. With a GPU, add it to the budget: {0: "8GB", "cpu": "16GB"}.
    model, draft, tokenizer = hf_specsample.load_pair(
        args.target, args.draft, max_memory={"cpu": args.memory}, offload_folder=folder, cache_tokens=256
    )
    messages = [dict(role="user", content="Write a Python function that checks whether a number is prime.")]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, assistant_model=draft, max_new_tokens=args.max_new_tokens)

print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(hf_specsample.last_stats(model))
on_disk = [name for name, place in getattr(model, "hf_device_map", {}).items() if place == "disk"]
print(f"{len(on_disk)} modules of the target stayed on disk")
