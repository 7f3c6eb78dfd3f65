"""Copies, joins and inspects transformers' cache objects, of whatever class, by the tensors within them."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DummyLayer, LinearAttentionCacheLayerMixin

_HOLDERS = (Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin, DummyLayer)


def mapped(function: Callable[..., Any], *states: Any, leaf: type = Tensor) -> Any:
    """A copy of the first state, with `function` of the tensors that all have at each place."""
    copies: dict[int, Any] = {}  # a layer may refer to another

    def visit(first: Any, *others: Any) -> Any:
        if isinstance(first, leaf):
            return function(first, *others)
        if isinstance(first, dict):
            twin = copy.copy(first)
            twin.update({key: visit(each, *(other[key] for other in others)) for key, each in first.items()})
            return twin
        if type(first) in (list, tuple):
            return type(first)(visit(*each) for each in zip(first, *others, strict=True))
        if isinstance(first, _HOLDERS):
            if id(first) not in copies:
                copies[id(first)] = object.__new__(type(first))
                copies[id(first)].__dict__ = visit(vars(first), *map(vars, others))
            return copies[id(first)]
        return first

    return visit(*states)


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


def owning(tensor: Tensor) -> Tensor:
    """A view would keep alive all that it is a part of, such as a whole chunk's activations."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
