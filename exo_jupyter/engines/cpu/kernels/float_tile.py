"""A tile of floats. Each output is one chain of multiply-adds in the order of depth, whatever the shape."""

from typing import Any

from llvmlite import ir

from exo_jupyter.engines.cpu.kernels.dot_products import dot_bfloats
from exo_jupyter.engines.cpu.kernels.emitting import Operands, Sums, Tile
from exo_jupyter.engines.cpu.kernels.language import F32, I16, I32, I64
from exo_jupyter.engines.cpu.kernels.vector import constant, emit_fma, shuffle
from exo_jupyter.engines.cpu.kernels.widening import from_half, split_bfloats
from exo_jupyter.engines.cpu.records import BLOCK, PANEL
from exo_jupyter.engines.cpu.storage import FIXED, FloatFormat, Storage

# In place of a format: float32 in the cache's blocks, with chains that go on from what the outputs hold.
# `blocks` lists two addresses for each BLOCK lines: `weights` counts from one, and `ahead` from the other.
PAGED = len(FloatFormat)
PAIRED = Storage(FloatFormat.BF16, narrow=True).code


def emit_float_tile(tile: Tile, mode: int) -> None:
    builder, given = tile.builder, tile.given
    if mode == PAGED:
        totals = _paged_sums(tile)
    else:
        totals = _sums(tile, mode, given, dict.fromkeys(tile.places, constant(0.0, tile.floats)))
    for row, first in tile.places[:: tile.per_panel]:
        sums = [totals[row, first + part] for part in range(tile.per_panel)]
        for vector, value in enumerate(_reorder(tile, mode, sums), first):
            builder.store(value, tile.output(row, vector), 4)


def _paged_sums(tile: Tile) -> Sums:
    builder, given = tile.builder, tile.given
    initial = {place: builder.load(tile.output(*place), align=4) for place in tile.places}
    # In a single pass, neighbouring panels are fetched as one stream: two within a page are slower.
    line = I64(4 * PANEL)
    are_neighbours = builder.icmp_signed("==", given.weight_gap, I64(4 * PANEL * BLOCK))
    is_linear = builder.and_(are_neighbours, builder.icmp_signed("==", given.pace, line))
    pace = builder.select(is_linear, I64(4 * PANEL * tile.panels), given.pace)
    ahead_gap = builder.select(is_linear, line, given.weight_gap)
    with tile.loop(builder.udiv(builder.add(given.depth, I64(BLOCK - 1)), I64(BLOCK)), initial) as loop:
        entry, rest = tile.offset(given.blocks, loop.index, 16), tile.offset(given.depth, loop.index, -BLOCK)
        block, following = (tile.load(tile.offset(entry, n, 8), I64) for n in (0, 1))
        part = given._replace(
            inputs=tile.offset(given.inputs, loop.index, 4 * BLOCK),
            weights=builder.add(block, given.weights),
            depth=builder.select(builder.icmp_signed("<", rest, I64(BLOCK)), rest, I64(BLOCK)),
            ahead=builder.add(following, given.ahead),
            pace=pace,
        )
        loop.sums = _sums(tile, FloatFormat.F32, part, loop.sums, ahead_gap)
    return loop.sums


def _sums(tile: Tile, stored: int, given: Operands, initial: Sums, ahead_gap: Any = None) -> Sums:
    size = 2 if stored in (FloatFormat.BF16, FloatFormat.F16, FIXED) else 4
    kind = I32 if stored == PAIRED else F32
    with tile.loop(given.depth, initial) as loop:
        tile.prefetch(given, loop.index, ahead_gap)
        line = tile.offset(given.weights, loop.index, PANEL * size)
        lines = (tile.offset(line, panel, given.weight_gap) for panel in range(tile.panels))
        weights = enumerate(vector for each in lines for vector in _widen(tile, stored, each))
        first = tile.offset(given.inputs, loop.index, 4)
        inputs = ((row, tile.broadcast(row, first, kind)) for row in range(tile.rows))
        # The fewer operands stay in registers, while the others are loaded one by one.
        if tile.rows < len(tile.vectors):
            held = list(inputs)
            pairs = ((x, weight) for weight in weights for x in held)
        else:
            held = list(weights)
            pairs = ((x, weight) for x in inputs for weight in held)
        for (row, x), (vector, weight) in pairs:
            if stored == PAIRED:
                loop.sums[row, vector] = dot_bfloats(tile, loop.sums[row, vector], weight, x)
            else:
                loop.sums[row, vector] = emit_fma(tile.builder, x, weight, loop.sums[row, vector])
    return loop.sums


def _widen(tile: Tile, stored: int, line: Any) -> list[Any]:
    """The weights at the address `line`, in an order of lanes that `_reorder` undoes."""
    builder, lanes = tile.builder, tile.target.lanes
    if stored == PAIRED:
        return [tile.load(tile.across(line, part, 0), tile.integers) for part in range(tile.per_panel)]
    if stored == FloatFormat.BF16 and tile.per_panel == 2:
        return split_bfloats(builder, tile.load(line, tile.integers))
    kind, size = (tile.floats, 4) if stored == FloatFormat.F32 else (ir.VectorType(I16, lanes), 2)
    parts = [tile.load(tile.offset(line, part, size * lanes), kind) for part in range(tile.per_panel)]
    if stored == FIXED:
        return [builder.sitofp(numbers, tile.floats) for numbers in parts]
    if stored == FloatFormat.BF16:
        return [split_bfloats(builder, builder.zext(bits, tile.integers))[0] for bits in parts]
    return parts if stored == FloatFormat.F32 else [from_half(builder, bits, tile.target) for bits in parts]


def _reorder(tile: Tile, stored: int, sums: list[Any]) -> list[Any]:
    """Put the vectors of a panel's sums in the order of its outputs."""
    if stored != FloatFormat.BF16 or tile.per_panel == 1:
        return sums
    half = PANEL // 2
    lanes = [output // 2 + output % 2 * half for output in range(PANEL)]
    return [shuffle(tile.builder, sums[0], sums[1], part) for part in (lanes[:half], lanes[half:])]
