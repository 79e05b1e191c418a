"""Trained heads: small drafts that read the target's hidden states."""
