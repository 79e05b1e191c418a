"""Distil a draft for a target, and if it gained, save it and push it to the Hub.

python examples/distil_and_publish.py TARGET DRAFT prompts.jsonl my-draft --push my-name/my-draft
"""

import argparse
from pathlib import Path

from hf_specsample import load_pair
from hf_specsample.distill import DraftTrainer, DraftTrainingArguments
from hf_specsample.prompts import read_examples


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("target", "draft", "data", "output"):
        parser.add_argument(name)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--push", metavar="REPOSITORY", help="a private repository to push the draft to")
    args = parser.parse_args(argv)
    if any(Path(args.output).glob("[!_]*")):
        parser.error(f"{args.output} is not empty")

    prompts = read_examples(args.data)
    target, draft, tokenizer = load_pair(args.target, args.draft)
    settings = DraftTrainingArguments(
        output_dir=args.output, max_new_tokens=args.max_new_tokens, hub_model_id=args.push, hub_private_repo=True
    )
    trainer = DraftTrainer(model=draft, target=target, args=settings, train_dataset=prompts, processing_class=tokenizer)

    before = trainer.evaluate()["eval_overlap"]
    trainer.train()
    after = trainer.evaluate()["eval_overlap"]
    print(f"held-out overlap: {before:.3f} before, {after:.3f} after")

    if after > before:
        trainer.save_model()
        trainer.create_model_card()
        if args.push:
            trainer.push_to_hub()
    else:
        print("no gain, so nothing is saved: keep the draft that you started from")


if __name__ == "__main__":
    main()
