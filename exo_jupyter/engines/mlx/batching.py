"""Batching for any architecture: passes of the model run side by side, and share each matrix product.

A pass is one call of the model's own code, for one sequence or for the lanes of a decode batch, in a
greenlet. When all of them have come to a matrix, their rows are joined, so that its weights are read once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn
from greenlet import getcurrent, greenlet

from exo_jupyter.engines.intercept import Model, has_method_of
from exo_jupyter.engines.mlx.adapter_rows import RowAdapters, adapted, each_row, row_adapters

Result = TypeVar("Result")
_Join = Callable[[list[mx.array]], mx.array]

# These treat each row by itself.
_MATRICES = {
    "__call__": (nn.Linear, nn.QuantizedLinear),
    "as_linear": (nn.Embedding, nn.QuantizedEmbedding),
}
_MOST_PARTS = 10  # of one Split


class _Product(NamedTuple):
    method: Callable[[nn.Module, mx.array], mx.array]
    module: nn.Module
    x: mx.array  # [..., inputs]
    adapters: RowAdapters


class _Pass(greenlet):
    awaited: _Product


class BatchedPasses:
    """Runs several passes of one model as a batch."""

    def __init__(self, model: Model, *, dense: bool = False) -> None:
        """Make it before any matrix is given another way to compute its product.

        More can be shared where the code is known: a `dense` model's MLP treats each row by itself, and it
        alters no matrix's input in place.
        """
        self._dense = dense
        self._matrices = [
            (module, name)
            for module in model.modules()
            for name, kinds in _MATRICES.items()
            if has_method_of(module, kinds, name)
        ]
        self._matrices += [(layer.mlp, "__call__") for layer in model.layers] if dense else []

    def run(self, passes: Sequence[Callable[[], Result]]) -> list[Result]:
        """Run the passes together. Each must catch its exceptions, even that of a product which it shared."""
        results: dict[int, Result] = {}
        waiting = [
            _Pass(lambda number=number, run=run: results.update({number: run()}))
            for number, run in enumerate(passes)
        ]
        join = _remembering(_join) if self._dense else _join
        with self._meeting():
            for each in waiting:
                each.switch()
            while waiting := [each for each in waiting if not each.dead]:
                groups: dict[tuple[Any, ...], list[_Pass]] = {}
                for each in waiting:
                    method, module, x, _ = each.awaited
                    groups.setdefault((method, id(module), x.dtype, x.shape[-1]), []).append(each)
                for group in groups.values():
                    _serve(group, join)
        return [results[number] for number in range(len(passes))]

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        """Make passes wait at each matrix. Only during a batch, so that a single stream pays nothing."""
        methods = {(type(module), name) for module, name in self._matrices}
        originals = [(kind, name, getattr(kind, name)) for kind, name in methods]
        for kind, name, method in originals:
            setattr(kind, name, shared(method))
        try:
            yield
        finally:
            for kind, name, method in originals:
                setattr(kind, name, method)


def shared(method: Any) -> Callable[..., Any]:
    """Within a batch, `method` is called once for the rows of all passes."""

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = getcurrent()
        if not isinstance(current, _Pass) or kwargs or len(args) != 1:
            return method(module, *args, **kwargs)
        current.awaited = _Product(method, module, args[0], row_adapters())
        assert current.parent is not None
        return current.parent.switch()

    return call


def _serve(group: list[_Pass], join: _Join) -> None:
    method, module, *_ = group[0].awaited
    inputs = [each.awaited.x for each in group]
    try:
        with _adapted_as([each.awaited for each in group]):
            joined = method(module, join(inputs))
    except Exception as error:
        for each in group:
            each.throw(error)
        return
    edges = list(accumulate(prod(x.shape[:-1]) for x in inputs[:-1]))
    parts = split(joined, edges, axis=1)
    for each, x, part in zip(group, inputs, parts, strict=True):
        each.switch(part if _is_rows(x) else part.reshape(*x.shape[:-1], part.shape[-1]))


def _adapted_as(products: list[_Product]) -> AbstractContextManager[None]:
    """Give the joined rows the adapters that they have in their passes."""
    if not any(each.adapters for each in products):
        return nullcontext()
    return adapted([name for each in products for name in each_row(each.adapters, prod(each.x.shape[:-1]))])


def split(array: mx.array, edges: list[int], axis: int) -> list[mx.array]:
    """`mx.split`, in few operations. MLX itself makes one for each part, unless there are only a few."""
    if len(edges) < _MOST_PARTS:
        return list(mx.split(array, edges, axis=axis)) if edges else [array]
    outer, parts = edges[_MOST_PARTS - 1 :: _MOST_PARTS], []
    for number, (first, piece) in enumerate(zip([0, *outer], split(array, outer, axis), strict=True)):
        inner = edges[number * _MOST_PARTS :][: _MOST_PARTS - 1]
        parts += split(piece, [edge - first for edge in inner], axis)
    return parts


def _join(inputs: list[mx.array]) -> mx.array:
    return mx.concatenate([x if _is_rows(x) else x.reshape(1, -1, x.shape[-1]) for x in inputs], axis=1)


def _is_rows(x: mx.array) -> bool:
    """Whether it is [1, rows, width] already, as nearly all are."""
    return bool(x.ndim == 3 and len(x) == 1)


def _remembering(join: _Join) -> _Join:
    """Reuse the last join: queries, keys and values are made from the same rows, one after another."""
    last: tuple[list[mx.array], mx.array] | None = None

    def call(inputs: list[mx.array]) -> mx.array:
        nonlocal last
        if last is None or list(map(id, last[0])) != list(map(id, inputs)):
            last = inputs, join(inputs)
        return last[1]

    return call
