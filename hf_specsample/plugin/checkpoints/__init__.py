"""Saved models and adapters, and the drafts that are named by a string."""
