"""The blocks that hold all of an engine's keys and values, and how many sequences use each."""

import contextlib
import mmap
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cpu.records import address, padded

Blocks = NDArray[np.int32]  # their numbers. Block 0 is never handed out, and stands for none
_HUGE_PAGE = 2 * 2**20


class _Mapping:
    """Memory for one half of each block. It grows without being copied, and takes room only where written."""

    def __init__(self, size: int) -> None:
        self.size = size  # bytes of one block
        self._memory = mmap.mmap(-1, _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.grow(1)

    def grow(self, count: int) -> None:
        size = max(len(self._memory), padded(count * self.size, _HUGE_PAGE))
        try:
            self._memory.resize(size)
        except OSError as error:
            raise MemoryError(f"There is no room for caches of {2 * size / 1e6:.0f} MB.") from error
        # The array does not pin the mapping, so no view of it may outlive the next call.
        self.bytes: NDArray[np.uint8] = np.ndarray((size // self.size, self.size), np.uint8, self._memory)
        self.address = address(self.bytes)

    def return_pages(self, runs: Iterable[tuple[int, int]], uses: NDArray[np.int32]) -> None:
        """Those of these runs of free blocks that no block in use has a part of."""
        size, page = self.size, mmap.PAGESIZE
        for first, stop in runs:
            begin, end = first * size // page * page, padded(stop * size, page)
            if begin < first * size and uses[begin // size : first].any():
                begin += page
            if end > stop * size and uses[stop : -(-end // size)].any():
                end -= page
            if begin < end:
                self._memory.madvise(mmap.MADV_DONTNEED, begin, end - begin)


class BlockPool:
    """Hands out blocks. Unlike malloc's, its free memory goes back to the system at once.

    Keys and values lie apart, since attention reads each by themselves, and long streams are the fastest.
    """

    def __init__(self, key_bytes: int, value_bytes: int) -> None:
        self.block_bytes = key_bytes + value_bytes
        self._halves = self.keys, self.values = _Mapping(key_bytes), _Mapping(value_bytes)
        self._uses = np.ones(1, np.int32)
        self._free, self._n_free = np.zeros(0, np.int32), 0  # a stack

    @property
    def nbytes(self) -> int:
        return (len(self._uses) - 1 - self._n_free) * self.block_bytes

    def share(self, blocks: Blocks) -> None:
        self._uses[blocks[blocks > 0]] += 1

    def own(self, blocks: Blocks) -> Blocks:
        """Blocks that may be written: copies of those that are shared, and new ones in place of 0."""
        is_shared = self._uses[blocks] > 1
        is_replaced = is_shared | (blocks == 0)
        owned, shared = blocks.copy(), blocks[is_shared]
        owned[is_replaced] = self._take(int(is_replaced.sum()))
        for target, source in zip(owned[is_shared].tolist(), shared.tolist(), strict=True):
            for half in self._halves:  # one by one, since NumPy would first gather them all in a copy
                half.bytes[target] = half.bytes[source]
        self._uses[shared] -= 1
        return owned

    def release(self, blocks: Blocks) -> None:
        blocks = blocks[blocks > 0]
        self._uses[blocks] -= 1
        if not len(freed := np.sort(blocks[self._uses[blocks] == 0])):
            return
        self._free[self._n_free : self._n_free + len(freed)] = freed[::-1]
        self._n_free += len(freed)
        breaks = np.flatnonzero(np.diff(freed) > 1)
        firsts, stops = freed[np.append(0, breaks + 1)].tolist(), (freed[np.append(breaks, -1)] + 1).tolist()
        for half in self._halves:
            half.return_pages(zip(firsts, stops, strict=True), self._uses)

    def read(self, blocks: Blocks) -> NDArray[np.uint8]:
        """A copy, [blocks, block_bytes]."""
        return np.hstack([half.bytes[blocks] for half in self._halves])

    def add(self, contents: NDArray[np.uint8]) -> Blocks:
        """New blocks with what `read` gave."""
        blocks = self._take(len(contents))
        self.keys.bytes[blocks], self.values.bytes[blocks] = np.hsplit(contents, [self.keys.size])
        return blocks

    def _take(self, count: int) -> Blocks:
        if count > self._n_free:
            self._grow(count - self._n_free)
        self._n_free -= count
        blocks = self._free[self._n_free : self._n_free + count][::-1].copy()
        self._uses[blocks] = 1
        return blocks

    def _grow(self, count: int) -> None:
        """The new blocks go under the stack, so that holes are filled first."""
        known = len(self._uses)
        for half in self._halves:
            half.grow(known * 9 // 8 + count)
        count = min(len(half.bytes) for half in self._halves)
        self._uses = np.pad(self._uses, (0, count - known))
        self._free = np.concatenate([np.arange(count - 1, known - 1, -1, dtype=np.int32), self._free])
        self._n_free += count - known
