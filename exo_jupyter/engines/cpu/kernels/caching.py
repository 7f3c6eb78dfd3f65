"""Filling the cache, reading and measuring what it holds, and closing the gaps after an eviction."""

from exo_jupyter.engines.cpu.kernels.blocks import (
    KEYS,
    VALUES,
    aside_of,
    block_of,
    copy_row,
    first_number,
    offset_of,
    oldest_slot,
    slot_of,
    store_row,
    widen_keys,
    widen_values,
)
from exo_jupyter.engines.cpu.kernels.language import (
    at,
    floats,
    geometry_at,
    head_cache_at,
    int32s,
    kernel,
    token_at,
)
from exo_jupyter.engines.cpu.kernels.row_math import rms_norm
from exo_jupyter.engines.cpu.kernels.vector import load, splat, store, total
from exo_jupyter.engines.cpu.records import (
    BLOCK,
    LANES,
    PANEL,
    Geometry,
    HeadCache,
    KernelStep,
    Kind,
    Operation,
)


@kernel
def _rotate(head: int, rotation: int, pairs: int, interleaved: int) -> None:
    x, cosines, sines = floats(head), floats(rotation), floats(at(rotation, pairs))
    step, partner = (2, 1) if interleaved else (1, pairs)
    whole = 0 if interleaved else pairs - pairs % LANES
    for i in range(0, whole, LANES):
        first, second = load(head, i), load(head, pairs + i)
        cosine, sine = load(rotation, i), load(rotation, pairs + i)
        store(head, i, first * cosine - second * sine)
        store(head, pairs + i, second * cosine + first * sine)
    for i in range(whole, pairs):
        a, b = x[i * step], x[i * step + partner]
        x[i * step] = a * cosines[i] - b * sines[i]
        x[i * step + partner] = b * cosines[i] + a * sines[i]


@kernel
def store_token(operation: Operation, step: KernelStep, row: int) -> None:
    shape, token = geometry_at(step.geometry, 0), token_at(step.tokens, row)
    size = shape.head_dim
    queries = at(step.table, row * step.stride + operation.source)
    for index in range(shape.heads + shape.kv_heads):
        is_key = index >= shape.heads
        head = at(queries, shape.keys + (index - shape.heads) * size if is_key else index * size)
        if operation.weights:
            rms_norm(head, head, at(operation.weights, is_key * size), size, shape.epsilon)
        if operation.width:
            rotation = at(step.table, row * step.stride + operation.rotation)
            _rotate(head, rotation, operation.width // 2, shape.interleaved)

    for kv_head in range(shape.kv_heads):
        cache = head_cache_at(token.caches, operation.layer * shape.kv_heads + kv_head)
        slot = token.position if token.aside else slot_of(cache, token.position)
        for half, column in ((KEYS, shape.keys), (VALUES, shape.values)):
            block = (
                aside_of(shape, token, kv_head, half)
                if token.aside
                else block_of(step, shape, cache, half, slot)
            )
            store_row(shape, block, half, slot, at(queries, column + kv_head * size))


@kernel
def _measure(shape: Geometry, half: int, squares: int, numbers: int) -> None:
    """The squared length of each row in one half of a block of floats."""
    size = shape.head_dim
    for slot in range(0, BLOCK, PANEL if half == KEYS else 1):
        sums = splat(0)
        if half == KEYS:
            for i in range(slot * size, (slot + PANEL) * size, PANEL):
                sums = sums + load(numbers, i) * load(numbers, i)
            store(squares, slot, sums)
        else:
            for i in range(slot * PANEL, size * BLOCK + slot * PANEL, PANEL * BLOCK):
                sums = sums + load(numbers, i) * load(numbers, i)
            floats(squares)[slot] = total(sums)


@kernel
def access(operation: Operation, step: KernelStep, part: int, wide: int) -> None:
    """READ, WRITE or MEASURE the keys or the values of one head."""
    shape, token = geometry_at(step.geometry, 0), token_at(step.tokens, 0)
    half, size, panels = part // shape.kv_heads, shape.head_dim, (shape.head_dim + PANEL - 1) // PANEL
    cache = head_cache_at(token.caches, operation.layer * shape.kv_heads + part % shape.kv_heads)
    begin, end = oldest_slot(cache, token.position, operation.window), slot_of(cache, token.position)
    rows, squares = operation.weights if half == KEYS else operation.bias, at(wide, panels * PANEL * BLOCK)
    line = part % shape.kv_heads * operation.width - begin  # where slot 0 would be in `rows`
    for edge in range(begin // BLOCK * BLOCK, end, BLOCK):
        block, slots = (
            block_of(step, shape, cache, half, edge),
            range(max(begin, edge), min(end, edge + BLOCK)),
        )
        if operation.kind == Kind.WRITE:
            for slot in slots:
                store_row(shape, block, half, slot, at(rows, (line + slot) * size))
            continue
        if half == KEYS:
            numbers = widen_keys(shape, block, 0, wide)
        else:
            numbers = widen_values(shape, block, 0, wide, 0, panels)
        if operation.kind == Kind.MEASURE:
            _measure(shape, half, squares, numbers)
            for slot in slots:
                floats(rows)[line + slot] = floats(squares)[slot - edge]
            continue
        for slot in slots:
            row = floats(at(numbers, first_number(shape, half, slot)))
            for i in range(size):
                floats(rows)[(line + slot) * size + i] = row[offset_of(half, i)]


@kernel
def _position_of(cache: HeadCache, slot: int) -> int:
    position: int = int32s(cache.kept)[slot] if slot < cache.n_kept else cache.unbroken + slot - cache.n_kept
    return position


@kernel
def compact(operation: Operation, step: KernelStep, part: int) -> None:
    """Rows only move to lower slots, so in ascending order none is overwritten before it has moved."""
    shape, token = geometry_at(step.geometry, 0), token_at(step.tokens, 0)
    half, index = part // shape.kv_heads, operation.layer * shape.kv_heads + part % shape.kv_heads
    new, old, source = head_cache_at(token.caches, index), head_cache_at(operation.weights, index), 0
    for slot in range(oldest_slot(new, token.position, operation.window), slot_of(new, token.position)):
        while _position_of(old, source) < _position_of(new, slot):
            source += 1
        if source > slot:
            to, of = block_of(step, shape, new, half, slot), block_of(step, shape, new, half, source)
            copy_row(shape, half, to, slot, of, source)
