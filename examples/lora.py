"""Generate from a target with a LoRA adapter (pip install peft). The draft needs no adapter of its own."""

import argparse

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specsample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-new-tokens", type=int, default=96)
parser.add_argument("--adapter", help="a Hub id or a folder; the default is a new adapter, as at the start of training")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.target)
base = AutoModelForCausalLM.from_pretrained(args.target)
draft = AutoModelForCausalLM.from_pretrained(args.draft)
if args.adapter:
    model = PeftModel.from_pretrained(base, args.adapter)
else:
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")).eval()
hf_specsample.enable(model)

messages = [dict(role="user", content="Write a Python function that checks whether a number is prime.")]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
ids = model.generate(**inputs, assistant_model=draft, max_new_tokens=args.max_new_tokens)

print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(hf_specsample.last_stats(model))
