"""The blocks that hold all of an engine's keys and values, and how many sequences use each."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cpu.records import address, padded

Blocks = NDArray[np.int32]  # their numbers. Block 0 is never handed out, and stands for none
_HUGE_PAGE = 2 * 2**20


class BlockPool:
    """One mapping, which grows without being copied. Unlike malloc's, its free parts go back to the system.

    Attributes:
        address: Of block 0. It changes as the pool grows.
    """

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self._memory = mmap.mmap(-1, padded(block_bytes, _HUGE_PAGE), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._uses = np.ones(1, np.int32)
        self._free, self._n_free = np.zeros(1, np.int32), 0  # a stack
        self._take_in_memory()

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
        self._bytes[owned[is_shared]] = self._bytes[shared]
        self._uses[shared] -= 1
        return owned

    def release(self, blocks: Blocks) -> None:
        blocks = blocks[blocks > 0]
        self._uses[blocks] -= 1
        if len(freed := np.sort(blocks[self._uses[blocks] == 0])):
            self._push(freed)
            self._return_pages(freed)

    def read(self, blocks: Blocks) -> NDArray[np.uint8]:
        """A copy, [blocks, block_bytes]."""
        return self._bytes[blocks]

    def add(self, contents: NDArray[np.uint8]) -> Blocks:
        """New blocks with what `read` gave."""
        blocks = self._take(len(contents))
        self._bytes[blocks] = contents
        return blocks

    def _take(self, count: int) -> Blocks:
        if count > self._n_free:
            self._grow(count - self._n_free)
        self._n_free -= count
        blocks = self._free[self._n_free : self._n_free + count][::-1].copy()
        self._uses[blocks] = 1
        return blocks

    def _push(self, ascending: Blocks) -> None:
        self._free[self._n_free : self._n_free + len(ascending)] = ascending[::-1]
        self._n_free += len(ascending)

    def _grow(self, count: int) -> None:
        size = padded((len(self._uses) * 9 // 8 + count) * self.block_bytes, _HUGE_PAGE)
        del self._bytes  # the mapping may move
        try:
            self._memory.resize(size)
        except OSError as error:
            raise MemoryError(f"There is no room for caches of {size / 1e6:.0f} MB.") from error
        finally:
            self._take_in_memory()

    def _take_in_memory(self) -> None:
        """Make blocks of all that is mapped. New ones go under the stack, so that holes are filled first."""
        known, count = len(self._uses), len(self._memory) // self.block_bytes
        self._bytes: NDArray[np.uint8] = np.ndarray((count, self.block_bytes), np.uint8, self._memory)
        self.address = address(self._bytes)
        self._uses = np.pad(self._uses, (0, count - known))
        self._free = np.concatenate([np.arange(count - 1, known - 1, -1, dtype=np.int32), self._free])
        self._n_free += count - known

    def _return_pages(self, freed: Blocks) -> None:
        """Those of these ascending blocks that no block in use has a part of."""
        size, page, uses = self.block_bytes, mmap.PAGESIZE, self._uses
        breaks = np.flatnonzero(np.diff(freed) > 1)
        firsts, lasts = freed[np.append(0, breaks + 1)], freed[np.append(breaks, -1)]
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            begin, end = first * size // page * page, padded((last + 1) * size, page)
            if begin < first * size and uses[begin // size : first].any():
                begin += page
            if end > (last + 1) * size and uses[last + 1 : -(-end // size)].any():
                end -= page
            if begin < end:
                self._memory.madvise(mmap.MADV_DONTNEED, begin, end - begin)
