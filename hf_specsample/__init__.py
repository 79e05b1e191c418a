"""Exact speculative sampling for transformers."""
