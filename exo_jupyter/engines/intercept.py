"""Intercepts calls of a model's modules, without changing their code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

Model = Any  # a whole model of mlx-lm's or of transformers'. mlx-lm's share no base class beyond nn.Module


def override(target: Any, method: str, function: Callable[..., Any]) -> None:
    """Replace a special method of one object, by giving it a subclass of its own.

    A wrapper would have to be put in the model's list of layers, wherever that is, and would hide the
    attributes, parameter names and class that the model's loop looks at.
    """
    base = type(target)
    object.__setattr__(
        target, "__class__", type(base.__name__, (base,), {method: function, "__module__": base.__module__})
    )


def has_method_of(target: Any, kinds: Sequence[type], method: str) -> bool:
    """Whether it has that method of one of `kinds`. A subclass with its own may compute anything."""
    return any(getattr(type(target), method, None) is getattr(kind, method) for kind in kinds)


def restore(target: Any) -> None:
    """Undo the latest `override`."""
    object.__setattr__(target, "__class__", type(target).__base__)


def wrap(module: Any, function: Callable[..., Any], method: str = "__call__") -> None:
    """Sends calls of `module` to `function`, which is first given the original method and the module."""
    original = getattr(type(module), method)
    override(module, method, lambda *args, **kwargs: function(original, *args, **kwargs))


@contextmanager
def overridden(module: Any, function: Callable[..., Any], method: str = "__call__") -> Iterator[None]:
    """`wrap`, for the time of a `with` block."""
    wrap(module, function, method)
    try:
        yield
    finally:
        restore(module)


@contextmanager
def calls_intercepted(modules: Sequence[Any], function: Callable[..., Any]) -> Iterator[None]:
    """As `overridden`, for calls with an argument by position. Patching by class is quicker for many."""
    wanted = set(map(id, modules))

    def intercepted(kind: type) -> Callable[..., Any]:
        original = kind.__call__

        def call(this: Any, /, *args: Any, **kwargs: Any) -> Any:
            if args and type(this) is kind and id(this) in wanted:
                return function(original, this, *args, **kwargs)
            return original(this, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for kind in {type(module) for module in modules if callable(module)}:
            stack.enter_context(mock.patch.object(kind, "__call__", intercepted(kind)))
        yield


def first_argument(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Callable[[Any], Any]]:
    """A call's first argument, even if it is given by name, and that call with another in its place."""
    if args:
        return args[0], lambda first: function(first, *args[1:], **kwargs)
    name = next(iter(kwargs))
    return kwargs[name], lambda first: function(**kwargs | {name: first})
