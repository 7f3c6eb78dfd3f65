"""Holds one layer's keys and values, in memory that, unlike malloc's, goes back to the system at once."""

import contextlib
import mmap
import weakref
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from exo_jupyter.engines.cpu.records import PANEL, LayerCache, address, padded
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.protocol.arrays import Floats


class LayerStore:
    """Room for some slots. See `LayerCache` for the layout."""

    def __init__(self, spec: Spec, slots: range, memory: Floats) -> None:
        self.first, self.capacity, self.nbytes = slots.start, len(slots), memory.nbytes
        middle = spec.kv_heads * len(slots) * spec.head_dim
        self.keys = memory[:middle].reshape(spec.kv_heads, len(slots) // PANEL, spec.head_dim, PANEL)
        self.values = memory[middle:].reshape(
            spec.kv_heads, padded(spec.head_dim) // PANEL, len(slots), PANEL
        )
        self.record = LayerCache(address(self.keys), address(self.values), self.capacity, self.first)

    def copy_from(self, source: "LayerStore", end: int) -> None:
        """The slots from this one's first to `end`."""
        begin, count = self.first - source.first, padded(end - self.first)
        self.keys[:, : count // PANEL] = source.keys[:, begin // PANEL : (begin + count) // PANEL]
        self.values[:, :, :count] = source.values[:, :, begin : begin + count]

    def read(self, slots: range) -> tuple[Floats, Floats]:
        """Copies of the keys and the values in these slots, each [kv_heads, rows, head_dim]."""
        kv_heads, _, head_dim, _ = self.keys.shape
        begin, end = slots.start - self.first, slots.stop - self.first
        keys = self.keys[:, begin // PANEL : padded(end) // PANEL].transpose(0, 1, 3, 2).copy()
        values = self.values[:, :, begin:end].transpose(0, 2, 1, 3).copy()
        skip = begin % PANEL
        return (
            keys.reshape(kv_heads, -1, head_dim)[:, skip : skip + end - begin],
            values.reshape(kv_heads, -1, padded(head_dim))[..., :head_dim],
        )

    def write(self, begin: int, keys: Floats, values: Floats) -> None:
        """The inverse of `read`. Other slots in the same panels are zeroed."""
        kv_heads, rows, head_dim = keys.shape
        begin -= self.first
        skip, low, high = begin % PANEL, begin // PANEL, padded(begin + rows) // PANEL
        if skip or rows % PANEL:
            keys = np.pad(keys, ((0, 0), (skip, -(skip + rows) % PANEL), (0, 0)))
        if head_dim % PANEL:
            values = np.pad(values, ((0, 0), (0, 0), (0, -head_dim % PANEL)))
        self.keys[:, low:high] = keys.reshape(kv_heads, high - low, PANEL, head_dim).transpose(0, 1, 3, 2)
        panels = values.reshape(kv_heads, rows, self.values.shape[1], PANEL)
        self.values[:, :, begin : begin + rows] = panels.transpose(0, 2, 1, 3)


def new_stores(spec: Spec, slots: Sequence[range]) -> list[LayerStore]:
    """One full of zeros for each range, whose length is a multiple of PANEL."""
    floats = spec.kv_heads * (spec.head_dim + padded(spec.head_dim))
    memory = mapped_zeros([floats * len(each) for each in slots])
    return [LayerStore(spec, *each) for each in zip(slots, memory, strict=True)]


def mapped_zeros(counts: Sequence[int]) -> list[Floats]:
    """Arrays that take memory only once they are written, and that are released one by one.

    They share a mapping so that it can have huge pages. Small ones take longer to fault in than to fill.
    """
    sizes = [padded(4 * max(count, 1), mmap.PAGESIZE) for count in counts]
    if not sizes:
        return []
    try:
        memory = mmap.mmap(-1, sum(sizes), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"There is no room for a cache of {sum(sizes) / 1e6:.0f} MB.") from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    arrays = []
    for count, size, end in zip(counts, sizes, accumulate(sizes), strict=True):
        arrays.append(np.frombuffer(memory, np.float32, count, end - size))
        weakref.finalize(arrays[-1], memory.madvise, mmap.MADV_DONTNEED, end - size, size).atexit = False
    return arrays
