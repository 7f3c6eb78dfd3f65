"""A tile of quantised weights, times inputs that `rounding` has made 16-bit integers.

A group's products are summed as integers, which is exact: 128 * 255 * 32,767 is below 2**31. The groups
are then scaled and added in the order of depth, whatever the shape.
"""

from typing import Any

from llvmlite import ir

from exo_jupyter.engines.cpu.kernels.emitting import Sums, Tile
from exo_jupyter.engines.cpu.kernels.language import F32, I16, I32, I64, call
from exo_jupyter.engines.cpu.kernels.vector import constant, emit_fma, emit_splat, shuffle
from exo_jupyter.engines.cpu.kernels.widening import from_half, split_bfloats
from exo_jupyter.engines.cpu.records import LINE_BYTES
from exo_jupyter.engines.cpu.storage import FORMAT_MASK, GROUP_SHIFT, FloatFormat

_PAIR_PRODUCTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}  # by lanes


def emit_packed_tile(tile: Tile, bits: int) -> None:
    builder, given = tile.builder, tile.given
    group, scales = builder.lshr(given.stored, I64(GROUP_SHIFT)), builder.and_(given.stored, I64(FORMAT_MASK))
    words = builder.udiv(group, I64(32 // bits))
    header = builder.select(builder.icmp_signed("==", scales, I64(int(FloatFormat.F32))), I64(2), I64(1))
    lines = builder.add(header, words)
    for place in tile.places:
        builder.store(constant(0.0, tile.floats), tile.output(*place), 4)
    with tile.loop(builder.udiv(given.depth, lines), {}) as groups:
        first = builder.mul(groups.index, lines)
        inputs = tile.offset(given.inputs, groups.index, tile.offset(I64(8), group, 2))
        tile.prefetch(tile.given, first)
        sums = _sum_group(tile, bits, builder.add(first, header), words, builder.add(inputs, I64(8)))
        _add_group(tile, sums, _header(tile, scales, tile.offset(given.weights, first, LINE_BYTES)), inputs)


def _sum_group(tile: Tile, bits: int, first: Any, words: Any, inputs: Any) -> Sums:
    """Each half of a word gives up one weight at a time, so a lane multiplies two inputs at once."""
    builder, given, lanes = tile.builder, tile.given, tile.target.lanes
    shorts, steps = ir.VectorType(I16, 2 * lanes), 16 // bits
    with tile.loop(words, dict.fromkeys(tile.places, constant(0, tile.integers))) as loop:
        index = builder.add(first, loop.index)
        tile.prefetch(tile.given, index)
        line, pairs = (
            tile.offset(given.weights, index, LINE_BYTES),
            tile.offset(inputs, loop.index, 4 * steps),
        )
        packed = [tile.load(tile.across(line, vector, given.weight_gap), shorts) for vector in tile.vectors]
        for step in range(steps):
            shifted = [builder.lshr(each, constant(step * bits, shorts)) for each in packed]
            weights = [builder.and_(each, constant(2**bits - 1, shorts)) for each in shifted]
            for row in range(tile.rows):
                pair = tile.load(tile.offset(tile.offset(pairs, row, given.input_stride), step, 4), I32)
                x = builder.bitcast(emit_splat(builder, pair, lanes), shorts)
                for vector, weight in enumerate(weights):
                    products = _pair_products(tile, weight, x)
                    loop.sums[row, vector] = _fenced(tile, builder.add(loop.sums[row, vector], products))
    return loop.sums


def _fenced(tile: Tile, value: Any) -> Any:
    """Or LLVM would regroup the additions into trees, which need more registers than there are."""
    builder, fence = tile.builder, f"llvm.arithmetic.fence.v{tile.target.lanes}f32"
    return builder.bitcast(call(builder, fence, tile.floats, builder.bitcast(value, tile.floats)), value.type)


def _pair_products(tile: Tile, a: Any, b: Any) -> Any:
    """a[0] * b[0] + a[1] * b[1], and so on. LLVM fuses x86's with the addition, where there is VNNI."""
    builder, lanes = tile.builder, tile.target.lanes
    if tile.target.has("avx2"):
        return call(builder, _PAIR_PRODUCTS[lanes], tile.integers, a, b)
    wide = ir.VectorType(I32, 2 * lanes)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    return builder.add(*(shuffle(builder, products, products, [*range(i, 2 * lanes, 2)]) for i in (0, 1)))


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
        first = tile.offset(inputs, row, tile.given.input_stride)
        unit, total = (
            emit_splat(builder, tile.load(tile.offset(first, i, 4), F32), tile.target.lanes) for i in (0, 1)
        )
        for vector, (scale, bias) in enumerate(header):
            products, output = builder.sitofp(sums[row, vector], tile.floats), tile.output(row, vector)
            value = emit_fma(builder, products, scale, builder.fmul(bias, total))
            builder.store(emit_fma(builder, value, unit, builder.load(output, align=4)), output, 4)
