"""The KV cache of one sequence: which positions it holds, and their keys and values in each layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cpu.kv_cache.layer_store import LayerStore, new_stores
from exo_jupyter.engines.cpu.records import PANEL, KernelToken, LayerCache, address, dtype_of, padded
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import CACHE_BLOCK

Indices = NDArray[np.int64]
_MIN_SPARE = 64  # slots
_FLOAT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


@dataclass(frozen=True)
class CacheSlots:
    """Numbers a sequence's rows without gaps. It has the positions in `kept`, and all from `unbroken` on."""

    kept: Indices = field(default_factory=lambda: np.zeros(0, np.int64))  # ascending, below `unbroken`
    unbroken: int = 0

    def before(self, position: int) -> int:
        """The number of rows before a position, which is its slot."""
        if position >= self.unbroken:
            return len(self.kept) + position - self.unbroken
        return int(self.kept.searchsorted(position))

    def positions(self, length: int) -> Indices:
        """Those held below `length`."""
        return np.concatenate([self.kept[: self.before(length)], np.arange(self.unbroken, length)])

    def cut(self, length: int) -> "CacheSlots":
        """Forget the gaps from `length` on."""
        return CacheSlots(self.kept[: self.before(length)], min(self.unbroken, length))


class SequenceCache:
    """One sequence's caches in all layers of a shard, which are counted from its first.

    Layers move to new memory one by one, so the whole cache never exists twice.

    Attributes:
        length: The number of tokens that the sequence has run.
        records: A LayerCache for each layer.
    """

    def __init__(self, spec: Spec, layers: range, length: int = 0, slots: CacheSlots | None = None) -> None:
        self.length, self.slots = length, slots or CacheSlots()
        self.records = np.zeros(len(layers), dtype_of(LayerCache))
        self._spec, self._layers = spec, layers
        self._windows = [spec.windows[layer] for layer in layers]
        self._window = max(self._windows)  # a model has one size of window
        self.stores = new_stores(spec, [range(0)]) * len(layers)
        self._reach = 0  # every layer has room for the slots below this
        self._moved_at = 0  # the length at the last move, which left behind what was out of the window

    @classmethod
    def holding(cls, spec: Spec, layers: range, length: int, positions: Sequence[int]) -> "SequenceCache":
        """A new cache, with zeros in the rows of `positions`."""
        kept = np.array(positions, np.int64)
        if (np.diff(kept, prepend=-1, append=length) < 1).any():
            raise RequestError(f"A cache's positions must ascend, and lie below its length of {length}.")
        cache = cls(spec, layers, length, CacheSlots(kept, length))
        for index, store in cache._new_stores(range(len(layers)), _roomy):
            cache._place(index, store)
        return cache

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores)

    def held(self, index: int) -> range:
        """The slots that a layer holds."""
        window, length = self._windows[index], self.length
        return range(self.slots.before(length - window) if window else 0, self.slots.before(length))

    def tokens(self, start: int, count: int, aside: int) -> list[KernelToken]:
        """Tokens from the position `start` on, which follow the rows before it."""
        slot, window, records = self.slots.before(start), self._window, address(self.records)
        if not window:
            return [KernelToken(slot + index, 0, records, aside) for index in range(count)]
        self._require(start + 1)
        edges = range(start + 1 - window, start + 1 - window + count)
        oldest = [self.slots.before(edge) if edge < start else slot + edge - start for edge in edges]
        return [KernelToken(slot + index, each, records, aside) for index, each in enumerate(oldest)]

    def reserve(self, tokens: int) -> None:
        """Make room for more tokens."""
        end = self.slots.before(self.length + tokens)
        if end <= self._reach:
            return
        full = [index for index, store in enumerate(self.stores) if end > store.first + store.capacity]
        self._copy_from(self, full, tokens)
        self._reach = min(store.first + store.capacity for store in self.stores)

    def fork(self, length: int) -> "SequenceCache":
        self._check_rewind(length)
        other = SequenceCache(self._spec, self._layers, length, self.slots.cut(length))
        other._copy_from(self, range(len(self.stores)))
        return other

    def rewind(self, length: int) -> None:
        self._check_rewind(length)
        self.length, self.slots = length, self.slots.cut(length)
        used = [len(self._used(index)) for index in range(len(self.stores))]
        limits = [min(_budget(rows), 2 * _roomy(rows)) for rows in used]
        self._copy_from(
            self, [index for index, most in enumerate(limits) if self.stores[index].capacity > most]
        )

    def evict(self, positions: Sequence[int]) -> None:
        """Drop the rows of these positions. If it raises MemoryError, the cache is unusable."""
        if not all(0 <= position < self.length for position in positions):
            raise RequestError(f"Only positions from 0 to {self.length - 1} can be evicted from this cache.")
        held = self.slots.positions(self.length)
        stays = ~np.isin(held, positions)
        before = [self.held(index) for index in range(len(self.stores))]
        self.slots = CacheSlots(held[stays], self.length)
        for index, store in self._new_stores(range(len(self.stores)), padded):
            chosen = np.flatnonzero(stays[before[index].start :])
            rows = [half.take(chosen, axis=1) for half in self.stores[index].read(before[index])]
            store.write(self.held(index).start, *rows)
            self._place(index, store)

    def read(self, index: int) -> dict[str, Tensor]:
        keys, values = self.stores[index].read(self.held(index))
        return {"keys": Tensor.of(keys), "values": Tensor.of(values)}

    def write(self, index: int, tensors: Mapping[str, Tensor]) -> None:
        layer, slots = self._layers[index], self.held(index)
        if set(tensors) != {"keys", "values"}:
            raise RequestError(f"Layer {layer} holds keys and values, but was given {sorted(tensors)}.")
        shape = (self._spec.kv_heads, len(slots), self._spec.head_dim)
        rows = [_floats(tensors[name], shape, f"The {name} of layer {layer}") for name in ("keys", "values")]
        self.stores[index].write(slots.start, *rows)

    def _used(self, index: int) -> range:
        """The slots that a layer needs room for: those held, from the beginning of their panel."""
        held = self.held(index)
        return range(held.start // PANEL * PANEL, held.stop)

    def _new_stores(
        self, indices: Sequence[int], capacity: Callable[[int], int]
    ) -> list[tuple[int, LayerStore]]:
        rooms = [range(used.start, used.start + capacity(len(used))) for used in map(self._used, indices)]
        return list(zip(indices, new_stores(self._spec, rooms), strict=True))

    def _copy_from(self, source: "SequenceCache", indices: Sequence[int], tokens: int = 0) -> None:
        """Give these layers new memory, with the rows of `source` and room for more tokens."""
        for index, store in self._new_stores(indices, lambda rows: _roomy(rows + tokens)):
            store.copy_from(source.stores[index], self.slots.before(self.length))
            self._place(index, store)

    def _place(self, index: int, store: LayerStore) -> None:
        self.stores[index], self.records[index] = store, store.record
        self._reach, self._moved_at = 0, self.length

    def _check_rewind(self, length: int) -> None:
        if not 0 < length <= self.length:
            raise RequestError(f"A cache of {self.length} tokens cannot go back to a length of {length}.")
        self._require(length)

    def _require(self, length: int) -> None:
        """Refuse unless every layer still has the rows that were in its window at `length`."""
        if 0 < self._window < self._moved_at and length < self._moved_at:
            raise RequestError(
                f"The rows before position {length} have left this model's sliding window of "
                f"{self._window} tokens. Run the tokens again in a new cache."
            )


def _budget(rows: int) -> int:
    """The slots that `support.survey` has the scheduler set aside for these rows."""
    return padded(rows, CACHE_BLOCK) * 9 // 8


def _roomy(rows: int) -> int:
    return min(padded(rows + max(_MIN_SPARE, rows // 4)), _budget(rows))


def _floats(tensor: Tensor, shape: tuple[int, int, int], subject: str) -> Floats:
    if tensor.dtype not in _FLOAT_BYTES:
        raise RequestError(f"{subject} must be floats, not {tensor.dtype}.")
    if tuple(tensor.shape) != shape:
        raise RequestError(f"{subject} must have the shape {shape}, not {tuple(tensor.shape)}.")
    if tensor.data.nbytes != np.prod(shape) * _FLOAT_BYTES[tensor.dtype]:
        raise RequestError(f"{subject} have {tensor.data.nbytes} bytes, which does not fit their shape.")
    return tensor.floats()
