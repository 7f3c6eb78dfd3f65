"""Reads, writes and evicts what a sequence holds, as named tensors that do not depend on the split."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from exo_jupyter.engines.cache_contents import OWN_CACHE, check_fit, check_names
from exo_jupyter.engines.torch.boundary import from_wire, to_wire
from exo_jupyter.engines.torch.kv_cache import states
from exo_jupyter.engines.torch.kv_cache.describe import describe, main_slot
from exo_jupyter.engines.torch.kv_cache.interchange import Field, row_fields, state_fields
from exo_jupyter.engines.torch.kv_cache.model_call import CachePlan
from exo_jupyter.engines.torch.kv_cache.rows import NO_ROW, Rows, right_aligned, taken
from exo_jupyter.engines.torch.kv_cache.sequence_cache import SequenceCache
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.held_rows import HeadMask, HeldRows, Positions


class CacheAccess:
    """One sequence's cache, with the methods of `SupportsCacheAccess`."""

    def __init__(self, plan: CachePlan, cache: SequenceCache) -> None:
        self._plan, self._layout, self._cache = plan, plan.layout, cache

    def outline(self, length: int, positions: Sequence[int], heads: HeadMask | None) -> None:
        """Prepare a new cache for `write`."""
        self._hold(HeldRows.of(positions, length, heads))
        self._cache.length = length

    def evict(self, positions: Sequence[int], heads: HeadMask | None) -> None:
        cache = self._cache
        if cache.states:
            raise ValueError("Rows can be evicted only from full and sliding caches.")
        self._hold(cache.held_rows.without(positions, heads, cache.length))
        for index, rows in cache.rows.items():  # one by one, so that the sequence is never held twice
            rows.keep(self._stays(index, rows.positions()), cache.length)

    def read(self, layer: int) -> dict[str, Tensor]:
        found = {}
        for index in self._slots(layer):
            if index in self._plan.formats:
                found |= dict(zip(row_fields(self._layout, index), self._rows(index), strict=True))
            held = dict(states.tensors(self._cache.states.get(index)))
            found |= {field: held[path] for path, field in state_fields(self._layout, index).items()}
        return {field.name: to_wire(field.shown(tensor).clone()) for field, tensor in found.items()}

    def norms(self, layer: int) -> tuple[Floats, Floats]:
        if (index := main_slot(self._layout, layer)) is None:
            raise RequestError(f"Layer {layer} holds no keys or values.")
        keys, values = (each.float().norm(dim=-1).numpy(force=True) for each in self._rows(index))
        return keys, keys if self._layout.slots[index].is_latent else values

    def write(self, layer: int, tensors: Mapping[str, Tensor]) -> None:
        """It changes nothing unless all of them fit."""
        shapes: dict[Field, tuple[int, ...]] = {}
        for index in self._slots(layer):
            slot = self._layout.slots[index]
            if slot.has_rows:
                most = int(self._held(index)[1].sum(axis=1).max())
                pairs = zip(row_fields(self._layout, index), self._plan.formats[index], strict=True)
                shapes |= {field: (slot.kv_heads, most, form.width) for field, form in pairs}
            for path, field in state_fields(self._layout, index).items():
                shapes[field] = tuple(field.shown(slot.recurrent[path]).shape)
        check_names(layer, tensors, [field.name for field in shapes])
        for field, shape in shapes.items():
            check_fit(layer, field.name, tensors[field.name], shape)
        given = {field: field.held(self._on_device(tensors[field.name])) for field in shapes}
        for index in self._slots(layer):
            if index in self._plan.formats:
                self._set_rows(index, [given[field] for field in row_fields(self._layout, index)])
            if fields := state_fields(self._layout, index):
                self._set_state(index, {path: given[field] for path, field in fields.items()})

    def _slots(self, layer: int) -> list[int]:
        slots = self._layout.of_layer(layer)
        if any(slot.is_own for slot in slots.values()):
            raise RequestError(f"Layer {layer} has {OWN_CACHE}, which cannot be read or set.")
        return list(slots)

    def _hold(self, held_rows: HeldRows) -> None:
        for layer in self._plan.held if held_rows.unbroken else ():
            unable = describe(self._layout, layer).unable
            if reason := unable.get("evict" if held_rows.heads is None else "evict_heads"):
                raise RequestError(f"Layer {layer} cannot do without some of its rows: {reason}.")
        self._cache.held_rows = held_rows

    def _held(self, index: int) -> tuple[Positions, NDArray[np.bool_]]:
        """The positions that the model holds, and which of them a slot does: [1 or kv_heads, positions]."""
        slot, held, length = self._layout.slots[index], self._cache.held_rows, self._cache.length
        positions, heads = held.positions(length), held.by_head(length)
        in_window = positions[None] >= length - (slot.window or length)
        return positions, in_window if heads is None else heads[slot.layer, : slot.kv_heads] & in_window

    def _stays(self, index: int, stored: Positions) -> NDArray[np.bool_]:
        """Which of a slot's rows, at these positions, it should hold."""
        positions, holds = self._held(index)
        return np.stack(
            [
                np.isin(stored[head % len(stored)], positions[holds[head % len(holds)]])
                for head in range(max(len(stored), len(holds)))
            ]
        )

    def _rows(self, index: int) -> list[torch.Tensor]:
        """A slot's keys and values, decoded: [kv_heads, rows, width]. A short head ends in zeros."""
        rows = self._cache.rows[index]
        stored = rows.stored()
        if rows.kept.size:
            stays = self._stays(index, rows.positions())
            places = np.argsort(~stays, axis=1, kind="stable")[:, : stays.sum(axis=1).max()]
            places = np.where(np.take_along_axis(stays, places, 1), places, NO_ROW)
            stored = [taken(each, places) for each in stored]
        return [form.decode(each)[0] for form, each in zip(self._plan.formats[index], stored, strict=True)]

    def _set_rows(self, index: int, given: Sequence[torch.Tensor]) -> None:
        cache = self._cache
        stored = [form.encode(x[None]) for form, x in zip(self._plan.formats[index], given, strict=True)]
        if cache.has_gaps:
            positions, holds = self._held(index)
            _, kept = right_aligned(np.broadcast_to(positions, holds.shape), holds)
            places = np.where(kept == NO_ROW, NO_ROW, np.cumsum(kept != NO_ROW, axis=1) - 1)
            rows = Rows([taken(each, places) for each in stored], cache.length, kept)
        else:
            rows = Rows(stored, cache.length)
        if index in cache.rows:
            cache.rows[index].release()
        cache.rows[index] = rows

    def _set_state(self, index: int, given: Mapping[tuple[Any, ...], torch.Tensor]) -> None:
        """The example has the flags that say which states there are."""
        slot = self._layout.slots[index]
        state = states.mapped(lambda each: each.to(self._plan.device), slot.example)
        state.keys = state.values = None
        state.device = self._plan.device
        for (kind, number), tensor in given.items():
            getattr(state, kind)[number] = tensor.to(slot.recurrent[kind, number].dtype).contiguous()
        self._cache.states[index] = state

    def _on_device(self, tensor: Tensor) -> torch.Tensor:
        values = from_wire(tensor)  # MPS has no float64
        return (values.float() if values.dtype == torch.float64 else values).to(self._plan.device)
