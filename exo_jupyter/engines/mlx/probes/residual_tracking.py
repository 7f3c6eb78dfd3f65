"""Follows the residual stream through one call of a layer, by watching what is added to it."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cache
from typing import Any
from unittest import mock

import mlx.core as mx

from exo_jupyter.engines.mlx.graph import operations

# (n,) is the n-th thing added to the stream. If that is itself a sum, (n, 0) and (n, 1) are its two terms.
Term = tuple[int, ...]

_Compiled = type(mx.compile(abs))


class ResidualStream:
    """Passes each term that is added to the stream through `edit`.

    Attributes:
        states: The stream as the layer was given it, and after each addition.
    """

    def __init__(self, start: mx.array, edit: Callable[[Term, mx.array], mx.array]) -> None:
        self.states = [copy(start)]
        self._current: mx.array | None = start  # recognised by the identity of its Python handle
        self._edit = edit
        self._sums: dict[int, tuple[mx.array, mx.array, mx.array]] = {}  # by id: a sum, and its terms
        self._add = mx.array.__add__

    @contextmanager
    def followed(self, layer: Any) -> Iterator[None]:
        # A hooked layer's class was made elsewhere, so go by all of its bases.
        modules = {sys.modules[kind.__module__] for kind in type(layer).__mro__}
        places: list[tuple[Any, str]] = [(mx.array, "__add__"), (mx.array, "__iadd__")]
        for module in modules:
            places += [(module, name) for name, value in vars(module).items() if isinstance(value, _Compiled)]
        with ExitStack() as stack:
            for owner, name in places:
                stack.enter_context(mock.patch.object(owner, name, self._watched(getattr(owner, name))))
            yield

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != 2 or not all(map(self._fits, args)):
                return function(*args, **kwargs)
            if any(arg is self._current for arg in args):
                return self._add_to_stream(function, *args)
            terms = copy(args[0]), copy(args[1])
            result = function(*args)
            if not isinstance(function, _Compiled):
                self._sums[id(result)] = (result, *terms)
            return result

        return call

    def _fits(self, value: Any) -> bool:
        return isinstance(value, mx.array) and value.shape == self.states[0].shape

    def _add_to_stream(self, function: Callable[..., Any], left: mx.array, right: mx.array) -> Any:
        stream, self._current = self._current, None  # what `function` does inside is not another addition
        if isinstance(function, _Compiled) and not _only_adds(function):
            self._current = stream
            return function(left, right)
        result = (
            function(left, self._edited(right)) if left is stream else function(self._edited(left), right)
        )
        self._current = result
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
