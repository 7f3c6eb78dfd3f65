"""Finding a row's block, and moving numbers into and out of it. `records.block_bytes` has the layout."""

from typing import Any

from llvmlite import ir
from numba import float32, types

from exo_jupyter.engines.cpu.kernels.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    at,
    floats,
    int8s,
    int32s,
    kernel,
    pointer,
    prefetch,
    primitive,
    uint16s,
)
from exo_jupyter.engines.cpu.kernels.tile import widen_halves
from exo_jupyter.engines.cpu.kernels.vector import FLOATS, INTEGERS, load, splat, store, vector
from exo_jupyter.engines.cpu.kernels.widening import split_bfloats
from exo_jupyter.engines.cpu.records import BLOCK, LANES, PANEL, Geometry, HeadCache, KernelStep, KernelToken

KEYS, VALUES = 0, 1  # the halves of a block
_MOST = 127  # as in `cache_format`
_INFINITY, _NAN = 0x7F800000, 0x7FC00000
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number


def _lanes(builder: Any, address: Any, element: Any) -> Any:
    return builder.load(pointer(builder, address, ir.VectorType(element, LANES)), align=1)


@primitive(vector, types.int64)
def _load_bfloats(builder: Any, address: Any) -> Any:
    return split_bfloats(builder, builder.zext(_lanes(builder, address, I16), INTEGERS))[0]


@primitive(vector, types.int64)
def _load_multiples(builder: Any, address: Any) -> Any:
    return builder.sitofp(_lanes(builder, address, I8), FLOATS)


@primitive(types.int64, types.float32)
def _bits_of(builder: Any, value: Any) -> Any:
    return builder.zext(builder.bitcast(value, I32), I64)


@primitive(types.float32, types.uint32)
def _float_of(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, F32)


@kernel
def slot_of(head: HeadCache, position: int) -> int:
    """How many rows a head has before a position."""
    if position >= head.unbroken:
        return head.n_kept + position - head.unbroken
    low, high = 0, head.n_kept
    while low < high:
        middle = (low + high) >> 1
        if int32s(head.kept)[middle] < position:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def oldest_slot(head: HeadCache, length: int, window: int) -> int:
    """The first within the window, in a sequence of `length`."""
    return slot_of(head, length - window) if window else 0


@kernel
def block_of(step: KernelStep, shape: Geometry, head: HeadCache, half: int, slot: int) -> int:
    """The address of one half of a slot's block."""
    number: int = int32s(head.blocks)[slot // BLOCK]
    return step.keys + number * shape.key_bytes if half == KEYS else step.values + number * shape.value_bytes


@kernel
def aside_of(shape: Geometry, token: KernelToken, kv_head: int, half: int) -> int:
    """Likewise for a reread token's new row, whose position serves as its slot."""
    return token.aside + kv_head * (shape.key_bytes + shape.value_bytes) + half * shape.key_bytes


@kernel
def first_number(shape: Geometry, half: int, slot: int) -> int:
    """Where a row begins among the numbers in one half of a block."""
    slot %= BLOCK
    return slot // PANEL * PANEL * shape.head_dim + slot % PANEL if half == KEYS else slot * PANEL


@kernel
def offset_of(half: int, index: int) -> int:
    """From a row's first number to another."""
    return index * PANEL if half == KEYS else index // PANEL * PANEL * BLOCK + index % PANEL


@kernel
def _scales(shape: Geometry, block: int, half: int, group: int) -> int:
    """The address of one group's scale for each slot."""
    return (
        block + (shape.key_bytes if half == KEYS else shape.value_bytes) - 2 * BLOCK * (shape.groups - group)
    )


@kernel
def _to_half(value: float) -> int:
    """The bits of the nearest float16. Not every processor has an instruction for this."""
    bits: int = _bits_of(value)
    sign, magnitude = bits >> 16 & 0x8000, bits & 0x7FFFFFFF
    if magnitude >= (127 + 16) << 23:
        return sign | (0x7E00 if magnitude > _INFINITY else 0x7C00)
    if magnitude < (127 - 14) << 23:  # a subnormal has the unit of the floats just above 0.5
        units: int = _bits_of(abs(value) + float32(0.5)) & 0x7FF
        return sign | units
    return sign | (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13


@kernel
def _store_multiples(shape: Geometry, block: int, half: int, slot: int, source: int) -> None:
    size, target = shape.head_dim // shape.groups, int8s(block + first_number(shape, half, slot))
    for group in range(shape.groups):
        peak = 0  # as bits, which order NaN after infinity
        for i in range(group * size, (group + 1) * size):
            peak = max(peak, int32s(source)[i] & 0x7FFFFFFF)
        bits = _bits_of(_float_of(peak) / float32(_MOST)) if peak < _INFINITY else _NAN
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        uint16s(_scales(shape, block, half, group))[slot % BLOCK] = bits
        scale = _float_of(bits << 16)
        for i in range(group * size, (group + 1) * size):
            multiple = floats(source)[i] / scale + float32(_ROUNDER) - float32(_ROUNDER)
            target[offset_of(half, i)] = max(-_MOST, min(int(multiple), _MOST)) if scale > 0 else 0


@kernel
def store_row(shape: Geometry, block: int, half: int, slot: int, source: int) -> None:
    """Round a key or a value of floats into a block."""
    if shape.cache_bits == 8:
        _store_multiples(shape, block, half, slot, source)
        return
    size, first, stride = shape.head_dim, first_number(shape, half, slot), offset_of(half, 1)
    for i in range(0, size, PANEL):
        place, numbers = first + offset_of(half, i), floats(at(source, i))
        if shape.cache_bits == 16:
            for lane in range(min(PANEL, size - i)):
                uint16s(block)[place + lane * stride] = _to_half(numbers[lane])
        elif half == VALUES and i + PANEL <= size:
            store(block, place, load(source, i))
        else:
            for lane in range(min(PANEL, size - i)):
                floats(block)[place + lane * stride] = numbers[lane]


@kernel
def _copy_numbers(target: int, source: int, count: int, stride: int, size: int) -> None:
    """`count` numbers of `size` bytes, which lie `stride` numbers apart."""
    if size == 4:
        for i in range(count):
            int32s(target)[i * stride] = int32s(source)[i * stride]
    elif size == 2:
        for i in range(count):
            uint16s(target)[i * stride] = uint16s(source)[i * stride]
    else:
        for i in range(count):
            int8s(target)[i * stride] = int8s(source)[i * stride]


@kernel
def copy_row(
    shape: Geometry, half: int, target: int, target_slot: int, source: int, source_slot: int
) -> None:
    """A key or a value, from one block to another, bit for bit."""
    size = shape.cache_bits // 8
    to, of = (
        target + first_number(shape, half, target_slot) * size,
        source + first_number(shape, half, source_slot) * size,
    )
    if half == KEYS:
        _copy_numbers(to, of, shape.head_dim, PANEL, size)
    else:
        for i in range(0, shape.head_dim * BLOCK * size, PANEL * BLOCK * size):
            _copy_numbers(to + i, of + i, PANEL * size // 4, 1, 4)
    if size == 1:
        to = _scales(shape, target, half, 0) + 2 * (target_slot % BLOCK)
        of = _scales(shape, source, half, 0) + 2 * (source_slot % BLOCK)
        _copy_numbers(to, of, shape.groups, BLOCK, 2)


@kernel
def widen_keys(shape: Geometry, block: int, ahead: int, wide: int) -> int:
    """The address of a block's keys as floats: in the block itself, or else in `wide`.

    The next block to be read lies `ahead` bytes further on.
    """
    if shape.cache_bits == 32:
        return block
    if shape.cache_bits == 16:
        widen_halves(wide, block, BLOCK // PANEL * shape.head_dim, ahead)
        return wide
    size = shape.head_dim // shape.groups * PANEL
    for group in range(shape.groups):
        for slot in range(0, BLOCK, PANEL):
            place, first = _scales(shape, block, KEYS, group) + 2 * slot, slot * shape.head_dim + group * size
            prefetch(place + ahead)
            scales = _load_bfloats(place)
            for i in range(first, first + size, PANEL):
                prefetch(block + i + ahead)
                store(wide, i, _load_multiples(block + i) * scales)
    return wide


@kernel
def widen_values(shape: Geometry, block: int, ahead: int, wide: int, panel: int, panels: int) -> int:
    """Like `widen_keys`, for `panels` of the values' panels from `panel` on."""
    first = panel * BLOCK * PANEL
    if shape.cache_bits == 32:
        values: int = at(block, first)
        return values
    if shape.cache_bits == 16:
        widen_halves(wide, block + 2 * first, panels * BLOCK, ahead)
        return wide
    for index in range(panels):
        scales = _scales(shape, block, VALUES, (panel + index) * PANEL * shape.groups // shape.head_dim)
        prefetch(scales + ahead)
        for slot in range(BLOCK):
            i = (index * BLOCK + slot) * PANEL
            prefetch(block + first + i + ahead)
            store(wide, i, _load_multiples(block + first + i) * splat(_float_of(uint16s(scales)[slot] << 16)))
    return wide
