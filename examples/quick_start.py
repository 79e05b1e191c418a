"""Enable a model, then pass a draft to the generate call that you already have."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specsample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-new-tokens", type=int, default=96)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.target)
model = hf_specsample.enable(AutoModelForCausalLM.from_pretrained(args.target))
draft = AutoModelForCausalLM.from_pretrained(args.draft)

messages = [dict(role="user", content="Write a Python function that checks whether a number is prime.")]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
ids = model.generate(**inputs, assistant_model=draft, max_new_tokens=args.max_new_tokens)

print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(hf_specsample.last_stats(model))
