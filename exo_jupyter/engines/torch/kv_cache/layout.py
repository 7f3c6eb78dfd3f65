"""What a model keeps in its cache, and for which layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from exo_jupyter.engines.cache_contents import UNKNOWN_LAYOUT
from exo_jupyter.engines.cache_format import row_bytes
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.torch.kv_cache import states
from exo_jupyter.engines.torch.kv_cache.encoding import RowFormat
from exo_jupyter.protocol.model_spec import CacheCost

OUTSIDE = -1  # in place of a layer, for the model's code around them

# How attention can be given each sequence's own rows: as the cache holds them, or as the layer makes them of
# all sequences' rows laid end to end. None if the model's code needs more than each row's position.
ByPosition = Literal["stored", "packed"] | None
# How the dimensions of a rotated key lie: as its projection gives them, or in the order of `halved`.
RotaryOrder = Literal["projected", "halved", "unknown"]


def halved(width: int) -> Tensor:
    """The even indices, and then the odd ones."""
    return torch.cat([torch.arange(0, width, 2), torch.arange(1, width, 2)])


@dataclass(frozen=True)
class Slot:
    """An entry of `cache.layers` that the model writes, or else a whole cache of the model's own class."""

    writers: frozenset[int]  # layers
    example: Any  # with the shapes that it had after a few tokens
    is_own: bool  # whether only the model knows its layout
    rotary: RotaryOrder | None = None  # if its keys are a latent, and so its values are rotated keys

    @property
    def is_latent(self) -> bool:
        return self.rotary is not None

    @property
    def layer(self) -> int:
        return min(self.writers - {OUTSIDE}, default=0)

    @property
    def has_rows(self) -> bool:
        return not self.is_own and getattr(self.example, "keys", None) is not None

    @property
    def recurrent(self) -> dict[tuple[Any, ...], Tensor]:
        """An example of each tensor of its recurrent state, by its path."""
        found = () if self.is_own else states.tensors(self.example)
        return {path: each for path, each in found if path[0] in ("conv_states", "recurrent_states")}

    @property
    def window(self) -> int:
        return int(getattr(self.example, "sliding_window", 0))

    @property
    def kv_heads(self) -> int:
        return int(self.example.keys.shape[1])

    def formats(self, bits: int | None) -> list[RowFormat]:
        """Of the keys, and of the values."""
        return [RowFormat(x.shape[3], x.dtype, bits) for x in (self.example.keys, self.example.values)]

    def costs(self, bits: int | None) -> Iterator[CacheCost]:
        if self.is_own:
            yield from _own_costs(self.example)
        if self.has_rows:
            pair = (self.example.keys, self.example.values)
            size = sum(x.shape[1] * row_bytes(x.shape[3], bits, x.dtype.itemsize) for x in pair)
            yield CacheCost(size, self.window)
        if self.recurrent:
            yield CacheCost(fixed=states.nbytes(self.recurrent))


@dataclass(frozen=True)
class CacheLayout:
    """The cache that transformers would make for a model."""

    model_type: str  # of its text model
    keyword: str  # by which the model is given it
    blank: Any
    slots: dict[int, Slot]  # by index in `cache.layers`
    n_layers: int
    is_whole: bool = False  # whether the cache is of the model's own class, and so is its one slot
    by_position: ByPosition = None  # see `trials`
    stretched: Sequence[str] = ()  # the paths of the RoPEs that go by a call's largest position

    @property
    def ties(self) -> list[range]:
        """Layers that write to one slot, and so must be on one rank."""
        inner = (slot.writers - {OUTSIDE} for slot in self.slots.values())
        return [range(min(each), max(each) + 1) for each in inner if len(each) > 1]

    def of_layer(self, layer: int) -> dict[int, Slot]:
        return {index: slot for index, slot in self.slots.items() if slot.layer == layer}

    def main_slot(self, layer: int) -> int | None:
        """The one whose rows a layer's attention looks at."""
        return next((index for index, slot in self.of_layer(layer).items() if slot.has_rows), None)

    def costs(self, cache_bits: int | None = None) -> tuple[tuple[CacheCost, ...], ...]:
        """For each layer. Raises Unsupported unless the model has rows, and all can have `cache_bits`."""
        if cache_bits and any(slot.is_own for slot in self.slots.values()):
            raise Unsupported(f"it cannot have cache_bits={cache_bits}, since {UNKNOWN_LAYOUT}")
        if cache_bits and not any(slot.has_rows for slot in self.slots.values()):
            raise Unsupported(f"it cannot have cache_bits={cache_bits}, since it holds no keys or values")
        return tuple(
            tuple(cost for slot in self.of_layer(layer).values() for cost in slot.costs(cache_bits))
            for layer in range(self.n_layers)
        )


def _own_costs(example: Any) -> Iterator[CacheCost]:
    """A bound for tensors of unknown meaning. A recurrent state is fixed, and any other may grow."""
    fixed = growing = 0
    for path, tensor in states.tensors(example):
        if {"keys", "values", "compressed_states"} & set(path):
            growing += math.prod(tensor.shape[:-2]) * tensor.shape[-1] * tensor.dtype.itemsize
        elif tensor.ndim:
            fixed += tensor.nbytes
    yield CacheCost(growing, fixed=fixed)
