"""Filling the cache, and measuring what it holds."""

from exo_jupyter.engines.cpu.kernels.language import at, floats, geometry_at, kernel, layer_cache_at, token_at
from exo_jupyter.engines.cpu.kernels.row_math import rms_norm
from exo_jupyter.engines.cpu.kernels.vector import load, splat, store, total
from exo_jupyter.engines.cpu.records import PANEL, KernelStep, Operation


@kernel
def _rotate(head: int, rotation: int, pairs: int, interleaved: int) -> None:
    x, cosines, sines = floats(head), floats(rotation), floats(at(rotation, pairs))
    step, partner = (2, 1) if interleaved else (1, pairs)
    for i in range(pairs):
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
        if operation.rotation >= 0:
            rotation = at(step.table, row * step.stride + operation.rotation)
            _rotate(head, rotation, size // 2, shape.interleaved)

    cache = layer_cache_at(token.aside, 0) if token.aside else layer_cache_at(token.caches, operation.layer)
    slot, capacity = token.slot - cache.first, cache.capacity
    padded_size = (size + PANEL - 1) // PANEL * PANEL
    for index in range(shape.kv_heads):
        key = floats(at(queries, shape.keys + index * size))
        value = floats(at(queries, shape.values + index * size))
        keys = floats(at(cache.keys, (index * capacity + slot // PANEL * PANEL) * size + slot % PANEL))
        values = floats(at(cache.values, index * capacity * padded_size + slot * PANEL))
        for i in range(size):
            keys[i * PANEL] = key[i]
            values[i // PANEL * PANEL * capacity + i % PANEL] = value[i]


@kernel
def _measure_keys(squares: int, keys: int, count: int, size: int) -> None:
    for slot in range(0, count, PANEL):
        sums = splat(0)
        for i in range(slot * size, (slot + PANEL) * size, PANEL):
            sums = sums + load(keys, i) * load(keys, i)
        store(squares, slot, sums)


@kernel
def _measure_values(squares: int, values: int, count: int, panels: int, capacity: int) -> None:
    for slot in range(count):
        sums = splat(0)
        for panel in range(panels):
            line = load(values, (panel * capacity + slot) * PANEL)
            sums = sums + line * line
        floats(squares)[slot] = total(sums)


@kernel
def measure(operation: Operation, step: KernelStep, part: int) -> None:
    """The keys or the values of one head, in the cache of the step's first token."""
    shape = geometry_at(step.geometry, 0)
    cache = layer_cache_at(token_at(step.tokens, 0).caches, operation.layer)
    size, panels = shape.head_dim, (shape.head_dim + PANEL - 1) // PANEL
    squares, before = at(operation.weights, part * operation.width), part % shape.kv_heads * cache.capacity
    if part < shape.kv_heads:
        _measure_keys(squares, at(cache.keys, before * size), operation.width, size)
    else:
        values = at(cache.values, before * panels * PANEL)
        _measure_values(squares, values, operation.width, panels, cache.capacity)
