"""Calls a function of tinygrad tensors on NumPy arrays, and compiles it for only a few shapes."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from exo_jupyter.protocol.arrays import Floats

# tinygrad takes its settings from the environment as it is imported.
os.environ.update(
    DEV="CPU",  # its search for a GPU may claim the device, and download firmware
    CACHELEVEL="0",  # it would unpickle kernels from a file in ~/.cache
    PARALLEL="0",  # it would compile in a pool of processes, one for each core
    CC="clang",  # conda names gcc here, which does not take its flags
    **dict.fromkeys(("DEBUG", "IMAGE", "PROFILE", "VIZ"), "0"),  # other programs put words in these
)
from tinygrad import Tensor as Tensor
from tinygrad import TinyJit, dtypes

Weights = Mapping[str, "SharedArray"]
_LOCK = threading.Lock()  # tinygrad records a function's kernels in global state


class SharedArray:
    """One piece of memory, as a NumPy array and as a tensor. The array owns it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.array = np.zeros(shape, np.float32)
        self.tensor = Tensor.from_blob(self.array.ctypes.data, shape, dtype=dtypes.float32, device="CPU")


class Jit:
    """Runs `function(weights, *inputs)`, which returns tensors that have a row for each of its first input's.

    A kernel serves one shape, and takes a good part of a second to compile. So inputs are padded with rows of
    zeros, to sizes that the caller chooses. The weights are inputs too, so that all layers share the kernels.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self._function = function
        self._compiled: dict[tuple[int, ...], tuple[Any, list[SharedArray]]] = {}

    def __call__(self, weights: Weights, *inputs: Floats, rows: tuple[int, ...]) -> list[Floats]:
        """`rows` has the padded length of each input. The results are copies, without padding."""
        with _LOCK:
            if rows not in self._compiled:
                shapes = [(count, *each.shape[1:]) for count, each in zip(rows, inputs, strict=True)]
                self._compiled[rows] = TinyJit(self._laid_out), list(map(SharedArray, shapes))
            function, buffers = self._compiled[rows]
            for buffer, values in zip(buffers, inputs, strict=True):
                buffer.array[: len(values)] = values
                buffer.array[len(values) :] = 0  # a NaN that another sequence left would pass any mask
            tensors = {name: each.tensor for name, each in weights.items()}
            results = function(tensors, *(buffer.tensor for buffer in buffers))
            return [result.numpy()[: len(inputs[0])] for result in results]

    def _laid_out(self, *arguments: Any) -> list[Tensor]:
        """Reading a result that is only a view would take longer than computing it."""
        return [result.contiguous() for result in self._function(*arguments)]
