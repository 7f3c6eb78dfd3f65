"""A shard's weights, in the layout that the kernels want."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cpu.loading.weight_reader import ITEMS, WeightReader, widened
from exo_jupyter.engines.cpu.records import LINE_BYTES, PANEL, Address, address, padded
from exo_jupyter.engines.cpu.storage import Storage
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import LoadError


@dataclass(frozen=True)
class Matrix:
    panels: NDArray[Any]  # [outputs / PANEL, lines, PANEL], filled up with zeros; bfloat16 as its bits
    storage: Storage
    depth: int

    def as_head(self) -> "Matrix":
        """At 8 bits, narrow inputs would cost a head much accuracy, and a prompt does not pass through it."""
        return replace(self, storage=self.storage._replace(narrow=False)) if self.storage.bits == 8 else self

    def rows(self, indices: Sequence[int]) -> Floats:
        """Rows of the original matrix, so that one copy serves as embedding and as head."""
        stored = np.array([self.panels[index // PANEL, :, index % PANEL] for index in indices])
        format, bits, group, _ = self.storage
        if not bits:
            return widened(stored.view(ITEMS[format.name]))
        groups, split = stored.reshape(len(indices), self.depth // group, -1), self.storage.header
        header = widened(groups[..., :split].copy().view(ITEMS[format.name]))
        levels = groups[..., split:, None] >> np.arange(0, 32, bits, dtype=np.uint32) & 2**bits - 1
        values: Floats = levels.reshape(*groups.shape[:2], group).astype(np.float32)
        values *= header[..., :1]
        values += header[..., 1:]
        return values.reshape(len(indices), self.depth)

    def columns(self, span: range, outputs: int) -> Floats:
        """Columns of the original matrix, as [len(span), outputs]. Only their groups are unpacked."""
        step = self.storage.group or 2  # narrow floats lie in pairs
        start, stop = span.start // step * step, min(padded(span.stop, step), self.depth)
        panels = self.panels[:, self.storage.lines(start) : self.storage.lines(stop)]
        around = Matrix(panels, self.storage, stop - start).rows(range(outputs))
        return np.ascontiguousarray(around[:, span.start - start : span.stop - start].T)


class ShardWeights:
    """The memory of a shard's weights.

    Attributes:
        matrices: Those that have been read, by their tensors' names. Of a stack, only the last. An ADAPT
            names them by their places in this order.
    """

    def __init__(self, reader: WeightReader) -> None:
        self._reader = reader
        self.rounds = reader.rounds
        self.nbytes = 0
        self.matrices: dict[str, Matrix] = {}
        self._held: list[NDArray[np.void]] = []
        # One mapping, since huge pages make streaming the weights about a quarter faster.
        size = sum(count * (self._room(name) + LINE_BYTES) for name, count in reader.counts.items())
        try:
            self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise LoadError(
                f"There is no room for {size / 1e9:.1f} GB of weights ({error.strerror}). Use more hosts."
            ) from None
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)

    def __contains__(self, name: str) -> bool:
        return name in self._reader.shapes

    def storage(self, name: str, transposed: bool) -> Storage:
        return self._reader.storage(name, transposed)

    def matrix(self, names: Sequence[str], transposed: bool = False, index: int = 0) -> Matrix:
        """Matrices of one storage and depth, stacked so that each begins a panel.

        They are stored as [outputs, depth], or if `transposed` as [depth, outputs]. Of a tensor that holds
        several, `index` chooses one.
        """
        storage, shapes = self.storage(names[0], transposed), [self._reader.shapes[name] for name in names]
        counts, depth = [padded(shape[transposed]) // PANEL for shape in shapes], shapes[0][not transposed]
        panels = self._take((sum(counts), storage.lines(depth), PANEL), _item(storage))
        for name, share in zip(names, np.split(panels, np.cumsum(counts)[:-1]), strict=True):
            self.matrices[name], done = Matrix(share, storage, depth), 0
            for piece in self._reader.matrix(name, transposed, index):
                rest = share[:, done : done + piece.shape[1]] if transposed else share[done // PANEL :]
                fill_panels(rest, piece)
                done += piece.shape[transposed]
        return Matrix(panels, storage, depth)

    def vector(self, names: Sequence[str], multiple: int = PANEL) -> Floats:
        """Vectors as float32, end to end, each filled up to a multiple of `multiple`."""
        parts = [self._reader.vector(name) for name in names]
        vector = self._take((sum(padded(len(part), multiple) for part in parts),), np.float32)
        filled = 0
        for part in parts:
            vector[filled : filled + len(part)] = part
            filled += padded(len(part), multiple)
        return vector

    def hold(self, records: NDArray[np.void]) -> Address:
        """Keep records that point to weights for as long as those."""
        self._held.append(records)
        return address(records)

    def _take(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        array: NDArray[Any] = np.ndarray(shape, dtype, self._memory, self.nbytes)
        self.nbytes += padded(array.nbytes, LINE_BYTES)
        return array

    def _room(self, name: str) -> int:
        """Enough whichever way round a matrix is stored. Pages that are never used take no memory."""
        shape = self._reader.shapes[name]
        if len(shape) == 1:
            return 4 * padded(shape[0])
        ways = [(self.storage(name, way), shape[way], shape[not way]) for way in (False, True)]
        return max(
            math.prod((padded(outputs), storage.lines(depth), np.dtype(_item(storage)).itemsize))
            for storage, outputs, depth in ways
        )


def _item(storage: Storage) -> type[np.generic]:
    return ITEMS["U32" if storage.rounds else storage.format.name]


def fill_panels(panels: NDArray[Any], rows: NDArray[Any]) -> None:
    """Put `rows`, [outputs, lines], into the first panels."""
    whole, rest = divmod(len(rows), PANEL)
    panels[:whole] = rows[: whole * PANEL].reshape(whole, PANEL, rows.shape[1]).transpose(0, 2, 1)
    if rest:
        panels[whole, :, :rest] = rows[-rest:].T
