"""The round: draft, score, verify, keep."""
