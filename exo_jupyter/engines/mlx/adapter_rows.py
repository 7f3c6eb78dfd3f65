"""Which LoRA adapter each row has, in the pass that is under way."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

# A name, or None, for each of so many equal shares of a matrix's rows. It is empty if no row has an adapter.
RowAdapters = tuple[str | None, ...]

# The passes of a batch take turns, each in a context of its own.
_rows: ContextVar[RowAdapters] = ContextVar("adapters", default=())


def row_adapters() -> RowAdapters:
    return _rows.get()


@contextmanager
def adapted(names: Sequence[str | None]) -> Iterator[None]:
    """For one call of the model, whose sequences have these adapters."""
    distinct = set(names)
    begun = _rows.set(() if distinct <= {None} else tuple(names if len(distinct) > 1 else distinct))
    try:
        yield
    finally:
        _rows.reset(begun)


def each_row(adapters: RowAdapters, rows: int) -> list[str | None]:
    shares = adapters or (None,)
    return [name for name in shares for _ in range(rows // len(shares))]
