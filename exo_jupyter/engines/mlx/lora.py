"""Adds low-rank updates to one module's results, with another adapter for each row."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from exo_jupyter.engines.mlx.adapter_rows import RowAdapters, each_row, row_adapters
from exo_jupyter.engines.mlx.blas import matmul
from exo_jupyter.protocol.arrays import Floats

_Ranks = tuple[tuple[str, int], ...]  # adapters, each with its rank
_KEPT_MASKS = 16


class _Stack(NamedTuple):
    """The factors of some adapters, side by side along their ranks."""

    ranks: _Ranks
    a: mx.array  # [inputs, ranks]
    b: mx.array  # [ranks, outputs], with the scales


class Lora:
    """The updates of all adapters to one matrix. They are float32, as in PEFT.

    A mixed batch takes two products with a stack of its adapters, however many those are: each row keeps only
    its own adapter's part of the first. The arithmetic uses no operator, since probes watch those.
    """

    def __init__(self) -> None:
        self._alone: dict[str, _Stack] = {}
        self._mixed: _Stack | None = None  # the latest

    def add(self, name: str, a: Floats, b: Floats) -> None:
        """The update is `b @ a`."""
        first, second = (mx.array(np.ascontiguousarray(factor.T)) for factor in (a, b))
        self._alone[name] = _Stack(((name, len(a)),), first, second)

    def update(self, name: str, outputs: Any, inputs: Any) -> Floats | float:
        """Some of what an adapter adds to the matrix: [outputs, inputs], or 0."""
        if name not in self._alone:
            return 0
        _, a, b = self._alone[name]
        product: Floats = np.asarray(b)[:, outputs].T @ np.asarray(a)[inputs].T
        return product

    def project(self, original: Any, module: nn.Module, x: mx.array) -> mx.array:
        """For `wrap`."""
        y: mx.array = original(module, x)
        return _plus(y, matmul(x, stack.a), stack) if (stack := self._stack()) else y

    def look_up(self, original: Any, module: nn.Module, tokens: mx.array) -> mx.array:
        """For `wrap`, on an embedding."""
        y: mx.array = original(module, tokens)
        return _plus(y, stack.a[tokens], stack) if (stack := self._stack()) else y

    def _stack(self) -> _Stack | None:
        """That of this pass's adapters. None if they leave the matrix alone."""
        used = [self._alone[name] for name in sorted(self._alone.keys() & row_adapters())]
        if len(used) < 2:
            return used[0] if used else None
        ranks = tuple(each.ranks[0] for each in used)
        if self._mixed is None or self._mixed.ranks != ranks:
            _, a, b = zip(*used, strict=True)
            self._mixed = _Stack(ranks, mx.concatenate(list(a), axis=1), mx.concatenate(list(b)))
        return self._mixed


def _plus(y: mx.array, low: mx.array, stack: _Stack) -> mx.array:
    if len(rows := row_adapters()) > 1:
        low = mx.where(mx.array(_mask(rows, stack.ranks, low.shape[:-1])), low, 0)
    return mx.add(y, matmul(low, stack.b)).astype(y.dtype)


@lru_cache(_KEPT_MASKS)
def _mask(rows: RowAdapters, ranks: _Ranks, shape: tuple[int, ...]) -> Any:
    """[*shape, ranks]: whether a rank belongs to a row's adapter. Most matrices of a step share one."""
    owners = np.array([name for name, rank in ranks for _ in range(rank)], object)
    return (np.array(each_row(rows, prod(shape)), object)[:, None] == owners).reshape(*shape, -1)
