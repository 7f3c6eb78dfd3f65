"""Arrays on the wire, and those that users give."""

import sys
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


def from_framework(value: Any) -> Any:
    """A tensor of PyTorch or MLX as a NumPy array, whatever its type and device. Anything else as it is."""
    torch, mx = sys.modules.get("torch"), sys.modules.get("mlx.core")
    if torch and isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    if mx and isinstance(value, mx.array):
        return np.array(value.astype(mx.float32) if value.dtype == mx.bfloat16 else value)
    if (torch or mx) and isinstance(value, list | tuple) and value and hasattr(value[0], "dtype"):
        return [from_framework(each) for each in value]
    return value


def input_for(function: object, values: Floats) -> Any:
    """`values` as a tensor for a module of PyTorch or MLX, or for its method. Others get them as they are."""
    owner, torch, layers = getattr(function, "__self__", function), *map(sys.modules.get, ("torch", "mlx.nn"))
    if torch and isinstance(owner, torch.nn.Module):
        tensor = torch.from_numpy(values)
        return tensor.to(next((each for each in owner.parameters() if each.is_floating_point()), tensor))
    return sys.modules["mlx.core"].array(values) if layers and isinstance(owner, layers.Module) else values


def array_of(value: object) -> NDArray[Any] | None:
    """Real numbers, from any array library or from lists. None for anything else."""
    try:
        array = np.asarray(from_framework(value))
    except (TypeError, ValueError, RuntimeError):
        return None
    # JAX's and ml_dtypes' bfloat16 is of no kind that NumPy knows.
    is_narrow = array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32) if is_narrow else array if array.dtype.kind in "biuf" else None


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

    With `layout` None it is a single hidden state, in any float type: [1, tokens, hidden] wherever
    another engine may take over. Otherwise `layout` tells the same engine how the tensors nest.
    """

    tensors: tuple[Tensor, ...]
    layout: Any = None
