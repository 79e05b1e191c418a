"""Targets and drafts behind one protocol: their caches, their limits, and the self-check."""
