"""Training an EAGLE-3 head: its first weights, its vocabulary and its unrolled steps."""
