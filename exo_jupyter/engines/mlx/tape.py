"""Carries gradients across work that is done outside MLX: a BLAS product, an all-reduce, an edit.

MLX takes what comes back from NumPy for a constant, so such work would cut a gradient without an error.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest import mock

import mlx.core as mx

Operation = Callable[[mx.array], mx.array]

_INDEX_FUNCTIONS = ("argmax", "argmin", "argpartition", "argsort")


@dataclass
class _Tape:
    """Each operation on it takes the `link` of the one before, and leaves its own.

    So the backward pass meets every one, in exactly the reverse order. That keeps the ranks of a tensor split
    in step, and reaches sites that depend on no input.
    """

    link: mx.array
    is_reversing: bool = False


_tape: ContextVar[_Tape | None] = ContextVar("tape", default=None)


def on_host(x: mx.array, forward: Operation, backward: Operation) -> mx.array:
    """`forward(x)`. Within `pull_back`, `backward` later turns the result's gradient into that of `x`."""
    if (tape := _tape.get()) is None:
        return forward(x)

    def reverse(_: Any, gradients: Sequence[mx.array], __: Any) -> tuple[mx.array, mx.array]:
        return backward(gradients[0]).astype(x.dtype), mx.zeros(())

    operation = mx.custom_function(lambda x, _: (forward(x), mx.zeros(())))
    operation.vjp(reverse)
    result: mx.array
    result, tape.link = operation(x, tape.link)
    return result


def is_reversing() -> bool:
    """Whether a backward pass is under way."""
    tape = _tape.get()
    return tape is not None and tape.is_reversing


def pull_back(
    function: Callable[[list[mx.array]], list[mx.array]],
    inputs: Sequence[mx.array],
    gradients: Sequence[mx.array] | None,
) -> list[mx.array]:
    """The gradients by `inputs`, from those by the results of `function`. None stands for zeros."""

    def recorded(link: mx.array, *given: mx.array) -> mx.array:
        tape.link = link
        with _constant_indices():
            results = function(list(given))
        tape.is_reversing = True
        pairs = zip(results, gradients, strict=True) if gradients else ()
        return sum(((result * gradient).sum() for result, gradient in pairs), tape.link)

    tape = _Tape(mx.zeros(()))
    begun = _tape.set(tape)
    try:
        _, (_, *found) = mx.vjp(recorded, [tape.link, *inputs], [mx.ones(())])
    finally:
        _tape.reset(begun)
    return list(found)


@contextmanager
def _constant_indices() -> Iterator[None]:
    """MLX refuses to gather by indices that depend on an input, and not every model says that they do not."""

    def constant(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
        return lambda *args, **kwargs: mx.stop_gradient(function(*args, **kwargs))

    with ExitStack() as stack:
        for name in _INDEX_FUNCTIONS:
            stack.enter_context(mock.patch.object(mx, name, constant(getattr(mx, name))))
        yield
