"""The ways into and out of transformers."""
