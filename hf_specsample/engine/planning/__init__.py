"""Which drafter runs in a round, and for how many tokens."""
