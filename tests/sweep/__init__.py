"""Every causal-LM architecture against plain `generate`. Slow, so it is outside the quick tests: `make sweep`."""
