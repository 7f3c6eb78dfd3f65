"""Rounding a product's inputs to bfloat16, or to integers in a unit for each group.

A group begins with its unit and its integers' sum, as floats. An infinity or a NaN makes that sum NaN, and so
every output. At 8 bits two words follow, with what it adds to a lane's sum that the weights are counted from
the middle of their range: as one integer, and as one for each half of the lane. Then come the integers, in
the order in which the words of weights give theirs up.
"""

from typing import Any

from llvmlite import ir
from numba import float32, types

from exo_jupyter.engines.cpu.kernels.language import (
    I16,
    at,
    floats,
    int32s,
    kernel,
    pointer,
    primitive,
    uint16s,
)
from exo_jupyter.engines.cpu.kernels.vector import (
    INTEGERS,
    constant,
    largest,
    load,
    maximum,
    shuffle,
    splat,
    total,
    vector,
)
from exo_jupyter.engines.cpu.records import LANES
from exo_jupyter.engines.cpu.storage import (
    BITS_MASK,
    BYTES_GROUP_WORDS,
    BYTES_HEADER_BYTES,
    GROUP_SHIFT,
    NARROW,
    SHORTS_HEADER_BYTES,
)

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LEAST_PEAK = 1e-30  # so that its reciprocal is finite


def _storing(bits: int, width: int) -> Any:
    """Stores each lane's low `width` bits, with the lanes together whose weights are taken out together."""
    steps, together, kind = width // bits, 32 // width, ir.VectorType(ir.IntType(width), LANES)
    words = range(0, LANES, 32 // bits)
    lanes = [word + step + i * steps for word in words for step in range(steps) for i in range(together)]

    def emit(builder: Any, address: Any, value: Any) -> None:
        low = builder.trunc(builder.bitcast(value, INTEGERS), kind)
        builder.store(shuffle(builder, low, low, lanes), pointer(builder, address, kind), align=4)

    return primitive(types.void, types.int64, vector)(emit)


_store_shorts_for_4, _store_shorts_for_8 = _storing(4, 16), _storing(8, 16)
_store_bytes_for_4, _store_bytes_for_8 = _storing(4, 8), _storing(8, 8)


@primitive(vector, vector)
def _in_low_halves(builder: Any, value: Any) -> Any:
    """Keeps the inputs that meet the low 16 bits of a word of 4-bit weights."""
    return shuffle(builder, value, constant(0.0), [lane if lane % 8 < 4 else LANES for lane in range(LANES)])


@primitive(types.void, types.int64, vector)
def _store_bfloats(builder: Any, address: Any, value: Any) -> None:
    """The nearest, and of two the even one."""
    words, shorts = builder.bitcast(value, INTEGERS), ir.VectorType(I16, LANES)
    sixteen = constant(16, INTEGERS)
    odd = builder.and_(builder.lshr(words, sixteen), constant(1, INTEGERS))
    rounded = builder.lshr(builder.add(builder.add(words, odd), constant(0x7FFF, INTEGERS)), sixteen)
    rounded = builder.select(builder.fcmp_unordered("!=", value, value), constant(0x7FC0, INTEGERS), rounded)
    builder.store(builder.trunc(rounded, shorts), pointer(builder, address, shorts), align=4)


@kernel
def _peak(values: int, count: int) -> float:
    peaks = splat(_LEAST_PEAK)
    for i in range(0, count, LANES):
        peaks = maximum(peaks, maximum(load(values, i), splat(0) - load(values, i)))
    peak: float = largest(peaks)
    return peak


@kernel
def _round_to_shorts(header: int, values: int, group: int, bits: int) -> None:
    peak = _peak(values, group)
    factor, sums = splat(float32(2**15 - 1) / peak), splat(0)
    for i in range(0, group, LANES):
        rounded = load(values, i) * factor + splat(_ROUNDER)
        sums = sums + (rounded - splat(_ROUNDER))
        if bits == 4:
            _store_shorts_for_4(header + SHORTS_HEADER_BYTES + 2 * i, rounded)
        else:
            _store_shorts_for_8(header + SHORTS_HEADER_BYTES + 2 * i, rounded)
    floats(header)[0], floats(header)[1] = peak * float32(1 / (2**15 - 1)), total(sums)


@kernel
def _round_to_bytes(header: int, values: int, group: int, bits: int) -> None:
    peak = _peak(values, group)
    factor, sums = splat(float32(127) / peak), splat(0)
    for i in range(0, group, LANES):
        rounded = load(values, i) * factor + splat(_ROUNDER)
        sums = sums + (rounded - splat(_ROUNDER))
        if bits == 4:
            _store_bytes_for_4(header + BYTES_HEADER_BYTES + i, rounded)
        else:
            _store_bytes_for_8(header + BYTES_HEADER_BYTES + i, rounded)
    whole, low, middle = total(sums), total(_in_low_halves(sums)), 1 << bits - 1
    floats(header)[0], floats(header)[1] = peak * float32(1 / 127), whole
    if whole == whole:  # a NaN has no integer
        int32s(header)[2] = -middle * int(whole)
        uint16s(header)[6], uint16s(header)[7] = -middle * int(low), -middle * int(whole - low)


@kernel
def round_row(target: int, source: int, width: int, stored: int) -> None:
    """For bfloat16, both have room for a whole number of vectors."""
    group, bits = stored >> GROUP_SHIFT, stored & BITS_MASK
    if not bits:
        for i in range(0, width, LANES):
            _store_bfloats(target + 2 * i, load(source, i))
    elif stored & NARROW:
        group = min(group, BYTES_GROUP_WORDS * 32 // bits)
        for index in range(width // group):
            header = target + index * (BYTES_HEADER_BYTES + group)
            _round_to_bytes(header, at(source, index * group), group, bits)
    else:
        for index in range(width // group):
            header = target + index * (SHORTS_HEADER_BYTES + 2 * group)
            _round_to_shorts(header, at(source, index * group), group, bits)
