"""One shard's part of a LoRA adapter, in the layout that the kernels want."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.base import Shard
from exo_jupyter.engines.checkpoint.adapter import Adapter, Place, Update
from exo_jupyter.engines.cpu.loading.shapes import Kept
from exo_jupyter.engines.cpu.loading.weights import Matrix, fill_panels
from exo_jupyter.engines.cpu.mlp import DenseMlp
from exo_jupyter.engines.cpu.records import LINE_BYTES, PANEL, LowRank, address, aligned_zeros, packed, padded
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.engines.cpu.storage import FIXED, FloatFormat
from exo_jupyter.protocol.arrays import Floats

# The largest number of a factor that is held as int16, over the mean size of its numbers. Rounding then
# changes it by at most 1 part in 10,000, which is half of what float16 does. A normal sample has about 6.
_MOST_PEAK = 14
_LEAST_PEAK = 1e-20  # so that its unit is an ordinary float32
_FULL = 2**15 - 1


@dataclass(frozen=True)
class Factors:
    """`scale * b @ a` is what is added to a Matrix, and is read back as that is. Both are in panels."""

    a: NDArray[Any]  # [rank / PANEL, inputs, PANEL]
    b: NDArray[Any]  # [outputs / PANEL, rank, PANEL]
    scale: float

    @property
    def rank(self) -> int:
        return int(self.b.shape[1])

    def rows(self, indices: Sequence[int]) -> Floats:
        return self._product(_rows(self.b, indices), _rows(self.a, range(self.rank)))

    def columns(self, span: range, outputs: int) -> Floats:
        a = _rows(self.a[:, span.start : span.stop], range(self.rank))
        return self._product(a.T, _rows(self.b, range(outputs)).T)

    def _product(self, left: Floats, right: Floats) -> Floats:
        """Not by BLAS, whose threads would compete with the kernels', and whose rows affect each other."""
        product: Floats = np.einsum("ir,ro->io", left * np.float32(self.scale), right)
        return product


class ShardLayout(NamedTuple):
    """What an adapter must know of the shard that it is for."""

    spec: Spec  # the whole model's
    shard: Shard
    kept: Mapping[str, Kept]  # what it has of each matrix that is divided or reordered
    matrices: Mapping[str, Matrix]  # as in `ShardWeights`


class CpuAdapter:
    """Reads what a shard keeps of an adapter.

    A decode step takes as long as reading its weights does, so factors are held as int16 where that is
    nearly exact, unless the dtype is "float32".

    Attributes:
        factors: The embedding's have a row for each token, as the embedding has.
        address: Of a LowRank for each of the shard's matrices, in their order.
        rank: The highest.
    """

    def __init__(self, adapter: Adapter, layout: ShardLayout) -> None:
        self._adapter, self._layout = adapter, layout
        spec, layers = layout.spec, layout.shard.layers
        updates = adapter.held_by(layers, spec.n_layers)
        self._check(updates)
        # One piece of memory, in the order of use. Pages that are never used take no memory.
        order = {name: index for index, name in enumerate(layout.matrices)}
        room = sum(adapter.layer_bytes(spec.n_layers)[layers.start : layers.stop])
        self._memory, self.nbytes = aligned_zeros(room // 4), 0
        places = sorted(updates, key=lambda place: order[spec.matrix_at(place)])
        self.factors = {place: self._read(place, updates[place]) for place in places}
        # The embedding's update is looked up, so a tied matrix has the head's.
        used = {spec.matrix_at(place): self.factors[place] for place in places if place != "embedding"}
        self._records = packed([_record(matrix, used.get(name)) for name, matrix in layout.matrices.items()])
        self.address = address(self._records)
        self.rank = max((update.rank for update in updates.values()), default=0)

    def _check(self, updates: Mapping[Place, Update]) -> None:
        spec = self._layout.spec
        shapes = spec.shapes(self._layout.shard.layers)
        for place, update in updates.items():
            if isinstance(place, tuple) and place[1] not in _projections(spec, place[0]):
                raise self._adapter.refusal(f"it adapts {update.module}, which is no plain projection")
            shape = shapes[spec.matrix_at(place)][:: -1 if self._has_inputs_first(place) else 1]
            if update.shape != shape:
                raise self._adapter.misfit(update, shape)

    def _has_inputs_first(self, place: Place) -> bool:
        return place == "embedding" or (place != "head" and self._layout.spec.layout.transposed)

    def _read(self, place: Place, update: Update) -> Factors:
        a, b = self._adapter.factors(update)
        unit = 1.0
        # Before it is divided, so that every split has the same numbers.
        if self._layout.shard.dtype != "float32" and (fixed := _as_int16(a, b)):
            a, b, unit = fixed
        if kept := self._layout.kept.get(self._layout.spec.matrix_at(place)):
            # With some of the inputs, a slice makes one term of the update, as it does of the projection.
            indices = np.concatenate(kept.spans)
            a, b = (a, b[indices]) if kept.axis == self._has_inputs_first(place) else (a[:, indices], b)
        if place == "embedding":
            a, b = b.T, a.T
        return Factors(self._panels(a), self._panels(b), update.scale * unit)

    def _panels(self, values: NDArray[Any]) -> NDArray[Any]:
        shape = (padded(len(values)) // PANEL, values.shape[1], PANEL)
        panels: NDArray[Any] = np.ndarray(shape, values.dtype, self._memory, self.nbytes)
        self.nbytes += padded(panels.nbytes, LINE_BYTES)
        fill_panels(panels, values)
        return panels


def _projections(spec: Spec, layer: int) -> Iterator[str]:
    """The modules of a layer that an ADAPT follows."""
    yield from (*spec.layout.qkv, spec.layout.output)
    if isinstance(mlp := spec.mlps[layer], DenseMlp):
        yield from (*mlp.up, mlp.down)


def _as_int16(a: Floats, b: Floats) -> tuple[NDArray[Any], NDArray[Any], float] | None:
    """The factors, and the unit of their product. None if some numbers are far above the others."""
    # Each row of A gets the whole range. Its unit goes to B, whose columns then show what each adds.
    peaks = np.abs(a).max(axis=1)
    weighed = b * peaks
    peak = float(np.abs(weighed).max())
    is_even = (peaks <= _MOST_PEAK * np.abs(a).mean(axis=1)).all() and peak <= _MOST_PEAK * np.abs(
        weighed
    ).mean()
    if not (is_even and _LEAST_PEAK < peak < np.inf):
        return None
    even = a / np.where(peaks, peaks, 1)[:, None]
    return (
        np.rint(even * _FULL).astype(np.int16),
        np.rint(weighed / peak * _FULL).astype(np.int16),
        peak / _FULL**2,
    )


def _rows(panels: NDArray[Any], indices: Sequence[int]) -> Floats:
    panel, lane = np.divmod(indices, PANEL)
    rows: Floats = panels[panel, :, lane].astype(np.float32)
    return rows


def _record(matrix: Matrix, factors: Factors | None) -> LowRank:
    width = len(matrix.panels) * PANEL
    if factors is None:
        return LowRank(width)
    a, b, rank = factors.a, factors.b, factors.rank
    stored = FIXED if b.dtype == np.int16 else FloatFormat.F32
    return LowRank(width, rank, a.shape[1], address(a), address(b), rank * b.itemsize, stored, factors.scale)
