"""The innermost loop of every matrix product: a few rows times a few panels, summed in registers."""

from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils

from exo_jupyter.engines.cpu.kernels.emitting import Operands, Tile, switch
from exo_jupyter.engines.cpu.kernels.float_tile import PAGED, PAIRED, emit_float_tile
from exo_jupyter.engines.cpu.kernels.language import I16, I64, call, emit_prefetch, pointer, primitive
from exo_jupyter.engines.cpu.kernels.packed_tile import emit_packed_tile
from exo_jupyter.engines.cpu.kernels.widening import from_half
from exo_jupyter.engines.cpu.records import PANEL
from exo_jupyter.engines.cpu.storage import BITS_MASK, FIXED, FORMAT_MASK, NARROW, FloatFormat, Storage
from exo_jupyter.engines.cpu.target import CompileTarget

MAX_ROWS = 6
_TILE, _ROWS, _PANELS = "exo_jupyter_tile", "exo_jupyter_tile_rows", "exo_jupyter_tile_panels"
_HALVES = "exo_jupyter_widen_halves"


@primitive(types.void, *[types.int64] * (2 + len(Operands._fields)))
def tile(builder: Any, *arguments: Any) -> None:
    """Takes the tile's rows and panels, and the `Operands`."""
    call(builder, _TILE, ir.VoidType(), *arguments)


@primitive(types.int64, types.int64)
def most_rows(builder: Any, stored: Any) -> Any:
    return call(builder, _ROWS, I64, stored)


@primitive(types.int64, types.int64, types.int64)
def most_panels(builder: Any, stored: Any, rows: Any) -> Any:
    """A power of two. The smaller ones have tiles too."""
    return call(builder, _PANELS, I64, stored, rows)


@primitive(types.void, *[types.int64] * 4)
def widen_halves(builder: Any, target: Any, source: Any, lines: Any, ahead: Any) -> None:
    """Lines of float16 to float32, prefetching `ahead` bytes. Like the tiles, it depends on the processor."""
    call(builder, _HALVES, ir.VoidType(), target, source, lines, ahead)


# Numba would compile the loops again for each kernel that reaches them, so they are linked in afterwards.
# It still links its own copy of the kernels, which never runs, and needs some address for that.
for _name in (_TILE, _ROWS, _PANELS, _HALVES):
    llvm.add_symbol(_name, 1)


def tile_source(target: CompileTarget) -> str:
    """An LLVM module that defines the functions above, with a loop for each mode and shape."""
    module, widths = ir.Module(), {mode: _widths(target, mode) for mode in _modes(target)}
    _define_tile(module, target, widths)
    _define_halves(module, target)
    builder = _begin(module, _ROWS, I64, 1)
    for mode in switch(builder, _mode(builder, builder.function.args[0]), widths):
        builder.ret(I64(len(widths[mode])))
    builder = _begin(module, _PANELS, I64, 2)
    for mode in switch(builder, _mode(builder, builder.function.args[0]), widths):
        for rows in switch(builder, builder.function.args[1], widths[mode]):
            builder.ret(I64(widths[mode][rows]))
    return str(module)


def _modes(target: CompileTarget) -> list[int]:
    """Those that have loops. A mode is a Storage's format, or its bits if it has any, and perhaps NARROW."""
    narrow = [PAIRED] * target.narrows(Storage(FloatFormat.BF16))
    narrow += [bits | NARROW for bits in (4, 8) if target.narrows(Storage(FloatFormat.BF16, bits))]
    return [*map(int, FloatFormat), PAGED, FIXED, 4, 8, *narrow]


def tile_shapes(target: CompileTarget, storage: Storage) -> list[tuple[int, int]]:
    """The rows and panels that a tile can have."""
    return _shapes(_widths(target, (storage.bits or storage.format) | storage.narrow * NARROW))


def _shapes(widths: dict[int, int]) -> list[tuple[int, int]]:
    return [(height, width) for height, most in widths.items() for width in (1, 2, 4) if width <= most]


def _widths(target: CompileTarget, mode: int) -> dict[int, int]:
    """For each number of rows, the most panels whose sums leave registers for the weights and inputs."""
    if target.lanes == PANEL:  # 32 registers, each as wide as a panel
        return dict.fromkeys(range(1, (5 if mode & BITS_MASK else MAX_ROWS) + 1), 4)
    if mode & BITS_MASK:  # 16 registers, half as wide
        return {1: 4, 2: 1, 3: 1, 4: 1}
    return {1: 4, 2: 2, 3: 2 if mode in (FloatFormat.F32, PAGED, PAIRED) else 1, 4: 1, 5: 1, MAX_ROWS: 1}


def _define_tile(module: Any, target: CompileTarget, widths: dict[int, dict[int, int]]) -> None:
    builder = _begin(module, _TILE, ir.VoidType(), 2 + len(Operands._fields))
    rows, panels, *operands = builder.function.args
    shapes = {
        mode * 64 + height * 8 + width: (mode, height, width)
        for mode in widths
        for height, width in _shapes(widths[mode])
    }
    shape = builder.add(builder.mul(rows, I64(8)), panels)
    code = builder.add(builder.mul(_mode(builder, operands[0]), I64(64)), shape)
    for case in switch(builder, code, shapes):
        mode, height, width = shapes[case]
        loop = _begin(module, f"tile_{mode}_{height}x{width}", ir.VoidType(), len(operands))
        (emit_packed_tile if mode & BITS_MASK else emit_float_tile)(Tile(loop, target, height, width), mode)
        loop.ret_void()
        builder.call(loop.function, operands)
        builder.ret_void()


def _define_halves(module: Any, target: CompileTarget) -> None:
    builder = _begin(module, _HALVES, ir.VoidType(), 4)
    wide, narrow, lines, ahead = builder.function.args
    with cgutils.for_range(builder, lines) as loop:
        line = builder.add(narrow, builder.mul(loop.index, I64(2 * PANEL)))
        emit_prefetch(builder, builder.add(line, ahead))
        halves = builder.load(pointer(builder, line, ir.VectorType(I16, PANEL)), align=2)
        floats, place = from_half(builder, halves, target), builder.mul(loop.index, I64(4 * PANEL))
        builder.store(floats, pointer(builder, builder.add(wide, place), floats.type), align=4)
    builder.ret_void()


def _mode(builder: Any, stored: Any) -> Any:
    bits = builder.and_(stored, I64(BITS_MASK))
    kind = builder.select(builder.icmp_signed(">", bits, I64(0)), I64(BITS_MASK), I64(FORMAT_MASK))
    return builder.and_(stored, builder.or_(kind, I64(NARROW)))


def _begin(module: Any, name: str, result: Any, arity: int) -> Any:
    function = ir.Function(module, ir.FunctionType(result, [I64] * arity), name)
    return ir.IRBuilder(function.append_basic_block())
