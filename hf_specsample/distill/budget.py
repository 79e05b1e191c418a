"""How many answers the target writes for each prompt, when the user does not say."""

from .arguments import DraftTrainingArguments

_MOST_ANSWERS = 16  # further ones mostly repeat the earlier


def answers_within_budget(prompts: int, args: DraftTrainingArguments) -> int:
    """As many as fit the budget even if every one is as long as it may be, and at least one."""
    if args.answers != "target":
        return 1
    return min(max(args.ANSWER_BUDGET // (prompts * args.max_new_tokens), 1), _MOST_ANSWERS)


def announcement(prompts: int, answers: int, args: DraftTrainingArguments) -> str:
    how = f"samples {answers} answers" if args.temperature else f"gives 1 greedy and {answers - 1} sampled answers"
    return (
        f"With only {prompts} training prompts, the target {how} to each: at most "
        f"{prompts * answers * args.max_new_tokens:,} tokens, of a budget of {args.ANSWER_BUDGET:,}. "
        "Set --answers-per-prompt to change that."
    )
