"""A tile of quantised weights, times inputs that `rounding` has made integers of 16 or 8 bits.

A group's products are summed as integers, which is exact: 128 * 255 * 32,767 is below 2**31. The groups
are then scaled and added in the order of depth, whatever the shape.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from exo_jupyter.engines.cpu.kernels.dot_products import (
    dot_bytes,
    dot_bytes_in_halves,
    dot_shorts,
    pair_products,
)
from exo_jupyter.engines.cpu.kernels.emitting import Sums, Tile, switch
from exo_jupyter.engines.cpu.kernels.language import F32, I16, I32, I64
from exo_jupyter.engines.cpu.kernels.vector import constant, emit_fma
from exo_jupyter.engines.cpu.kernels.widening import from_half, split_bfloats
from exo_jupyter.engines.cpu.records import LINE_BYTES
from exo_jupyter.engines.cpu.storage import (
    BITS_MASK,
    BYTES_GROUP_WORDS,
    BYTES_HEADER_BYTES,
    FORMAT_MASK,
    GROUP_SHIFT,
    NARROW,
    SHORTS_HEADER_BYTES,
    FloatFormat,
)

_Dot = Callable[[Tile, Any, Any, Any], Any]
_UNROLLED = 2  # lines in one turn of the innermost loop


class _Group(NamedTuple):
    """A group of weights. All but `bits` are IR values."""

    bits: int
    number: Any
    first: Any  # the line of its first word
    words: Any
    scales: Any  # their FloatFormat
    header: Any  # the address of its scales and biases


def emit_packed_tile(tile: Tile, mode: int) -> None:
    builder, given, bits = tile.builder, tile.given, mode & BITS_MASK
    group, scales = builder.lshr(given.stored, I64(GROUP_SHIFT)), builder.and_(given.stored, I64(FORMAT_MASK))
    words = builder.udiv(group, I64(32 // bits))
    header = builder.select(builder.icmp_signed("==", scales, I64(int(FloatFormat.F32))), I64(2), I64(1))
    lines = builder.add(header, words)
    for place in tile.places:
        builder.store(constant(0.0, tile.floats), tile.output(*place), 4)
    with tile.loop(builder.udiv(given.depth, lines), {}) as loop:
        first = builder.mul(loop.index, lines)
        tile.prefetch(given, first)
        header_line = tile.offset(given.weights, first, LINE_BYTES)
        group_of = _Group(bits, loop.index, builder.add(first, header), words, scales, header_line)
        (_add_bytes if mode & NARROW else _add_shorts)(tile, group_of)


def _add_shorts(tile: Tile, group: _Group) -> None:
    size = tile.offset(I64(SHORTS_HEADER_BYTES), group.words, 2 * 32 // group.bits)
    inputs = tile.offset(tile.given.inputs, group.number, size)
    zeros = dict.fromkeys(tile.places, constant(0, tile.integers))
    numbers = tile.offset(inputs, 1, SHORTS_HEADER_BYTES)
    sums = _sum_group(tile, dot_shorts, group.bits, 16, group.first, group.words, numbers, zeros)
    _add_group(tile, sums, group, inputs, centred=False)


def _add_bytes(tile: Tile, group: _Group) -> None:
    """A group of weights may meet several groups of inputs."""
    builder, bits, most = tile.builder, group.bits, I64(BYTES_GROUP_WORDS)
    words = (
        most if bits == 8 else builder.select(builder.icmp_signed("<", group.words, most), group.words, most)
    )
    parts = builder.udiv(builder.add(group.words, I64(BYTES_GROUP_WORDS - 1)), most)
    size = tile.offset(I64(BYTES_HEADER_BYTES), words, 32 // bits)
    with tile.loop(parts, {}) as part:
        inputs = tile.offset(tile.given.inputs, tile.offset(part.index, group.number, parts), size)
        sums = _sum_bytes(tile, bits, tile.offset(group.first, part.index, words), words, inputs)
        _add_group(tile, sums, group, inputs, centred=True)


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
    signed = tile.builder.xor(weights, constant(0x80808080 - 2**32, tile.integers))
    return dot_bytes(tile, sums, signed, inputs)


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
            # LLVM merges repeated loads, so the order decides what stays in registers: the fewer operands.
            order = [(step, row, vector) for step in range(steps) for row, vector in tile.places]
            if tile.rows * steps < len(tile.vectors):
                order.sort(key=lambda each: each[2])  # by vector
            for step, row, vector in order:
                weights = tile.load(tile.across(line, vector, given.weight_gap), shorts)
                if steps > 1:
                    weights = builder.and_(builder.lshr(weights, constant(step * bits, shorts)), mask)
                x = tile.broadcast(row, tile.offset(numbers, step, 4), I32)
                sums = loop.sums[row, vector]
                loop.sums[row, vector] = dot(tile, sums, builder.bitcast(weights, tile.integers), x)
    return loop.sums


def _add_group(tile: Tile, sums: Sums, group: _Group, inputs: Any, *, centred: bool) -> None:
    """output += unit * (scale * sum + bias * the sum of the inputs)

    `centred` sums count the weights from the middle of their range.
    """
    builder, middle = tile.builder, constant(2.0 ** (group.bits - 1), tile.floats)

    def header(stored: FloatFormat) -> Iterator[tuple[Any, Any]]:
        for vector in tile.vectors:
            address = tile.across(group.header, vector, tile.given.weight_gap)
            scale, bias = _scale_and_bias(tile, stored, address)
            yield scale, emit_fma(builder, scale, middle, bias) if centred else bias

    # Branching on the scales' format here saves compiling the inner loop once for each format.
    joined = builder.append_basic_block()
    for stored in switch(builder, group.scales, FloatFormat):
        # One row has too many vectors to hold all their scales, and needs each only once.
        held = list(header(stored)) if tile.rows > 1 else []
        for row in range(tile.rows):
            unit, total = (tile.broadcast(row, tile.offset(inputs, i, 4), F32) for i in (0, 1))
            for vector, (scale, bias) in enumerate(held or header(stored)):
                products, output = builder.sitofp(sums[row, vector], tile.floats), tile.output(row, vector)
                value = emit_fma(builder, products, scale, builder.fmul(bias, total))
                builder.store(emit_fma(builder, value, unit, builder.load(output, align=4)), output, 4)
        builder.branch(joined)
    builder.position_at_end(joined)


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
