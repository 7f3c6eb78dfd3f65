"""Adds low-rank updates to one module's results, with another adapter for each row."""

from functools import lru_cache
from math import prod
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from exo_jupyter.engines.mlx.adapter_rows import RowAdapters, each_row, row_adapters
from exo_jupyter.protocol.arrays import Floats

_Ranks = tuple[tuple[str, int], ...]  # adapters, each with its rank
_KEPT_MASKS = 16


class Lora:
    """The updates of all adapters to one matrix, stacked along their ranks. They are float32, as in PEFT.

    A mixed batch then takes two products, however many adapters it has: each row keeps only its own
    adapter's part of the first. Its arithmetic uses no operator, since probes watch those.
    """

    def __init__(self, outputs: int, inputs: int) -> None:
        self._a, self._b = mx.zeros((0, inputs)), mx.zeros((0, outputs))  # [ranks, ...]; b has the scale
        self._spans: dict[str, slice] = {}  # along the ranks
        self._latest: tuple[RowAdapters, _Ranks, mx.array, mx.array] | None = None

    def add(self, name: str, a: Floats, b: Floats) -> None:
        """The update is `b @ a`."""
        self._spans[name], self._latest = slice(len(self._a), len(self._a) + len(a)), None
        self._a = mx.concatenate([self._a, mx.array(np.ascontiguousarray(a))])
        self._b = mx.concatenate([self._b, mx.array(np.ascontiguousarray(b.T))])
        mx.eval(self._a, self._b)

    def update(self, name: str | None, outputs: Any, inputs: Any) -> Floats:
        """Some of what an adapter adds to the matrix: [outputs, inputs]."""
        span = self._spans.get(name or "", slice(0))
        product: Floats = np.asarray(self._b)[span, outputs].T @ np.asarray(self._a)[span, inputs]
        return product

    def project(self, original: Any, module: nn.Module, x: mx.array) -> mx.array:
        """For `wrap`."""
        y: mx.array = original(module, x)
        ranks, a, b = self._chosen()
        return _plus(y, mx.matmul(x, a), ranks, b) if ranks else y

    def look_up(self, original: Any, module: nn.Module, tokens: mx.array) -> mx.array:
        """For `wrap`, on an embedding."""
        y: mx.array = original(module, tokens)
        ranks, a, b = self._chosen()
        return _plus(y, a[tokens], ranks, b) if ranks else y

    def _chosen(self) -> tuple[_Ranks, mx.array, mx.array]:
        """The least of the stack with all adapters of this pass: [inputs, ranks] and [ranks, outputs]."""
        rows = row_adapters()
        if self._latest is None or self._latest[0] != rows:
            stack = list(self._spans.items())
            used = [index for index, (name, _) in enumerate(stack) if name in rows]
            stack = stack[used[0] : used[-1] + 1] if used else []
            whole = slice(stack[0][1].start, stack[-1][1].stop) if stack else slice(0)
            ranks = tuple((name, span.stop - span.start) for name, span in stack)
            self._latest = rows, ranks, self._a[whole].T, self._b[whole]
        return self._latest[1:]


def _plus(y: mx.array, low: mx.array, ranks: _Ranks, b: mx.array) -> mx.array:
    if len(rows := row_adapters()) > 1:
        low = mx.where(mx.array(_mask(rows, ranks, low.shape[:-1])), low, 0)
    return mx.add(y, mx.matmul(low, b)).astype(y.dtype)


@lru_cache(_KEPT_MASKS)
def _mask(rows: RowAdapters, ranks: _Ranks, shape: tuple[int, ...]) -> Any:
    """[*shape, ranks]: whether a rank belongs to a row's adapter. Most matrices of a step share one."""
    owners = np.array([name for name, rank in ranks for _ in range(rank)], object)
    return (np.array(each_row(rows, prod(shape)), object)[:, None] == owners).reshape(*shape, -1)
