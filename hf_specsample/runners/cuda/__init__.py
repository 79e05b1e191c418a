"""The cuda runner, and what else only a GPU needs.

A round waits for the device once, for its verdict. It also waits for each guess of an eager draft at a tuned length;
for each token under a streamer, a stateful processor, a user's criterion or tensor parallelism; and on the stock
runner, where transformers checks a padded or static mask. Nothing on the device is float64, which MPS lacks.
"""
