"""Keeps the public classes' members to those that are documented, and gives the package a way behind them."""

from typing import Generic, TypeVar

Inner = TypeVar("Inner")


class Facade(Generic[Inner]):
    """A public object that stands before an internal one, which has ordinary attributes."""

    _inner: Inner


def inner(facade: Facade[Inner]) -> Inner:
    return facade._inner  # noqa: SLF001 (the one way behind a facade)
