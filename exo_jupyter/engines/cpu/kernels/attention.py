"""Attending to the cache. The slots that a reread token sees end in a second LayerCache, its `aside`."""

import math

from exo_jupyter.engines.cpu.kernels.float_tile import RESUME
from exo_jupyter.engines.cpu.kernels.language import (
    at,
    floats,
    geometry_at,
    kernel,
    layer_cache_at,
    span_at,
    token_at,
)
from exo_jupyter.engines.cpu.kernels.matrix import multiply
from exo_jupyter.engines.cpu.kernels.row_math import exponentiate, has_nan, rescale
from exo_jupyter.engines.cpu.records import PANEL, FloatFormat, KernelStep, KernelToken, Kind, Operation

_F32 = int(FloatFormat.F32)


@kernel
def _cached_until(token: KernelToken, end: int) -> int:
    """Where the slots up to `end` pass from the sequence's cache to the token's aside."""
    return min(end, layer_cache_at(token.aside, 0).first) if token.aside else end


@kernel
def _score(
    scores: int, queries: int, stride: int, rows: int,
    token: KernelToken, layer: int, head: int, size: int, begin: int, end: int
) -> None:  # fmt: skip
    """Against the keys in the slots from `begin`, a multiple of PANEL, to `end`. Writes whole panels."""
    cache, middle = layer_cache_at(token.caches, layer), _cached_until(token, end)
    keys = at(cache.keys, (head * cache.capacity + begin - cache.first) * size)
    multiply(scores, stride, queries, stride, rows, keys, _F32, size, -((begin - middle) // PANEL), size)
    if middle < end:
        aside = layer_cache_at(token.aside, 0)
        keys, rest = at(aside.keys, head * aside.capacity * size), at(scores, middle - begin)
        multiply(rest, stride, queries, stride, rows, keys, _F32, size, -((middle - end) // PANEL), size)


@kernel
def _mix(
    results: int, weights: int, stride: int, rows: int,
    token: KernelToken, layer: int, first: int, panels: int, begin: int, end: int
) -> None:  # fmt: skip
    """Weighted sums of the values in the slots from `begin` to `end`. `first` counts all heads' panels."""
    cache, middle = layer_cache_at(token.caches, layer), max(begin, _cached_until(token, end))
    if begin < middle:
        values = at(cache.values, (first * cache.capacity + begin - cache.first) * PANEL)
        multiply(results, stride, weights, stride, rows, values, _F32, cache.capacity, panels, middle - begin)
    if middle < end:
        aside = layer_cache_at(token.aside, 0)
        values = at(aside.values, (first * aside.capacity + middle - aside.first) * PANEL)
        rest, mode = at(weights, middle - begin), RESUME if begin < middle else _F32
        multiply(results, stride, rest, stride, rows, values, mode, aside.capacity, panels, end - middle)


@kernel
def attend(operation: Operation, step: KernelStep, stage: int, part: int, scratch: int) -> None:
    """One span's queries against one cached head. They form a matrix with a row for each token and head.

    Several pieces share that in two stages, and no sum is cut: in the first each scores some of the slots,
    and in the second each makes some of the results' columns.
    """
    shape, layer, pieces = geometry_at(step.geometry, 0), operation.layer, step.pieces
    whole, piece = part // pieces, part % pieces
    span, kv_head = span_at(step.spans, whole % step.n_spans), whole // step.n_spans
    size, group = shape.head_dim, shape.heads // shape.kv_heads
    panels, rows = (size + PANEL - 1) // PANEL, span.length * group
    first = token_at(step.tokens, span.first)
    begin = _cached_until(first, first.oldest * operation.slides) // PANEL * PANEL
    end = token_at(step.tokens, span.first + span.length - 1).slot + 1
    width = (end - begin + PANEL - 1) // PANEL * PANEL

    # A row of scratch is the query (later the result), the softmax's denominator, the scores, and a
    # panel for those of an aside to run over into.
    stride, skip = (panels + 2) * PANEL + width, (panels + 1) * PANEL
    denominators, scores = floats(at(scratch, panels * PANEL)), at(scratch, skip)
    shared = at(step.shared, whole * step.scratch_stride + skip) if pieces > 1 else scores
    heads = at(step.table, span.first * step.stride + kv_head * group * size)
    if stage == 0:
        for row in range(rows):
            query = at(heads, row // group * step.stride + operation.source + row % group * size)
            rescale(at(scratch, row * stride), query, 1 / math.sqrt(size), size)
        cached = (_cached_until(first, end) - begin) // PANEL  # so that an aside falls to the last piece
        low = begin + cached * piece // pieces * PANEL
        high = end if piece + 1 == pieces else begin + cached * (piece + 1) // pieces * PANEL
        _score(at(shared, low - begin), scratch, stride, rows, first, layer, kv_head, size, low, high)
        if pieces > 1:
            return
    for row in range(rows):
        if pieces > 1:
            rescale(at(scores, row * stride), at(shared, row * stride), 1, width)
        token = token_at(step.tokens, span.first + row // group)
        low, high = token.oldest * operation.slides - begin, token.slot + 1 - begin
        denominators[row * stride] = exponentiate(at(scores, row * stride), low, high, width)

    left, right = panels * piece // pieces, panels * (piece + 1) // pieces
    values, count = kv_head * panels + left, right - left
    if operation.kind == Kind.ATTEND:
        _mix(scratch, scores, stride, rows, first, layer, values, count, begin, end)
    for row in range(rows):
        token = token_at(step.tokens, span.first + row // group)
        low, high = token.oldest * operation.slides, token.slot + 1
        visible, factor = at(scores, row * stride + low - begin), 1 / denominators[row * stride]
        if operation.kind == Kind.ATTEND:
            sums = at(scratch, row * stride)
            if has_nan(sums, count * PANEL):  # perhaps 0 times an infinity that this token cannot see
                _mix(sums, visible, stride, 1, first, layer, values, count, low, high)
            result = at(heads, row // group * step.stride + operation.target + row % group * size)
            rescale(at(result, left * PANEL), sums, factor, min(size, right * PANEL) - left * PANEL)
        elif piece == 0:
            line = (kv_head * group + row % group) * step.rows + span.first + row // group
            weights = at(operation.weights, line * operation.width + low - operation.first)
            rescale(weights, visible, factor, high - low)
