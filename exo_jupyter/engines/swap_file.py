"""Keeps the rows of a preempted sequence on the disk."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.errors import RequestError, cause_of
from exo_jupyter.protocol.files import own_cache


class SwapFile:
    """A nameless file, which nobody else can read and no crash leaves behind. Arrays return in order."""

    def __init__(self) -> None:
        with _explained():
            own_cache().mkdir(parents=True, exist_ok=True)  # /tmp may be memory, which is what is short
            self._file = tempfile.TemporaryFile(dir=own_cache())  # noqa: SIM115
        self._read = 0  # bytes

    def write(self, array: NDArray[Any]) -> None:
        with _explained():
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._file.flush()

    def read(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The next array, once all have been written."""
        array = np.empty(shape, dtype)
        with _explained():
            self._file.seek(self._read)
            self._read += self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def __del__(self) -> None:
        if file := getattr(self, "_file", None):
            file.raw.close()  # a full disk would refuse the buffer once more


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(
            f"Memory ran out, and this request's cache could not be set aside in {own_cache()} "
            f"({cause_of(error)}). Make room there, or run fewer requests at once."
        ) from None
