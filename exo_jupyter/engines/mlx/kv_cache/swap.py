"""Moves the arrays of caches, of whatever kind, to a file and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

from exo_jupyter.engines.mlx.boundary import to_host
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.engines.swap_file import SwapFile


@dataclass(frozen=True)
class _Absent:
    """Holds the place of an array that is in the file."""

    shape: tuple[int, ...]
    dtype: mx.Dtype


def swap_out(caches: Sequence[Cache]) -> SwapFile:
    file = SwapFile()

    def write(array: mx.array) -> _Absent:
        file.write(to_host(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array))
        return _Absent(tuple(array.shape), array.dtype)

    _replace(caches, mx.array, write)
    return file


def swap_in(caches: Sequence[Cache], file: SwapFile) -> None:
    def read(absent: _Absent) -> mx.array:
        name = "uint16" if absent.dtype == mx.bfloat16 else str(absent.dtype).rpartition(".")[2]
        array = mx.array(file.read(absent.shape, np.dtype(name)))
        return array.view(mx.bfloat16) if absent.dtype == mx.bfloat16 else array

    _replace(caches, _Absent, read)


def _replace(caches: Sequence[Cache], kind: type, replace: Callable[[Any], Any]) -> None:
    """One attribute at a time, so that little is ever held twice."""
    for fields in (cache.__dict__ for cache in caches):
        for name in list(fields):
            if any(isinstance(leaf, kind) for _, leaf in tree_flatten([fields[name]])):
                fields[name] = tree_map(lambda x: replace(x) if isinstance(x, kind) else x, fields[name])
