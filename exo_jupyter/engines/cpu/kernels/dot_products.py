"""Instructions that add several products to each 32-bit lane, by their names on each processor.

All operands are vectors of 32-bit words, but for the sums of `dot_bfloats`, which are floats.
"""

from typing import Any

from llvmlite import ir

from exo_jupyter.engines.cpu.kernels.emitting import Tile
from exo_jupyter.engines.cpu.kernels.language import F32, I8, I16, I32, call
from exo_jupyter.engines.cpu.kernels.vector import shuffle

_NEON_LANES = 4
_PAIRS_OF_SHORTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}  # by lanes
_PAIRS_OF_BYTES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


class _BfloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BfloatType()


def dot_bfloats(tile: Tile, sums: Any, weights: Any, inputs: Any) -> Any:
    """Two products of bfloat16s, which are exact as floats."""
    if tile.target.is_arm:
        return _in_neon(tile, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", _BF16, 2, sums, weights, inputs)
    operands = (_split(tile, each, _BF16, 2) for each in (weights, inputs))
    return call(tile.builder, "llvm.x86.avx512bf16.dpbf16ps.512", tile.floats, sums, *operands)


def dot_shorts(tile: Tile, sums: Any, weights: Any, inputs: Any) -> Any:
    """Two products of signed 16-bit integers. LLVM makes one instruction of it where there is VNNI."""
    return _fenced(tile, tile.builder.add(sums, pair_products(tile, weights, inputs)))


def pair_products(tile: Tile, a: Any, b: Any) -> Any:
    builder, lanes = tile.builder, tile.target.lanes
    a, b = (_split(tile, each, I16, 2) for each in (a, b))
    if tile.target.has("avx2"):
        return call(builder, _PAIRS_OF_SHORTS[lanes], tile.integers, a, b)
    wide = ir.VectorType(I32, 2 * lanes)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    return builder.add(*(shuffle(builder, products, products, [*range(i, 2 * lanes, 2)]) for i in (0, 1)))


def dot_bytes(tile: Tile, sums: Any, weights: Any, inputs: Any) -> Any:
    """Four products with signed bytes. x86 takes the weights as unsigned, and ARM as signed."""
    if tile.target.is_arm:
        return _in_neon(tile, "llvm.aarch64.neon.sdot.v4i32.v16i8", I8, 4, sums, weights, inputs)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * tile.target.lanes}"  # AVX-VNNI's goes by this name too
    return call(tile.builder, name, tile.integers, sums, weights, inputs)


def dot_bytes_in_halves(tile: Tile, sums: Any, weights: Any, inputs: Any) -> Any:
    """Without VNNI: two of the four products to each half of a lane, modulo 2**16. Weights are below 128."""
    builder, halves = tile.builder, _split(tile, sums, I16, 2)
    operands = (_split(tile, each, I8, 4) for each in (weights, inputs))
    products = call(builder, _PAIRS_OF_BYTES[tile.target.lanes], halves.type, *operands)
    return _fenced(tile, builder.bitcast(builder.add(halves, products), tile.integers))


def _split(tile: Tile, words: Any, element: Any, count: int) -> Any:
    return tile.builder.bitcast(words, ir.VectorType(element, count * words.type.count))


def _in_neon(tile: Tile, name: str, element: Any, count: int, *operands: Any) -> Any:
    """An instruction on each of the two registers that hold a vector."""
    builder, results = tile.builder, []
    for first in (0, _NEON_LANES):
        sums, *factors = (shuffle(builder, v, v, [*range(first, first + _NEON_LANES)]) for v in operands)
        factors = [_split(tile, each, element, count) for each in factors]
        results.append(call(builder, name, sums.type, sums, *factors))
    return shuffle(builder, results[0], results[1], [*range(2 * _NEON_LANES)])


def _fenced(tile: Tile, words: Any) -> Any:
    """Or LLVM would regroup the additions into trees, which need more registers than there are."""
    fence, floats = f"llvm.arithmetic.fence.v{tile.target.lanes}f32", _split(tile, words, F32, 1)
    return tile.builder.bitcast(call(tile.builder, fence, tile.floats, floats), tile.integers)
