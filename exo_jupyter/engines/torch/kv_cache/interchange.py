"""The names and layouts under which a cache's tensors are read and written, and so saved."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from exo_jupyter.engines.cache_contents import LATENT_NAMES, PLAIN_NAMES
from exo_jupyter.engines.torch.kv_cache.describe import main_slot
from exo_jupyter.engines.torch.kv_cache.layout import CacheLayout


@dataclass(frozen=True)
class Field:
    name: str

    def shown(self, tensor: Tensor) -> Tensor:
        return tensor

    def held(self, tensor: Tensor) -> Tensor:
        return tensor


def row_fields(layout: CacheLayout, index: int) -> list[Field]:
    slot = layout.slots[index]
    if index == main_slot(layout, slot.layer):
        return [Field(name) for name in (LATENT_NAMES if slot.is_latent else PLAIN_NAMES)]
    order = list(layout.of_layer(slot.layer)).index(index)
    return [Field(f"part{order}_{name}") for name in PLAIN_NAMES]


def state_fields(layout: CacheLayout, index: int) -> dict[tuple[Any, ...], Field]:
    return {path: Field(f"{path[0]}{path[1]}") for path in layout.slots[index].recurrent}
