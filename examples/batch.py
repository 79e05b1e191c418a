"""Sample replies to several prompts of different lengths in one call."""

import argparse

import torch

import hf_specsample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-new-tokens", type=int, default=48)
args = parser.parse_args()

model, draft, tokenizer = hf_specsample.load_pair(args.target, args.draft)
tokenizer.padding_side = "left"
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

questions = ["Name three planets.", "Why is the sky blue?", "Write a Python function that reverses a string."]
chats = [[dict(role="user", content=question)] for question in questions]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
inputs = inputs.to(model.device)

torch.manual_seed(0)
ids = model.generate(
    **inputs, assistant_model=draft, do_sample=True, temperature=0.7, max_new_tokens=args.max_new_tokens
)

for question, reply in zip(questions, ids[:, inputs["input_ids"].shape[1] :], strict=True):
    print(f"> {question}\n{tokenizer.decode(reply, skip_special_tokens=True)}\n")
print(hf_specsample.last_stats(model))
