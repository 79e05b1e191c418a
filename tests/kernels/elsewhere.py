"""Every worker against its reference, in a process whose environment has Numba compile for another CPU."""

import os
import sys

import torch

from hf_specsample.kernels.workers import emitter
from hf_specsample.sampling.distance import distance


def emulate_pairs():
    """The instruction that multiplies pairs of bfloat16, as two float32 multiply-adds."""
    stock = emitter.Emitter.multiply_add

    def multiply_add(emit, left, right, total):
        if left.type != emitter.INTS:
            return stock(emit, left, right, total)
        for part, operand in ((emit.builder.and_, -(1 << 16)), (emit.builder.shl, 16)):
            halves = (part(words, emitter.constant(emitter.INTS, operand)) for words in (left, right))
            total = stock(emit, *(emit.builder.bitcast(half, emitter.FLOATS) for half in halves), total)
        return total

    emitter.MULTIPLIES_PAIRS, emitter.Emitter.multiply_add = True, multiply_add


def main(cpu):
    if cpu == "pairs":
        emulate_pairs()  # before the workers read the constant
    from ..runners.cpu.reading import logits_of
    from .samples import checked_attention, checked_four_bits, checked_product, llama, noise, operands

    torch.set_num_threads(2)
    for rows in range(1, 14):
        checked_product(*operands(rows, 50, 100, torch.bfloat16))
        for dtype, form in [(torch.bfloat16, "Linear"), (torch.bfloat16, "int8"), (torch.float32, "Linear")]:
            checked_product(*operands(rows, 50, 320, dtype, form), is_prompt=True)
    if cpu == "pairs":  # no other worker knows of them
        return
    checked_product(*operands(5, 50, 100, torch.bfloat16, "int8"))
    checked_product(*operands(5, 50, 100, torch.bfloat16, "Conv1D"))
    for rows in (1, 2, 7):
        checked_four_bits(rows, 50, 300, torch.bfloat16)
    for dtype in (torch.float32, torch.bfloat16):
        checked_attention(
            *noise((2, 4, 5, 80), (2, 2, 45, 80), (2, 2, 45, 80), dtype=dtype), noise((1, 1, 5, 45))[0] > 0
        )
    model = llama("qwen3", vocab_size=256).bfloat16()
    in_blocks = logits_of(model, [20, 27, 30])
    assert distance(in_blocks, logits_of(model, [30], fast=False)) < 0.05
    assert torch.equal(in_blocks, logits_of(model, range(20, 31)))

    if cpu == "emulated":  # qemu cannot start a thread after a fork
        return
    parts = operands(7, 50, 100, torch.bfloat16)
    expected = checked_product(*parts).tolist()
    if not os.fork():  # OpenMP's threads do not survive this
        from hf_specsample.kernels.linear import product

        os._exit(product(*parts).tolist() != expected)
    assert os.wait()[1] == 0


if __name__ == "__main__":
    main(sys.argv[1])
    print(emitter.LANES)
