"""A tile of quantised weights, times inputs that `rounding` has made integers of 16 or 8 bits.

A group's products are summed as integers, which is exact: 128 * 255 * 32,767 is below 2**31. The groups
are then scaled and added in the order of depth, whatever the shape.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from exo_jupyter.engines.cpu.kernels.dot_products import (
    dot_bytes,
    dot_bytes_in_halves,
    dot_shorts,
    pair_products,
)
from exo_jupyter.engines.cpu.kernels.emitting import Sums, Tile
from exo_jupyter.engines.cpu.kernels.language import F32, I16, I32, I64
from exo_jupyter.engines.cpu.kernels.vector import constant, emit_fma
from exo_jupyter.engines.cpu.kernels.widening import from_half, split_bfloats
from exo_jupyter.engines.cpu.records import LINE_BYTES
from exo_jupyter.engines.cpu.storage import (
    BITS_MASK,
    BYTES_HEADER_BYTES,
    FORMAT_MASK,
    GROUP_SHIFT,
    NARROW,
    SHORTS_HEADER_BYTES,
    FloatFormat,
)

_Dot = Callable[[Tile, Any, Any, Any], Any]
_UNROLLED = 2  # lines in one turn of the innermost loop


def emit_packed_tile(tile: Tile, mode: int) -> None:
    builder, given, bits = tile.builder, tile.given, mode & BITS_MASK
    group, scales = builder.lshr(given.stored, I64(GROUP_SHIFT)), builder.and_(given.stored, I64(FORMAT_MASK))
    words = builder.udiv(group, I64(32 // bits))
    header = builder.select(builder.icmp_signed("==", scales, I64(int(FloatFormat.F32))), I64(2), I64(1))
    lines = builder.add(header, words)
    narrow = mode & NARROW
    size = tile.offset(I64(BYTES_HEADER_BYTES if narrow else SHORTS_HEADER_BYTES), group, 1 if narrow else 2)
    sum_group = _sum_bytes if narrow else _sum_shorts
    for place in tile.places:
        builder.store(constant(0.0, tile.floats), tile.output(*place), 4)
    with tile.loop(builder.udiv(given.depth, lines), {}) as groups:
        first, inputs = builder.mul(groups.index, lines), tile.offset(given.inputs, groups.index, size)
        tile.prefetch(given, first)
        sums = sum_group(tile, bits, builder.add(first, header), words, inputs)
        terms = _header(tile, scales, tile.offset(given.weights, first, LINE_BYTES))
        if narrow:  # its sums count the weights from the middle of their range
            middle = constant(2.0 ** (bits - 1), tile.floats)
            terms = [[scale, emit_fma(builder, scale, middle, bias)] for scale, bias in terms]
        _add_group(tile, sums, terms, inputs)


def _sum_shorts(tile: Tile, bits: int, first: Any, words: Any, inputs: Any) -> Sums:
    zeros = dict.fromkeys(tile.places, constant(0, tile.integers))
    numbers = tile.offset(inputs, 1, SHORTS_HEADER_BYTES)
    return _sum_group(tile, dot_shorts, bits, 16, first, words, numbers, zeros)


def _sum_bytes(tile: Tile, bits: int, first: Any, words: Any, inputs: Any) -> Sums:
    """As if the weights were counted from the middle of their range. The group's header has the difference.

    Up to 64 products at 4 bits thus fit in the halves of a lane: 32 * 8 * 127 is below 2**15.
    """
    target, numbers = tile.target, tile.offset(inputs, 1, BYTES_HEADER_BYTES)
    if target.is_arm and bits == 8:
        zeros = dict.fromkeys(tile.places, constant(0, tile.integers))
        return _sum_group(tile, _dot_signed, bits, 8, first, words, numbers, zeros)
    start = tile.offset(inputs, 2 if target.dots_bytes else 3, 4)
    starts = [tile.broadcast(row, start, I32) for row in range(tile.rows)]
    initial = {(row, vector): starts[row] for row, vector in tile.places}
    if target.dots_bytes:
        return _sum_group(tile, dot_bytes, bits, 8, first, words, numbers, initial)
    halves = _sum_group(tile, dot_bytes_in_halves, bits, 8, first, words, numbers, initial)
    return {
        place: pair_products(tile, each, constant(0x10001, tile.integers)) for place, each in halves.items()
    }


def _dot_signed(tile: Tile, sums: Any, weights: Any, inputs: Any) -> Any:
    """Flipping its highest bit takes 128 from a byte, and makes it signed."""
    return dot_bytes(
        tile, sums, tile.builder.xor(weights, constant(0x80808080 - 2**32, tile.integers)), inputs
    )


def _sum_group(
    tile: Tile, dot: _Dot, bits: int, width: int, first: Any, words: Any, inputs: Any, initial: Sums
) -> Sums:
    """Each `width` bits of a word give up one weight at a time, to meet inputs of that width."""
    builder, given, steps = tile.builder, tile.given, width // bits
    shorts = ir.VectorType(I16, 2 * tile.target.lanes)
    mask = constant((2**bits - 1) * (0x101 if width == 8 else 1), shorts)
    with tile.loop(builder.udiv(words, I64(_UNROLLED)), initial) as loop:
        for turn in range(_UNROLLED):
            word = tile.offset(I64(turn), loop.index, _UNROLLED)
            index, numbers = builder.add(first, word), tile.offset(inputs, word, 4 * steps)
            tile.prefetch(given, index)
            line = tile.offset(given.weights, index, LINE_BYTES)
            for step in range(steps):
                weights = [tile.load(tile.across(line, v, given.weight_gap), shorts) for v in tile.vectors]
                if steps > 1:
                    weights = [
                        builder.and_(builder.lshr(w, constant(step * bits, shorts)), mask) for w in weights
                    ]
                for row in range(tile.rows):
                    x = tile.broadcast(row, tile.offset(numbers, step, 4), I32)
                    for vector, weight in enumerate(weights):
                        loop.sums[row, vector] = dot(
                            tile, loop.sums[row, vector], builder.bitcast(weight, tile.integers), x
                        )
    return loop.sums


def _header(tile: Tile, scales: Any, line: Any) -> list[list[Any]]:
    """A scale and a bias for each vector. Branching on their format saves compiling every shape thrice."""
    builder = tile.builder
    blocks, joined = (
        {each: builder.append_basic_block() for each in FloatFormat},
        builder.append_basic_block(),
    )
    choice = builder.switch(scales, blocks[FloatFormat.F32])
    for stored in (FloatFormat.BF16, FloatFormat.F16):
        choice.add_case(I64(int(stored)), blocks[stored])
    builder.position_at_end(joined)
    header = [[builder.phi(tile.floats), builder.phi(tile.floats)] for _ in tile.vectors]
    for stored, block in blocks.items():
        builder.position_at_end(block)
        for vector, phis in enumerate(header):
            values = _scale_and_bias(tile, stored, tile.across(line, vector, tile.given.weight_gap))
            for phi, value in zip(phis, values, strict=True):
                phi.add_incoming(value, block)
        builder.branch(joined)
    builder.position_at_end(joined)
    return header


def _scale_and_bias(tile: Tile, stored: FloatFormat, address: Any) -> list[Any]:
    builder = tile.builder
    if stored is FloatFormat.F32:
        return [tile.load(tile.offset(address, line, LINE_BYTES), tile.floats) for line in (0, 1)]
    words = tile.load(address, tile.integers)
    if stored is FloatFormat.BF16:
        return split_bfloats(builder, words)
    shorts = ir.VectorType(I16, tile.target.lanes)
    halves = (words, builder.lshr(words, constant(16, tile.integers)))
    return [from_half(builder, builder.trunc(half, shorts), tile.target) for half in halves]


def _add_group(tile: Tile, sums: Sums, header: list[list[Any]], inputs: Any) -> None:
    """output += unit * (scale * sum + bias * the sum of the inputs)"""
    builder = tile.builder
    for row in range(tile.rows):
        unit, total = (tile.broadcast(row, tile.offset(inputs, i, 4), F32) for i in (0, 1))
        for vector, (scale, bias) in enumerate(header):
            products, output = builder.sitofp(sums[row, vector], tile.floats), tile.output(row, vector)
            value = emit_fma(builder, products, scale, builder.fmul(bias, total))
            builder.store(emit_fma(builder, value, unit, builder.load(output, align=4)), output, 4)
