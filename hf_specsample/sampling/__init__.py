"""The exact rules and their randomness, as tensor functions."""
