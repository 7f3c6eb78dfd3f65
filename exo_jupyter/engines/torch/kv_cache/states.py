"""Copies, joins and inspects transformers' cache objects, of whatever class, by the tensors within them."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DummyLayer, LinearAttentionCacheLayerMixin

_HOLDERS = (Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin, DummyLayer)


def mapped(function: Callable[..., Any], *states: Any, leaf: type = Tensor) -> Any:
    """A copy of the first state, with `function` of the tensors that all have at each place."""
    return _Mapping(function, leaf).visit(*states)


class _Mapping:
    """A recursive closure would be a cycle, and keep every copy alive until the next garbage collection."""

    def __init__(self, function: Callable[..., Any], leaf: type) -> None:
        self._function, self._leaf = function, leaf
        self._copies: dict[int, Any] = {}  # a layer may refer to another

    def visit(self, first: Any, *others: Any) -> Any:
        if isinstance(first, self._leaf):
            return self._function(first, *others)
        if isinstance(first, dict):
            twin = copy.copy(first)
            twin.update({key: self.visit(each, *(x[key] for x in others)) for key, each in first.items()})
            return twin
        if type(first) in (list, tuple):
            return type(first)(self.visit(*each) for each in zip(first, *others, strict=True))
        if not isinstance(first, _HOLDERS):
            return first
        if id(first) not in self._copies:
            self._copies[id(first)] = object.__new__(type(first))
            self._copies[id(first)].__dict__ = self.visit(vars(first), *map(vars, others))
        return self._copies[id(first)]


def tensors(state: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """Each tensor, with the attributes, keys and indices that lead to it."""
    if isinstance(state, Tensor):
        yield path, state
    elif isinstance(state, _HOLDERS):
        yield from tensors(vars(state), path)
    elif isinstance(state, dict | list | tuple):
        for key, each in state.items() if isinstance(state, dict) else enumerate(state):
            yield from tensors(each, (*path, key))


def nbytes(state: Any) -> int:
    """Without counters, which have no axis."""
    return sum(tensor.nbytes for _, tensor in tensors(state) if tensor.ndim)


def hollow(tensor: Tensor) -> Tensor:
    """Zeros of the same shape and type, in the memory of one. A counter stays as it is."""
    return tensor.new_zeros(()).expand(tensor.shape) if tensor.ndim else tensor


def owning(tensor: Tensor) -> Tensor:
    """A view would keep alive all that it is a part of, such as a whole chunk's activations."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
