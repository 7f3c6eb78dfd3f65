"""Rounding the inputs of a quantised matrix to 16-bit integers, each group in a unit of its own."""

from typing import Any

from llvmlite import ir
from numba import float32, types

from exo_jupyter.engines.cpu.kernels.language import I16, at, floats, kernel, pointer, primitive
from exo_jupyter.engines.cpu.kernels.vector import (
    INTEGERS,
    largest,
    load,
    maximum,
    shuffle,
    splat,
    total,
    vector,
)
from exo_jupyter.engines.cpu.records import LANES
from exo_jupyter.engines.cpu.storage import BITS_MASK, GROUP_SHIFT

_MOST = 2**15 - 1
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LEAST_PEAK = 1e-30  # so that its reciprocal is finite


def _storing_pairs(bits: int) -> Any:
    """Stores each lane's low 16 bits, pairing those whose weights lie alike in the two halves of a word."""
    half, shorts = 16 // bits, ir.VectorType(I16, LANES)
    lanes = [word + i // 2 + i % 2 * half for word in range(0, LANES, 2 * half) for i in range(2 * half)]

    def emit(builder: Any, address: Any, value: Any) -> None:
        low = builder.trunc(builder.bitcast(value, INTEGERS), shorts)
        builder.store(shuffle(builder, low, low, lanes), pointer(builder, address, shorts), align=4)

    return primitive(types.void, types.int64, vector)(emit)


_store_for_4_bits, _store_for_8_bits = _storing_pairs(4), _storing_pairs(8)


@kernel
def round_row(target: int, source: int, width: int, stored: int) -> None:
    """Each group becomes its unit and its integers' sum, as floats, and then the integers.

    An infinity or a NaN makes that sum NaN, and so every output.
    """
    group, bits = stored >> GROUP_SHIFT, stored & BITS_MASK
    for index in range(width // group):
        values, header = at(source, index * group), at(target, index * (group // 2 + 2))
        peaks = splat(_LEAST_PEAK)
        for i in range(0, group, LANES):
            peaks = maximum(peaks, maximum(load(values, i), splat(0) - load(values, i)))
        peak = largest(peaks)
        factor, sums = splat(float32(_MOST) / peak), splat(0)
        for i in range(0, group, LANES):
            rounded = load(values, i) * factor + splat(_ROUNDER)
            sums = sums + (rounded - splat(_ROUNDER))
            if bits == 4:
                _store_for_4_bits(header + 8 + 2 * i, rounded)
            else:
                _store_for_8_bits(header + 8 + 2 * i, rounded)
        floats(header)[0], floats(header)[1] = peak * float32(1 / _MOST), total(sums)
