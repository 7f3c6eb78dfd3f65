"""Writes a value as text for a model to read, with nothing left out.

`str` of a large array or table keeps only its corners, and a model would answer as if that were all.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from exo_jupyter.protocol.errors import RequestError

_PANDAS_LIMITS = ("max_rows", "max_columns", "max_colwidth", "max_seq_items")
_ELLIPSES = ("...", "…")


def unabridged(value: object, most_entries: int) -> str:
    """The whole text of `value`.

    Raises RequestError, with a clause, before it spends minutes on a text that could not be used.
    """
    arrays = list(_arrays_in(value, set()))
    if (entries := sum(math.prod(array.shape) for array in arrays)) > most_entries:
        raise RequestError(f"it has {entries:,} entries, and there is room for at most {most_entries:,}")
    with np.printoptions(threshold=sys.maxsize), _pandas_in_full():
        for array in filter(_is_abridged, arrays):
            if array is value and hasattr(array, "tolist"):
                return str(array.tolist())
            raise RequestError(f"a {type(array).__name__} leaves entries out of its text")
        return str(value)


def _arrays_in(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        if id(value) not in seen:
            seen.add(id(value))
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from _arrays_in(item, seen)
    elif isinstance(shape := getattr(value, "shape", None), tuple) and all(
        isinstance(size, int) for size in shape
    ):
        yield value


def _is_abridged(array: Any) -> bool:
    """Whether its text leaves entries out. Other libraries have no common switch, but mark that alike."""
    if isinstance(array, np.ndarray | np.generic):
        return False
    if type(array).__name__ == "Categorical":  # alone in pandas, it follows no option
        return len(array) > 10
    packages = {each.__module__.partition(".")[0] for each in type(array).__mro__}
    return "pandas" not in packages and any(map(str(array).__contains__, _ELLIPSES))


def _pandas_in_full() -> contextlib.AbstractContextManager[object]:
    if not (pandas := sys.modules.get("pandas")):
        return contextlib.nullcontext()
    options: dict[str, object] = {f"display.{name}": None for name in _PANDAS_LIMITS}
    options |= {"display.expand_frame_repr": False}  # a wide table would be folded into blocks of columns
    context: contextlib.AbstractContextManager[object] = pandas.option_context(*sum(options.items(), ()))
    return context
