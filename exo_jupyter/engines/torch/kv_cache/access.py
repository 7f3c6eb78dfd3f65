"""Reads, writes and evicts what a sequence holds, as named tensors that do not depend on the split."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from exo_jupyter.engines.cache_contents import OWN_CACHE, check_fit, check_names
from exo_jupyter.engines.torch.boundary import from_wire, to_wire
from exo_jupyter.engines.torch.kv_cache import states
from exo_jupyter.engines.torch.kv_cache.describe import describe
from exo_jupyter.engines.torch.kv_cache.interchange import Interchange, State
from exo_jupyter.engines.torch.kv_cache.layout import Slot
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
        self._hold(cache.held_rows.without(positions, heads, cache.length))
        for index, rows in cache.rows.items():  # one by one, so that the sequence is never held twice
            rows.keep(self._stays(index, rows.positions()), cache.length)

    def read(self, layer: int) -> dict[str, Tensor]:
        found: dict[str, torch.Tensor] = {}
        for index, slot in self._slots(layer).items():
            held = dict(states.tensors(self._cache.states.get(index)))
            rows, state = self._rows(index) if slot.has_rows else [], {at: held[at] for at in slot.recurrent}
            found |= Interchange(self._layout, index).named(rows, state)
        return {name: to_wire(tensor.clone()) for name, tensor in found.items()}

    def norms(self, layer: int) -> tuple[Floats, Floats]:
        if (index := self._layout.main_slot(layer)) is None:
            raise RequestError(f"Layer {layer} holds no keys or values.")
        keys, values = (each.float().norm(dim=-1).numpy(force=True) for each in self._rows(index))
        return keys, keys if self._layout.slots[index].is_latent else values

    def write(self, layer: int, tensors: Mapping[str, Tensor]) -> None:
        """It changes nothing unless all of them fit."""
        slots = self._slots(layer)
        blanks: dict[str, torch.Tensor] = {}
        for index, slot in slots.items():
            blanks |= Interchange(self._layout, index).named(self._blank_rows(index), slot.recurrent)
        check_names(layer, tensors, blanks)
        for name, blank in blanks.items():
            check_fit(layer, name, tensors[name], tuple(blank.shape))
        given = {name: self._on_device(tensor) for name, tensor in tensors.items()}
        for index, slot in slots.items():
            if slot.has_rows:
                self._set_rows(index, Interchange(self._layout, index).rows(given))
            if slot.recurrent:
                self._set_state(index, Interchange(self._layout, index).state(given))

    def _slots(self, layer: int) -> dict[int, Slot]:
        slots = self._layout.of_layer(layer)
        if any(slot.is_own for slot in slots.values()):
            raise RequestError(f"Layer {layer} has {OWN_CACHE}, which cannot be read or set.")
        return slots

    def _blank_rows(self, index: int) -> list[torch.Tensor]:
        """Of the shapes that `_rows` gives, without memory."""
        if index not in self._plan.formats:
            return []
        shape = (self._layout.slots[index].kv_heads, int(self._held(index)[1].sum(axis=1).max()))
        return [torch.empty(*shape, form.width, device="meta") for form in self._plan.formats[index]]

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

    def _set_state(self, index: int, given: State) -> None:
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
