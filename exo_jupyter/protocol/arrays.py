"""Arrays on the wire."""

from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.wire import Record

Floats = NDArray[np.float32]


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works it out in Python each time, which would be a good part of a hop between ranks."""
    return dtype.name


class Tensor(Record, frozen=True):
    """An array in C order. `dtype` is a NumPy name, or "bfloat16"."""

    dtype: str
    shape: tuple[int, ...]
    data: memoryview  # flat bytes; a decoded one is a view of its message, and need not be aligned

    @classmethod
    def of(cls, array: NDArray[Any], dtype: str | None = None) -> Self:
        """Wrap `array`. For bfloat16, which NumPy lacks, pass its bits as uint16 and name the dtype."""
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return cls(dtype or _name_of(array.dtype), array.shape, flat.data)

    def raw(self) -> NDArray[Any]:
        """A view of the data as it was sent: bfloat16 comes as its bits, in uint16."""
        dtype = "uint16" if self.dtype == "bfloat16" else self.dtype
        return np.frombuffer(self.data, dtype).reshape(self.shape)

    def floats(self) -> Floats:
        """A float32 copy."""
        if self.dtype == "bfloat16":
            return (self.raw().astype(np.uint32) << 16).view(np.float32)
        return self.raw().astype(np.float32)


class Boundary(Record, frozen=True):
    """What one layer hands to the next, for one sequence.

    With `layout` None it is a single hidden state, [1, tokens, hidden] for the families that both
    engines run, in any float type. Otherwise `layout` tells the mlx engine how the tensors nest.
    """

    tensors: tuple[Tensor, ...]
    layout: Any = None
