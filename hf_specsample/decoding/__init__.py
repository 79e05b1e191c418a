"""The round: propose, score, verify, commit."""
