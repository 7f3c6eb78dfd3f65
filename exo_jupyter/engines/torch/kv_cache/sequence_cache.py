"""All that one shard holds for one sequence."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exo_jupyter.engines.swap_file import SwapFile
from exo_jupyter.engines.torch.kv_cache import states
from exo_jupyter.engines.torch.kv_cache.rows import Rows
from exo_jupyter.protocol.llm.held_rows import HeldRows


@dataclass(frozen=True)
class _Absent:
    """Holds the place of a tensor that is in the swap file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass
class SequenceCache:
    """Rows and states by slot. A slot has neither until it has run.

    Attributes:
        states: transformers' own objects, without the keys and values that `rows` has. A call of the model
            works on copies, so forks share these, and a call that fails leaves them as they were.
        held_rows: What evictions have left, in the whole model.
    """

    length: int = 0
    rows: dict[int, Rows] = field(default_factory=dict)
    states: dict[int, Any] = field(default_factory=dict)
    held_rows: HeldRows = field(default_factory=HeldRows)
    _swapped: tuple[SwapFile, Any] | None = None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.rows.values()) + states.nbytes(self.states)

    @property
    def has_gaps(self) -> bool:
        return self.held_rows.unbroken > 0

    def fork(self) -> "SequenceCache":
        rows = {index: each.fork() for index, each in self.rows.items()}
        return SequenceCache(self.length, rows, dict(self.states), self.held_rows)

    def rewind(self, length: int) -> None:
        """After a failure, some rows are ahead of `self.length`."""
        if not 0 <= length <= self.length:
            raise ValueError(f"A sequence of {self.length} tokens cannot be shortened to {length}.")
        if length < self.length and self.states:
            raise ValueError("A recurrent state, or a cache of the model's own kind, cannot be shortened.")
        self.length, self.held_rows = length, self.held_rows.cut(length)
        for rows in self.rows.values():
            rows.rewind(length)

    def release(self) -> None:
        while self.rows:
            self.rows.popitem()[1].release()
        self.states = {}

    def swap_out(self) -> None:
        if self._swapped:
            return
        file = SwapFile()

        def write(tensor: Tensor) -> _Absent:
            file.write(tensor.flatten().cpu().contiguous().view(torch.uint8).numpy())
            return _Absent(tuple(tensor.shape), tensor.dtype, tensor.device)

        rows = {index: (each.stored(), each.length, each.kept) for index, each in self.rows.items()}
        self._swapped = file, states.mapped(write, (rows, self.states))
        self.release()

    def swap_in(self) -> None:
        if not self._swapped:
            return
        file, (rows, absent_states) = self._swapped

        def read(absent: _Absent) -> Tensor:
            tensor = torch.empty(absent.shape, dtype=absent.dtype)
            data = file.read((tensor.nbytes,), np.dtype(np.uint8))
            tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
            return tensor.to(absent.device)

        self.rows = {index: Rows(*states.mapped(read, each, leaf=_Absent)) for index, each in rows.items()}
        self.states, self._swapped = states.mapped(read, absent_states, leaf=_Absent), None
