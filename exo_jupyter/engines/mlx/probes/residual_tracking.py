"""Follows the residual stream through one call of a layer, by watching what is added to it."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import copy
from functools import cache
from typing import Any

import mlx.core as mx

from exo_jupyter.engines.mlx.graph import operations
from exo_jupyter.engines.mlx.probes.operators import Compiled, operators_intercepted

# (n,) is the n-th thing added to the stream. If that is itself a sum, (n, 0) and (n, 1) are its two terms.
Term = tuple[int, ...]


class ResidualStream:
    """Passes each term that is added to the stream through `edit`, and each new state through `edit_state`.

    Attributes:
        states: The stream as the layer was given it, and after each addition. `edit_state` is told the index.
    """

    def __init__(
        self,
        start: mx.array,
        edit: Callable[[Term, mx.array], mx.array],
        edit_state: Callable[[int, mx.array], mx.array] = lambda _, state: state,
    ) -> None:
        self.states = [copy(start)]
        self._current: mx.array | None = start  # recognised by the identity of its Python handle
        self._edit, self._edit_state = edit, edit_state
        self._sums: dict[int, tuple[mx.array, mx.array, mx.array]] = {}  # by id: a sum, and its terms
        self._add = mx.array.__add__

    def followed(self, layer: Any) -> AbstractContextManager[None]:
        """Enter it before any other interception of operators, so that it can tell which are compiled."""
        return operators_intercepted(["__add__", "__iadd__"], self._call, layer)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 2 or not all(map(self._fits, args)):
            return function(*args, **kwargs)
        if any(arg is self._current for arg in args):
            return self._add_to_stream(function, *args)
        terms = copy(args[0]), copy(args[1])
        result = function(*args)
        if not isinstance(function, Compiled):
            self._sums[id(result)] = (result, *terms)
        return result

    def _fits(self, value: Any) -> bool:
        return isinstance(value, mx.array) and value.shape == self.states[0].shape

    def _add_to_stream(self, function: Callable[..., Any], left: mx.array, right: mx.array) -> Any:
        stream, self._current = self._current, None  # what `function` does inside is not another addition
        if isinstance(function, Compiled) and not _only_adds(function):
            self._current = stream
            return function(left, right)
        result = (
            function(left, self._edited(right)) if left is stream else function(self._edited(left), right)
        )
        self._current = result = self._edit_state(len(self.states), result)
        self.states.append(copy(result))
        return result

    def _edited(self, addend: mx.array) -> mx.array:
        number = len(self.states) - 1
        if id(addend) in self._sums:
            _, first, second = self._sums[id(addend)]
            edited = self._edit((number, 0), first), self._edit((number, 1), second)
            if edited[0] is not first or edited[1] is not second:
                addend = self._add(*edited)
        return self._edit((number,), addend)


@cache
def _only_adds(function: Callable[..., Any]) -> bool:
    """Gemma 3 adds by a compiled function, which in float16 also clips."""
    result = function(mx.array([[[1.0]]]), mx.array([[[2.0]]]))
    if not isinstance(result, mx.array):
        return False
    return re.sub("Compiled|Broadcast", "", "".join(operations(result))) == "Add"
