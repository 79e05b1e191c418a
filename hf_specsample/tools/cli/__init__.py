"""The hf-specsample command."""
