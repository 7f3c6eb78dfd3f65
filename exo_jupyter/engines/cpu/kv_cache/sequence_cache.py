"""The KV cache of one sequence: which positions each head holds, and in which of the pool's blocks."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cpu.kv_cache.block_pool import BlockPool
from exo_jupyter.engines.cpu.kv_cache.slots import Counts, HeadGrid, Slots
from exo_jupyter.engines.cpu.records import BLOCK, HeadCache, address, dtype_of
from exo_jupyter.engines.swap_file import SwapFile
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.held_rows import HeadMask, HeldRows, Positions

_ALL = slice(None)
_SWAP_BYTES = 2**22  # at a time, since memory is short


class SequenceCache:
    """One sequence's block table for a shard, whose layers are counted from its first.

    Forks share blocks, and each takes a copy before it writes to one. It must be released.

    Attributes:
        length: The number of tokens that the sequence has run.
        records: A HeadCache for each layer and head.
    """

    def __init__(self, pool: BlockPool, slots: Slots, length: int = 0) -> None:
        self._pool, self.slots, self.length = pool, slots, length
        self._window = max(slots.grid.windows)
        self._reach = 0  # up to this length, new rows fall into blocks that are its own
        self._trimmed_at = length  # the rows that were out of the window at this length are gone
        self._swap_file: SwapFile | None = None
        self._swapped: list[NDArray[np.intp]] = []  # places in the flat table, for each array in that file
        self._set_table(np.zeros((*slots.grid.shape, 0), np.int32))

    @classmethod
    def holding(
        cls, pool: BlockPool, grid: HeadGrid, length: int, positions: Sequence[int], heads: HeadMask | None
    ) -> "SequenceCache":
        """A new cache with room for the rows of `positions`, which are yet to be written."""
        held = HeldRows.of(_checked(grid, positions, heads, length), length, heads)
        cache = cls(pool, slots := Slots(grid, held), length)
        cache._own(slots.oldest(length), slots.before(length))
        return cache

    @property
    def nbytes(self) -> int:
        return int(np.count_nonzero(self._table)) * self._pool.block_bytes

    @property
    def is_swapped(self) -> bool:
        return self._swap_file is not None

    def release(self) -> None:
        self._pool.release(self._table)
        self._table[:] = 0

    def reserve(self, tokens: int) -> None:
        """Make room for more tokens."""
        if self.length + tokens <= self._reach:
            return
        if 0 < self._window < self.length:
            self._trim()
        begin = self.slots.before(self.length)
        self._own(begin, end := begin + tokens)
        self._reach = self.length + tokens + int((-end % BLOCK).min())

    def own_layer(self, index: int) -> None:
        """Make all that a layer holds safe to write."""
        self._own(self.slots.oldest(self.length), self.slots.before(self.length), slice(index, index + 1))

    def fork(self, length: int) -> "SequenceCache":
        self._check_rewind(length)
        other = SequenceCache(self._pool, slots := self.slots.cut(length), length)
        begin, end = slots.oldest(length), slots.before(length)
        table = self._table * _covering(begin, end, range(self._table.shape[2]))
        other._set_table(table[..., : end.max() // BLOCK + 1].copy())
        self._pool.share(other._table)
        self._reach = 0
        return other

    def rewind(self, length: int) -> None:
        self._check_rewind(length)
        if (slots := self.slots.cut(length)) is not self.slots:
            self.slots = slots
            self._set_table(self._table)
        self.length = length
        self._trim()

    def evict(
        self, positions: Sequence[int], heads: HeadMask | None, close_gaps: Callable[[range, int], None]
    ) -> None:
        """Drop the rows of these positions. If it raises MemoryError, the cache can only be released.

        `close_gaps(indices, records)` moves these layers' rows from the slots that those records gave them.
        """
        old, length = self.slots, self.length
        evicted = _checked(old.grid, positions, heads, length)
        self.slots = Slots(old.grid, old.held.without(evicted, heads, length))
        old_records = self.records
        self._set_table(self._table)
        oldest, end = self.slots.oldest(length), self.slots.before(length)
        changed = np.maximum(old.first_of(evicted, heads, length), oldest)
        # A window's rows may move to other blocks than they came from, so it takes one layer at a time.
        step = 1 if 0 < self._window < length else len(end)
        for first in range(0, len(end), step):
            layers = slice(first, first + step)
            self._own(changed, end, layers)
            close_gaps(range(first, first + step), address(old_records))
            self._keep(oldest, end, layers)
        self._reach, self._trimmed_at = 0, length

    def swap_out(self, keep: int) -> None:
        self._trim()
        self._swap_file = file = self._swap_file or SwapFile()
        is_full = np.array(self.slots.grid.windows)[:, None] == 0
        staying = self.slots.before(min(keep, self.length)) // BLOCK * is_full
        places = np.flatnonzero(self._table * (np.arange(self._table.shape[2]) >= staying[..., None]))
        table, step = self._table.reshape(-1), max(1, _SWAP_BYTES // self._pool.block_bytes)
        for begin in range(0, len(places), step):
            some = places[begin : begin + step]
            file.write(self._pool.read(table[some]))
            self._swapped.append(some)
            self._pool.release(table[some])
            table[some] = 0

    def swap_in(self) -> None:
        if file := self._swap_file:
            for places in self._swapped:
                contents = file.read((len(places), self._pool.block_bytes), np.dtype(np.uint8))
                self._table.reshape(-1)[places] = self._pool.add(contents)
        self._swap_file, self._swapped = None, []

    def require(self, length: int) -> None:
        """Refuse unless every layer still has the rows that were in its window at `length`."""
        if 0 < self._window < self._trimmed_at and length < self._trimmed_at:
            raise RequestError(
                f"The rows before position {length} have left this model's sliding window of "
                f"{self._window} tokens. Run the tokens again in a new cache."
            )

    def _check_rewind(self, length: int) -> None:
        if not 0 < length <= self.length:
            raise RequestError(f"A cache of {self.length} tokens cannot go back to a length of {length}.")
        self.require(length)

    def _own(self, begin: Counts, end: Counts, layers: slice = _ALL) -> None:
        """Give the slots from `begin` to `end` blocks that no other sequence uses."""
        begin, end = begin[layers], end[layers]
        columns = range(begin.min() // BLOCK, -(-end.max() // BLOCK))
        if (lacking := columns.stop - self._table.shape[2]) > 0:
            self._set_table(np.pad(self._table, ((0, 0), (0, 0), (0, lacking + columns.stop // 4))))
        part, wanted = self._table[layers, :, columns.start : columns.stop], _covering(begin, end, columns)
        part[wanted] = self._pool.own(part[wanted])

    def _keep(self, begin: Counts, end: Counts, layers: slice = _ALL) -> None:
        """Release the blocks that have none of the slots from `begin` to `end`."""
        part = self._table[layers]
        unwanted = ~_covering(begin[layers], end[layers], range(part.shape[2]))
        self._pool.release(part[unwanted])
        part[unwanted] = 0

    def _trim(self) -> None:
        self._keep(self.slots.oldest(self.length), self.slots.before(self.length))
        self._reach, self._trimmed_at = 0, self.length

    def _set_table(self, table: NDArray[np.int32]) -> None:
        """`table` is [layers, kv_heads, columns], with the block of each BLOCK slots, or 0."""
        slots, shape = self.slots, table.shape[:2]
        records = np.empty(shape, dtype_of(HeadCache))
        records["blocks"] = address(table) + np.arange(records.size).reshape(shape) * table[0, 0].nbytes
        records["kept"] = address(slots.kept) + slots.starts * slots.kept.itemsize
        records["n_kept"], records["unbroken"] = slots.counts, slots.held.unbroken
        self._table, self.records, self.records_address = table, records, address(records)


def _covering(begin: Counts, end: Counts, columns: range) -> NDArray[np.bool_]:
    """[layers, kv_heads, columns]: where a table has any of the slots from `begin` to `end`."""
    edges = np.arange(columns.start, columns.stop) * BLOCK
    return np.maximum(edges, begin[..., None]) < np.minimum(edges + BLOCK, end[..., None])


def _checked(grid: HeadGrid, positions: Sequence[int], heads: HeadMask | None, length: int) -> Positions:
    array = np.array(positions, np.int64)
    if (np.diff(array, prepend=-1, append=length) < 1).any():
        raise RequestError(f"Positions in this cache must ascend, and lie from 0 to {length - 1}.")
    shape = (*grid.whole, len(array))
    if heads is not None and (heads.dtype != np.bool_ or heads.shape != shape):
        raise RequestError(f"A mask of heads must be bool {shape}, not {heads.dtype} {heads.shape}.")
    return array
