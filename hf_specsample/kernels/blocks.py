"""From a layer's description to its steps. Each function reads as the `forward` that it stands in for."""

import torch

from .layers import Attention, Block, Branch, DeltaNet, Experts, Layer, Mlp, Norm, Rope
from .program import Program, Values
from .workers import steps


def write_layer(program: Program, layer: Layer, state: Values) -> None:
    for block in layer.blocks:
        total = _branch(program, block, block.branches[0], state, "output")
        for branch in block.branches[1:]:
            program.add(total, _branch(program, block, branch, state, "second output"))
        program.add(state, program.normalise(total, block.after), block.scale)
    if layer.scale != 1:
        program.step(steps.SCALE, state, number=layer.scale)


def _branch(program: Program, block: Block, branch: Branch, state: Values, name: str) -> Values:
    """Its result is in the buffer of that `name`."""
    if block.embedding is None:
        inputs = program.normalise(state, branch.before, program.buffer("inputs", state.size))
    else:
        inputs, (embedding, norm) = program.buffer("inputs", 2 * state.size), block.embedding
        program.normalise(program.given(embedding), norm, inputs.cut(0, state.size))
        normed = program.normalise(state, branch.before, inputs.cut(state.size, state.size))
        if block.keeps_normed:
            program.step(steps.COPY, normed, state)
    if isinstance(body := branch.body, Experts):
        output = _experts(program, body, inputs, state, name)
    elif isinstance(body, Mlp):
        output = _mlp(program, body, inputs, name)
    else:
        mixed = _attention(program, body, inputs) if isinstance(body, Attention) else _delta_net(program, body, inputs)
        output = program.multiply(mixed.whole(), [body.output], name)
    return program.normalise(output, branch.after)


def _attention(program: Program, layer: Attention, inputs: Values) -> Values:
    size, kv_size = layer.size, layer.kv_heads * layer.size
    query_size = layer.output.depth * (2 if layer.is_gated else 1)
    projected = program.multiply(inputs, layer.inputs, "projected")
    queries, gates = projected.cut(0, query_size).in_parts(2 * size if layer.is_gated else size).split(size, size)
    _prepare(program, layer, queries, layer.query_norm, layer.rope)
    if projected.size > query_size:
        keys, values = (part.in_parts(size) for part in projected.split(query_size, kv_size, kv_size)[1:])
        if projected.size == query_size + kv_size:
            values = program.step(steps.COPY, keys, program.buffer("values", kv_size).in_parts(size))
        _prepare(program, layer, keys, layer.key_norm, layer.rope)
        _prepare(program, layer, values, layer.value_norm, None)
        program.step(steps.STORE, keys, other=values, cache=layer.cache)
    mixed = program.attend(queries, layer)
    return program.activate(mixed, gates, steps.SIGMOID) if layer.is_gated else mixed


def _prepare(program: Program, layer: Attention, heads: Values, norm: Norm | None, rope: Rope | None) -> None:
    program.normalise(heads, norm)
    if layer.clip:
        program.step(steps.CLIP, heads, number=layer.clip)
    if rope:
        program.rotate(heads, *rope)


def _delta_net(program: Program, layer: DeltaNet, inputs: Values) -> Values:
    heads, keys = len(layer.rates), layer.key_heads * layer.key_size
    sizes = keys, keys, layer.output.depth, layer.output.depth
    if layer.is_interleaved:
        wide, narrow = (program.multiply(inputs, [own], f"part {index}") for index, own in enumerate(layer.inputs))
        wide = _grouped(program, wide, sizes, layer.key_heads, "projected")
        betas, decays = _grouped(program, narrow, (heads, heads), layer.key_heads, "gates").split(heads, heads)
    else:
        wide = program.multiply(inputs, layer.inputs[:-2], "projected")
        betas, decays = (
            program.multiply(inputs, [own], f"part {index}") for index, own in enumerate(layer.inputs[-2:])
        )
    channels, gates = wide.split(sum(sizes[:3]), sizes[3])
    mixed = program.normalise(program.recur(channels, betas, decays, layer), layer.norm)
    return program.activate(mixed.whole(), gates, steps.UNROUNDED_SILU)


def _grouped(program: Program, source: Values, sizes: tuple[int, ...], heads: int, name: str) -> Values:
    """`source` has a piece of each of `sizes` for each head in turn. The result has each of them in one piece."""
    result = program.buffer(name, source.size)
    pieces = source.in_parts(source.size // heads).split(*(size // heads for size in sizes))
    for piece, home in zip(pieces, result.split(*sizes), strict=True):
        program.step(steps.COPY, piece, home.in_parts(piece.size))
    return result


def _mlp(program: Program, layer: Mlp, inputs: Values, name: str) -> Values:
    size = layer.output.depth
    gates, values = program.multiply(inputs, layer.inputs, "projected").split(size, size)
    values = values if layer.values is None else program.given(layer.values)
    mixed = program.activate(values, gates, layer.activation, program.buffer("mixed", size))
    output = program.multiply(mixed, [layer.output], name)
    if layer.gate is not None:
        program.activate(output, program.multiply(inputs, [layer.gate], "gates"), steps.SIGMOID)
    return output


def _experts(program: Program, layer: Experts, inputs: Values, state: Values, name: str) -> Values:
    routed, size, count = inputs, layer.output.depth, layer.chosen
    if layer.router_norm is not None:
        routed = program.normalise(state, layer.router_norm, program.buffer("routed", state.size))
        program.step(steps.SCALE, routed, number=state.size**-0.5)
    logits = program.multiply(routed, [layer.router], "gates")
    chosen, shares = program.route(logits, layer)
    places = program.buffer("places", count, torch.float32)
    copies = program.buffer("copies", count * inputs.size).in_parts(inputs.size)
    program.step(steps.SORT, inputs, copies, other=chosen, extra=places, count=count, groups=logits.size)
    gates, values = program.multiply_each(copies, layer.inputs, chosen, "projected").split(size, size)
    mixed = program.activate(values, gates, layer.activation, program.buffer("mixed", count * size).in_parts(size))
    outputs = program.multiply_each(mixed, layer.output, chosen, "copies")
    return program.step(steps.COMBINE, outputs, program.buffer(name, state.size), other=shares, extra=places)
