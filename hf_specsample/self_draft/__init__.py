"""The target as its own draft: a 4-bit copy of its matrices, which drafts on its KV cache."""
