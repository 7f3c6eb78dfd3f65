"""Gives one call of the model the cache object that it expects, on top of what a sequence holds.

The object has a slot for every layer of the model, since positions and masks come from particular slots,
whichever rank holds them. Those of other ranks are *shadows*, which hold nothing and tell the length.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from exo_jupyter.engines.torch.attention import AttentionHook, Interceptor, Opaque
from exo_jupyter.engines.torch.kv_cache import states
from exo_jupyter.engines.torch.kv_cache.encoding import RowFormat
from exo_jupyter.engines.torch.kv_cache.layout import OUTSIDE, CacheLayout
from exo_jupyter.engines.torch.kv_cache.rows import Rows
from exo_jupyter.engines.torch.kv_cache.sequence_cache import SequenceCache
from exo_jupyter.engines.torch.loading.skeleton import Model, decoder_layers

_OURS = ("update", "get_seq_length", "get_mask_sizes")  # the methods that a slot is given for one call


@dataclass(frozen=True)
class CachePlan:
    """What a shard does with a model's cache."""

    layout: CacheLayout
    model: Model
    held: range
    device: torch.device
    bits: int | None = None

    @cached_property
    def layers(self) -> nn.ModuleList:
        return decoder_layers(self.model)

    @cached_property
    def formats(self) -> dict[int, list[RowFormat]]:
        """Of each slot that has rows."""
        return {i: slot.formats(self.bits) for i, slot in self.layout.slots.items() if slot.has_rows}

    @cached_property
    def windows(self) -> dict[int, int]:
        return {index: slot.window for index, slot in self.layout.slots.items()}

    @cached_property
    def stateful(self) -> set[int]:
        return {index for index, slot in self.layout.slots.items() if slot.is_own or slot.recurrent}

    @cached_property
    def held_slots(self) -> set[int]:
        """The slots that are not shadows. Every rank runs the code outside the layers."""
        slots = self.layout.slots.items()
        return {index for index, slot in slots if OUTSIDE in slot.writers or slot.layer in self.held}


@dataclass(frozen=True)
class Lane:
    """A sequence in a call."""

    cache: SequenceCache
    start: int


class _Elsewhere(Opaque):
    """A slot's `keys` and `values`, which only `update` hands out."""

    def numel(self) -> int:
        """Llama 3.2 Vision asks whether a slot that has run holds anything."""
        return 1


class ModelCall(Interceptor):
    """One sequence without gaps, run as transformers would run it. This serves every model."""

    def __init__(
        self,
        plan: CachePlan,
        lanes: Sequence[Lane],
        tokens: int,
        *,
        hook: AttentionHook | None = None,
        stores: bool = True,
    ) -> None:
        """Unless it `stores`, the sequence stays as it is."""
        super().__init__(hook, lanes[0].start + tokens)
        self.plan, self.lanes, self.tokens, self.stores = plan, lanes, tokens, stores
        self._written: set[int] = set()
        self._layer = 0  # the slots of those before it count as written

    @contextmanager
    def arguments(self) -> Iterator[dict[str, Any]]:
        """The model's keyword arguments. The sequences are extended if the context ends normally."""
        cache, plan = self._cache(), self.plan
        with ExitStack() as stack:
            stack.enter_context(self.installed())
            if plan.held.start or not self.stores:
                for index in plan.held:
                    reach = partial(self._reach, index)
                    stack.enter_context(plan.layers[index].register_forward_pre_hook(reach))
            try:
                yield {plan.layout.keyword: cache, "use_cache": True, **self.more_arguments(stack)}
                if self.stores:
                    self._commit([cache] if plan.layout.is_whole else cache.layers)
            except BaseException:
                for lane in self.lanes if self.stores else ():
                    lane.cache.rewind(lane.start)
                raise

    def more_arguments(self, stack: ExitStack) -> dict[str, Any]:
        return {}

    def length(self, index: int) -> Any:
        is_ahead = index in self._written or self.plan.layout.slots[index].layer < self._layer
        return self.lanes[0].start + (self.tokens if is_ahead else 0)

    def mask_sizes(self, index: int, query_length: int) -> tuple[Any, Any]:
        """How many keys a slot's `update` returns, and the position of the first."""
        length = self.length(index)
        first = self.first_visible(index, length)
        return length - first + query_length, first

    def first_visible(self, index: int, start: int) -> int:
        window = self.plan.windows[index]
        return max(0, start - window + 1) if window else 0

    def fetched(self, index: int, new: Sequence[Tensor]) -> Sequence[Any]:
        """Store a slot's new keys and values, which are encoded, and return those for attention."""
        (lane,) = self.lanes
        if self.stores:
            rows = self.appended(index, lane, new)
            stored = rows.stored(rows.before(self.first_visible(index, lane.start)))
        elif lane.start:
            rows = lane.cache.rows[index]
            earlier = slice(rows.before(self.first_visible(index, lane.start)), rows.before(lane.start))
            stored = [torch.cat([x[:, :, earlier], y], 2) for x, y in zip(rows.stored(), new, strict=True)]
        else:
            stored = list(new)
        return self.decoded(index, stored)

    def appended(self, index: int, lane: Lane, new: Sequence[Tensor]) -> Rows:
        if lane.start:
            lane.cache.rows[index].append(new)
        else:
            lane.cache.rows[index] = Rows(new, self.tokens)
        return lane.cache.rows[index]

    def decoded(self, index: int, stored: list[Tensor]) -> list[Tensor]:
        if not self.plan.bits:
            return stored
        return [form.for_attention(x) for form, x in zip(self.plan.formats[index], stored, strict=True)]

    def _update(self, index: int, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Any, ...]:
        new = self.hook.storing(keys, values) if self.hook else (keys, values)
        self._written.add(index)
        forms = zip(self.plan.formats[index], new, strict=True)
        return tuple(self.fetched(index, [form.encode(each) for form, each in forms]))

    def _reach(self, layer: int, *_: Any) -> None:
        self._layer = layer

    def _cache(self) -> Any:
        blank = self.plan.layout.blank
        if self.plan.layout.is_whole:
            return self._state(0, blank)
        cache = copy.copy(blank)
        cache.layers = [self._slot(index, each) for index, each in enumerate(blank.layers)]
        return cache

    def _state(self, index: int, blank: Any) -> Any:
        """A copy of the sequences' states, joined along the batch's axis."""
        if not self.lanes[0].start:
            return states.mapped(lambda x: x.to(self.plan.device, copy=True), blank)
        if not self.stores:
            raise ValueError("A recurrent state, or a cache of the model's own kind, cannot be reread.")
        held = (lane.cache.states[index] for lane in self.lanes)
        return states.mapped(lambda *all_: torch.cat(all_) if all_[0].ndim else all_[0].clone(), *held)

    def _slot(self, index: int, blank: Any) -> Any:
        slot, is_held = self.plan.layout.slots.get(index), index in self.plan.held_slots
        if is_held and index in self.plan.stateful:
            layer = self._state(index, blank)
        else:
            layer = object.__new__(type(blank))
            vars(layer).update(vars(blank))
        if slot is None or (slot.is_own and is_held):
            return layer
        layer.get_seq_length = partial(self.length, index)
        layer.get_mask_sizes = partial(self.mask_sizes, index)
        if index in self.plan.formats:
            layer.update, layer.is_initialized = partial(self._update, index), self.lanes[0].start > 0
            layer.keys = layer.values = _Elsewhere()
        return layer

    def _commit(self, layers: Sequence[Any]) -> None:
        """All that can fail comes before any change."""
        new_states: list[dict[int, Any]] = [{} for _ in self.lanes]
        for index in self.plan.held_slots & self.plan.stateful:
            for name in () if self.plan.layout.slots[index].is_own else _OURS:
                vars(layers[index]).pop(name, None)
            for place, found in enumerate(new_states):
                found[index] = states.mapped(partial(self._part, place), layers[index])
        for lane, found in zip(self.lanes, new_states, strict=True):
            lane.cache.length += self.tokens
            lane.cache.states = found
            for index, rows in lane.cache.rows.items():
                if window := self.plan.windows[index]:
                    rows.slide(lane.cache.length - window)

    def _part(self, lane: int, tensor: Tensor) -> Tensor:
        return states.owning(tensor.chunk(len(self.lanes))[lane] if tensor.ndim else tensor)
