"""Reads, writes, measures and evicts a cache's rows. Only the kernels know how a block is laid out."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from exo_jupyter.engines.cpu.interpreter import Interpreter
from exo_jupyter.engines.cpu.kv_cache.sequence_cache import SequenceCache
from exo_jupyter.engines.cpu.records import KernelToken, Kind, Operation, address, packed
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.held_rows import HeadMask

_NAMES = ("keys", "values")
_FLOAT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


class CacheAccess:
    """One sequence's rows. Layers are counted from the shard's first."""

    def __init__(self, interpreter: Interpreter, cache: SequenceCache) -> None:
        self._interpreter, self._cache, self._grid = interpreter, cache, cache.slots.grid

    def read(self, index: int) -> dict[str, Tensor]:
        rows = [np.zeros(self._shape(index), np.float32) for _ in _NAMES]
        self._transfer(Kind.READ, index, *rows)
        dtype = np.float16 if self._interpreter.program.cache_bits == 16 else np.float32
        return {name: Tensor.of(rows[n].astype(dtype, copy=False)) for n, name in enumerate(_NAMES)}

    def norms(self, index: int) -> tuple[Floats, Floats]:
        squares = np.zeros((2, *self._shape(index)[:2]), np.float32)
        self._transfer(Kind.MEASURE, index, *squares)
        keys, values = np.sqrt(squares)
        return keys, values

    def write(self, index: int, tensors: Mapping[str, Tensor]) -> None:
        layer, shape = self._grid.layers[index], self._shape(index)
        if set(tensors) != set(_NAMES):
            raise RequestError(f"Layer {layer} holds keys and values, but was given {sorted(tensors)}.")
        rows = [_floats(tensors[name], shape, f"The {name} of layer {layer}") for name in _NAMES]
        self._cache.own_layer(index)
        self._transfer(Kind.WRITE, index, *rows)

    def evict(self, positions: Sequence[int], heads: HeadMask | None) -> None:
        def close_gaps(indices: range, old_records: int) -> None:
            self._run([self._operation(Kind.COMPACT, index, old_records) for index in indices])

        self._cache.evict(positions, heads, close_gaps)

    def _shape(self, index: int) -> tuple[int, int, int]:
        length, window, spec = self._cache.length, self._grid.windows[index], self._interpreter.spec
        rows = self._cache.slots.fullest(index, max(0, length - window) if window else 0, length)
        return spec.kv_heads, rows, spec.head_dim

    def _transfer(self, kind: Kind, index: int, keys: Floats, values: Floats) -> None:
        operation = self._operation(kind, index, address(keys))
        self._run([operation._replace(bias=address(values), width=keys.shape[1])], keys, values)

    def _operation(self, kind: Kind, index: int, operand: int) -> Operation:
        return Operation(kind, 0, weights=operand, layer=index, window=self._grid.windows[index])

    def _run(self, operations: Sequence[Operation], *arrays: Floats) -> None:
        cache, interpreter = self._cache, self._interpreter
        token = KernelToken(cache.length, cache.records_address)
        interpreter.bind(packed(operations), interpreter.table(0), [[token]], 0, (cache, arrays)).finish()


def _floats(tensor: Tensor, shape: tuple[int, int, int], subject: str) -> Floats:
    if tensor.dtype not in _FLOAT_BYTES:
        raise RequestError(f"{subject} must be floats, not {tensor.dtype}.")
    if tuple(tensor.shape) != shape:
        raise RequestError(f"{subject} must have the shape {shape}, not {tuple(tensor.shape)}.")
    if tensor.data.nbytes != math.prod(shape) * _FLOAT_BYTES[tensor.dtype]:
        raise RequestError(f"{subject} have {tensor.data.nbytes} bytes, which does not fit their shape.")
    return tensor.floats()
