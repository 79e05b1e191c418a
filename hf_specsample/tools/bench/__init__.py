"""Measuring whether a draft is worth it: modes, timing, comparison of outputs, and the report."""
