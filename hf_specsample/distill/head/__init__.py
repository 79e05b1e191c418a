"""Training an EAGLE-3 head: its first weights, its vocabulary, its unrolled steps and its command."""
