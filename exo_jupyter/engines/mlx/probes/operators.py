"""Intercepts the arithmetic that a layer's code does outside its modules."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import mlx.core as mx

Compiled = type(mx.compile(abs))


@contextmanager
def operators_intercepted(
    names: Sequence[str], function: Callable[..., Any], layer: Any = None
) -> Iterator[None]:
    """Send calls of these methods of arrays to `function`, which is first given the original.

    The same goes for the compiled functions beside the class of `layer`, whose own arithmetic is not run
    again once they are compiled.
    """
    places: list[tuple[Any, str]] = [(mx.array, name) for name in names]
    # A hooked layer's class was made elsewhere, so go by all of its bases.
    for module in {sys.modules[kind.__module__] for kind in type(layer).__mro__}:
        places += [(module, name) for name in _compiled_in(module)]
    with ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(mock.patch.object(owner, name, _given(getattr(owner, name), function)))
        yield


@cache
def _compiled_in(module: Any) -> list[str]:
    """Remembered, since an intercepted function no longer looks compiled."""
    return [name for name, value in vars(module).items() if isinstance(value, Compiled)]


def _given(original: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike a `partial`, it binds as a method."""
    return lambda *args, **kwargs: function(original, *args, **kwargs)
