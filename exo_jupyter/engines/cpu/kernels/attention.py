"""Attending to the cache, block by block. A reread token's own row is in its aside, and comes last."""

from exo_jupyter.engines.cpu.kernels.blocks import (
    KEYS,
    VALUES,
    aside_of,
    block_of,
    oldest_slot,
    slot_of,
    widen_keys,
    widen_values,
)
from exo_jupyter.engines.cpu.kernels.float_tile import PAGED
from exo_jupyter.engines.cpu.kernels.language import (
    at,
    floats,
    geometry_at,
    head_cache_at,
    int64s,
    kernel,
    span_at,
    token_at,
)
from exo_jupyter.engines.cpu.kernels.matrix import PREFETCH_BYTES, multiply
from exo_jupyter.engines.cpu.kernels.row_math import exponentiate, has_nan, rescale, soft_cap
from exo_jupyter.engines.cpu.kernels.tile import MAX_ROWS, most_panels, most_rows, tile
from exo_jupyter.engines.cpu.kernels.vector import splat, store
from exo_jupyter.engines.cpu.records import BLOCK, LIST_FLOATS, PANEL, HeadCache, KernelStep, Kind, Operation
from exo_jupyter.engines.cpu.storage import FloatFormat

_F32 = int(FloatFormat.F32)
_LISTED = 4  # blocks of values that are summed without leaving the registers


@kernel
def _listing(step: KernelStep, wide: int) -> int:
    """Where a thread lists the blocks of a PAGED product."""
    listing: int = at(wide, (geometry_at(step.geometry, 0).head_dim + PANEL - 1) // PANEL * PANEL * BLOCK)
    return listing


@kernel
def _score(
    scores: int, queries: int, stride: int, rows: int,
    step: KernelStep, cache: HeadCache, begin: int, end: int, wide: int
) -> None:  # fmt: skip
    """Against the keys in the slots from `begin`, a multiple of BLOCK, to `end`. Writes whole panels."""
    shape = geometry_at(step.geometry, 0)
    if shape.cache_bits == 32 and rows <= most_rows(_F32) and most_panels(_F32, rows) > 1:
        # Memory is fastest with distant streams, so the two halves of the blocks are read side by side.
        half, size = max(0, end - begin) // (2 * BLOCK) * BLOCK, shape.head_dim
        for slot in range(begin, begin + half, PANEL):
            skip = slot % BLOCK * size
            near = at(block_of(step, shape, cache, KEYS, slot), skip)
            far = at(block_of(step, shape, cache, KEYS, slot + half), skip)
            # fmt: off
            tile(
                rows, 2, _F32, at(scores, slot - begin), 4 * stride, 4 * half, queries, 4 * stride,
                near, far - near, size, near + PREFETCH_BYTES, 4 * PANEL, 0,
            )
            # fmt: on
        scores, begin = at(scores, 2 * half), begin + 2 * half
    for slot in range(begin, end, BLOCK):
        block = block_of(step, shape, cache, KEYS, slot)
        ahead = block_of(step, shape, cache, KEYS, min(slot + BLOCK, end - 1)) - block
        keys, size = widen_keys(shape, block, ahead, wide), shape.head_dim
        panels, following = (min(BLOCK, end - slot) + PANEL - 1) // PANEL, ahead * (keys != wide)
        multiply(
            at(scores, slot - begin), stride, queries, stride, rows, keys, _F32, size, panels, size, following
        )


@kernel
def _mix(
    results: int, weights: int, stride: int, rows: int,
    step: KernelStep, cache: HeadCache, panel: int, panels: int, begin: int, end: int, wide: int
) -> None:  # fmt: skip
    """Weighted sums of the values in the slots from `begin` to `end`, for `panels` from `panel` on."""
    shape, slot, listed = geometry_at(step.geometry, 0), begin, int64s(_listing(step, wide))
    for row in range(rows):
        for i in range(panels):
            store(results, row * stride + i * PANEL, splat(0))
    while slot < end:
        most = _LISTED if shape.cache_bits == 32 and slot % BLOCK == 0 else 1  # there is room to widen one
        edge = min(end, slot - slot % BLOCK + most * BLOCK)
        # Many rows take several passes over these blocks, each of which fetches a share of the next ones.
        lead = BLOCK * (most if rows > MAX_ROWS else 1)
        for index in range((edge - slot + BLOCK - 1) // BLOCK):
            block = block_of(step, shape, cache, VALUES, slot + index * BLOCK)
            ahead = block_of(step, shape, cache, VALUES, min(slot + index * BLOCK + lead, end - 1)) - block
            values = widen_values(shape, block, ahead, wide, panel, panels)
            listed[2 * index], listed[2 * index + 1] = values, values + ahead * (values != wide)
        some, skip = at(weights, slot - begin), at(0, slot % BLOCK * PANEL)
        multiply(
            results, stride, some, stride, rows, skip, PAGED, BLOCK, panels, edge - slot, _listing(step, wide)
        )
        slot = edge


@kernel
def _own_score(query: int, step: KernelStep, aside: int, position: int, wide: int, spare: int) -> float:
    """A reread token's, against its new key. `spare` has room for a panel."""
    shape = geometry_at(step.geometry, 0)
    size = shape.head_dim
    keys = at(widen_keys(shape, aside, 0, wide), position % BLOCK // PANEL * PANEL * size)
    multiply(spare, 0, query, 0, 1, keys, _F32, size, 1, size, 0)
    score: float = floats(spare)[position % PANEL]
    return score


@kernel
def _pairs(array: int, operation: Operation, step: KernelStep, head: int, row: int) -> int:
    """Where one query's numbers begin in an array of [heads, rows, width]."""
    line: int = at(array, (head * step.rows + row) * operation.width)
    return line


@kernel
def attend(operation: Operation, step: KernelStep, stage: int, part: int, wide: int) -> None:
    """One span's queries against one cached head. They form a matrix with a row for each token and head.

    Several pieces share that in two stages, and no sum is cut: in the first each scores some of the slots,
    and in the second each makes some of the results' columns.
    """
    shape, window, pieces = geometry_at(step.geometry, 0), operation.window, step.pieces
    whole, piece = part // pieces, part % pieces
    span, kv_head = span_at(step.spans, whole % step.n_spans), whole // step.n_spans
    size, group = shape.head_dim, shape.heads // shape.kv_heads
    panels, rows = (size + PANEL - 1) // PANEL, span.length * group
    first = token_at(step.tokens, span.first)
    cache = head_cache_at(first.caches, operation.layer * shape.kv_heads + kv_head)
    begin = oldest_slot(cache, first.position + 1, window) // BLOCK * BLOCK
    last = slot_of(cache, token_at(step.tokens, span.first + span.length - 1).position)
    stores = first.aside == 0  # whether a token's own row is in the cache
    end, width = last + stores, (last + PANEL - begin) // PANEL * PANEL

    # A thread's scratch has a widened block, and a list of blocks. Then each row has the query (later the
    # result); a panel with the softmax's denominator and a reread token's own numerator; and the scores.
    scratch, skip = at(_listing(step, wide), LIST_FLOATS), (panels + 1) * PANEL
    stride = (skip + width) | PANEL  # see `Columns.stride`
    notes, scores = at(scratch, panels * PANEL), at(scratch, skip)
    shared = at(step.shared, whole * step.scratch_stride + skip) if pieces > 1 else scores
    heads = at(step.table, span.first * step.stride + kv_head * group * size)
    if stage == 0 or not stores:
        for row in range(rows):
            query = at(heads, row // group * step.stride + operation.source + row % group * size)
            rescale(at(scratch, row * stride), query, shape.query_scale, size)
    if stage == 0:
        blocks = (end - begin + BLOCK - 1) // BLOCK
        low = begin + blocks * piece // pieces * BLOCK
        high = min(end, begin + blocks * (piece + 1) // pieces * BLOCK)
        _score(at(shared, low - begin), scratch, stride, rows, step, cache, low, high, wide)
        if pieces > 1:
            return
    for row in range(rows):
        line, note = at(scores, row * stride), at(notes, row * stride)
        if pieces > 1:
            rescale(line, at(shared, row * stride), 1, width)
        token = token_at(step.tokens, span.first + row // group)
        low, own = (
            oldest_slot(cache, token.position + 1, window) - begin,
            slot_of(cache, token.position) - begin,
        )
        if token.aside:
            query, aside = at(scratch, row * stride), aside_of(shape, token, kv_head, KEYS)
            floats(line)[own] = _own_score(query, step, aside, token.position, wide, note)
        if shape.score_cap:
            soft_cap(line, shape.score_cap, width)
        if operation.scores:
            index = span.first + row // group
            given = _pairs(operation.scores, operation, step, kv_head * group + row % group, index)
            column = low + begin - slot_of(cache, operation.first)
            rescale(at(line, low), at(given, column), 1, own + stores - low)
            if token.aside:
                floats(line)[own] = floats(given)[operation.width - step.rows + index]
        floats(note)[0] = 1 if operation.kind == Kind.SCORE else exponentiate(line, low, own + 1, width)
        if token.aside:
            floats(note)[1], floats(line)[own] = floats(line)[own], 0

    left, right = panels * piece // pieces, panels * (piece + 1) // pieces
    count = right - left
    if operation.kind == Kind.ATTEND:
        _mix(scratch, scores, stride, rows, step, cache, left, count, begin, end, wide)
    for row in range(rows):
        token, note = token_at(step.tokens, span.first + row // group), at(notes, row * stride)
        low, high = oldest_slot(cache, token.position + 1, window), slot_of(cache, token.position) + stores
        visible, factor = at(scores, row * stride + low - begin), 1 / floats(note)[0]
        if operation.kind == Kind.ATTEND:
            sums = at(scratch, row * stride)
            if has_nan(sums, count * PANEL):  # perhaps 0 times an infinity that this token cannot see
                _mix(sums, visible, stride, 1, step, cache, left, count, low, high, wide)
            if token.aside:
                values = widen_values(shape, aside_of(shape, token, kv_head, VALUES), 0, wide, left, count)
                listing, offset = _listing(step, wide), at(0, token.position % BLOCK * PANEL)
                int64s(listing)[0] = int64s(listing)[1] = values
                multiply(sums, 0, at(note, 1), 0, 1, offset, PAGED, BLOCK, count, 1, listing)
            result = at(heads, row // group * step.stride + operation.target + row % group * size)
            rescale(at(result, left * PANEL), sums, factor, min(size, right * PANEL) - left * PANEL)
        elif piece == 0:
            index = span.first + row // group
            weights = _pairs(operation.weights, operation, step, kv_head * group + row % group, index)
            rescale(at(weights, low - slot_of(cache, operation.first)), visible, factor, high - low)
            if token.aside:
                rescale(at(weights, operation.width - step.rows + index), at(note, 1), factor, 1)
