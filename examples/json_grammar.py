"""Hold the reply to a JSON schema with xgrammar (pip install xgrammar). The grammar never sees a rejected token."""

import argparse

import xgrammar

import hf_specsample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-new-tokens", type=int, default=96)
args = parser.parse_args()

model, draft, tokenizer = hf_specsample.load_pair(args.target, args.draft)

fields = {"city": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}}
schema = {"type": "object", "properties": fields, "required": list(fields)}
vocabulary = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(schema, any_whitespace=False)

messages = [dict(role="user", content="Describe the largest city of France in JSON.")]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
ids = model.generate(
    **inputs,
    assistant_model=draft,
    logits_processor=[xgrammar.contrib.hf.LogitsProcessor(grammar)],  # it has state: make a new one for each call
    max_new_tokens=args.max_new_tokens,
)

print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(hf_specsample.last_stats(model))
