"""One layer's keys and values for one sequence, in buffers that grow by blocks and that forks share."""

import copy
from collections.abc import Sequence
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from exo_jupyter.engines.cache_format import padded
from exo_jupyter.protocol.llm.held_rows import Positions

NO_ROW = -1  # in place of a position, before the rows of a head that has fewer than others
_NONE = np.zeros((1, 0), np.int64)


class Rows:
    """Rows in the order of their positions.

    Attributes:
        kept: The positions of the first rows, if evictions have left gaps: [1 or kv_heads, those rows].
        length: The sequence's length. The rows after `kept` have the positions up to it.
    """

    def __init__(self, stored: Sequence[Tensor], length: int, kept: Positions = _NONE) -> None:
        """`stored` has the encoded keys and values, [1, kv_heads, rows, width]. They are copied."""
        self.length, self.kept = length, kept
        self._buffers = list(stored)
        self._first, self.count = 0, stored[0].shape[2]
        self._capacity = 0  # rows
        self._sharers: WeakSet[Rows] | None = None
        self._row_bytes = sum(each.shape[1] * each.shape[3] * each.dtype.itemsize for each in stored)
        self._move(padded(self.count))

    @property
    def nbytes(self) -> int:
        """For a fork that is shorter than its source, what it takes once they part."""
        return self._capacity * self._row_bytes

    def stored(self, skip: int = 0) -> list[Tensor]:
        """Views of the keys and the values, without the first `skip` rows."""
        return [each.narrow(2, self._first + skip, self.count - skip) for each in self._buffers]

    def positions(self) -> Positions:
        """[1 or kv_heads, rows]"""
        later = np.arange(self.length - self.count + self.kept.shape[1], self.length)
        return np.concatenate([self.kept, np.broadcast_to(later, (len(self.kept), len(later)))], axis=1)

    def before(self, position: int) -> int:
        """How many rows lie before a position in every head."""
        if not self.kept.size:
            return max(0, min(self.count, self.count - self.length + position))
        return int(self.positions().max(axis=0).searchsorted(position))

    def append(self, new: Sequence[Tensor]) -> None:
        tokens = new[0].shape[2]
        due, end = padded(self.count + tokens), self._first + self.count
        if self._is_shared() or end + tokens > self._capacity or self._capacity > due:
            self._move(due)
        for buffer, rows in zip(self._buffers, new, strict=True):
            buffer.narrow(2, self._first + self.count, tokens).copy_(rows)
        self.count += tokens
        self.length += tokens

    def slide(self, first: int) -> None:
        """Forget the rows before a position. Their memory is used again when the buffers are full."""
        gone = self.before(first)
        self._first, self.count, self.kept = self._first + gone, self.count - gone, self.kept[:, gone:]

    def rewind(self, length: int) -> None:
        if length >= self.length:
            return
        if len(self.kept) > 1 and length < self.length - self.count + self.kept.shape[1]:
            self.keep(self.positions() < length, length)
            return
        self.count, self.length = self.before(length), length
        self.kept = self.kept[:, : self.count]
        if self._is_shared():
            self._capacity = min(self._capacity, padded(self.count))
            self._leave_if_unclaimed()
        elif self._capacity > padded(self.count):
            self._move(padded(self.count))

    def keep(self, stays: np.ndarray, length: int) -> None:
        """Hold only the rows that are true in `stays`, which is [1 or kv_heads, rows]."""
        positions, stays = np.broadcast_arrays(self.positions(), stays)
        places, kept = right_aligned(positions, stays & (positions != NO_ROW))
        stored = [taken(each, places) for each in self.stored()]
        self.release()
        Rows.__init__(self, stored, length, kept)

    def fork(self) -> "Rows":
        self._sharers = self._sharers or WeakSet([self])
        twin = copy.copy(self)
        self._sharers.add(twin)
        return twin

    def release(self) -> None:
        """Stop sharing the buffers. Only `_move` may follow."""
        if self._sharers is not None:
            self._sharers.discard(self)
            self._leave_if_unclaimed()
            self._sharers = None

    def _is_shared(self) -> bool:
        return self._sharers is not None and len(self._sharers) > 1

    def _leave_if_unclaimed(self) -> None:
        """Short forks must not keep alive the buffers of a long source that nobody counts any more."""
        sharers = list(self._sharers or ())
        if all(each._capacity < self._buffers[0].shape[2] for each in sharers):  # noqa: SLF001
            for each in sharers:
                each._sharers = None  # noqa: SLF001
                each._move(each._capacity)  # noqa: SLF001

    def _move(self, capacity: int) -> None:
        buffers = [each.new_empty((*each.shape[:2], capacity, each.shape[3])) for each in self._buffers]
        for buffer, rows in zip(buffers, self.stored(), strict=True):
            buffer[:, :, : self.count] = rows
        self.release()
        self._buffers, self._first, self._capacity = buffers, 0, capacity


def right_aligned(positions: Positions, stays: np.ndarray) -> tuple[Positions, Positions]:
    """The places of each head's rows that stay, and their positions. A short head begins with NO_ROW."""
    most = int(stays.sum(axis=1).max())
    places = np.argsort(stays, axis=1, kind="stable")[:, stays.shape[1] - most :]
    is_row = np.take_along_axis(stays, places, 1)
    return np.where(is_row, places, NO_ROW), np.where(
        is_row, np.take_along_axis(positions, places, 1), NO_ROW
    )


def taken(rows: Tensor, places: Positions) -> Tensor:
    """Copy rows of [1, heads, rows, width]. `places` is [1 or heads, wanted], and NO_ROW gives zeros."""
    heads = torch.arange(rows.shape[1], device=rows.device)[:, None]
    wanted = torch.as_tensor(np.ascontiguousarray(places), device=rows.device)
    return rows[:, heads, wanted].masked_fill_((wanted == NO_ROW)[..., None], 0)
