"""Runs sequences of any lengths and with any gaps in one call of the model, each over its own rows.

The model is given positions, and all that would tell it more is Opaque: the cache's length, its masks and,
where the layers allow it, the keys and values. So code that counts rows raises, and is never quietly wrong.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from exo_jupyter.engines.torch.attention import AttentionCall, Opaque
from exo_jupyter.engines.torch.kv_cache.model_call import Lane, ModelCall
from exo_jupyter.engines.torch.kv_cache.rows import NO_ROW, Rows, taken
from exo_jupyter.protocol.llm.held_rows import Positions


@dataclass
class _Visible:
    """The rows of one slot that one sequence attends to."""

    keys: Tensor
    values: Tensor
    rows: Rows | None = None  # if they are its last
    positions: Positions | None = None  # otherwise: [1 or kv_heads, rows]

    def located(self) -> Positions:
        if self.rows is None:
            assert self.positions is not None
            return self.positions
        return self.rows.positions()[:, self.rows.count - self.keys.shape[2] :]


@dataclass(eq=False)
class _Fetched(Opaque):
    """What a slot's `update` returns, for the keys or for the values."""

    lanes: list[_Visible]

    def to(self, _: torch.device) -> Self:
        """Layers that share another's keys first move them to their own device."""
        return self


@dataclass(eq=False)
class _Mask(Opaque):
    """A mask as its rule, which goes by positions."""

    rule: Callable[..., Tensor]
    made: dict[tuple[int, int], Tensor | None] = field(default_factory=dict)  # by lane and number of rows

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 slices its masks to the queries that it keeps, which here are all."""
        if not all(
            isinstance(each, slice) and not each.start and each.stop is each.step is None for each in index
        ):
            raise TypeError("The model's code has taken a part of a mask.")
        return self


class PositionalCall(ModelCall):
    """For a model whose layout is `by_position`."""

    _latest: tuple[_Fetched, _Fetched]

    def more_arguments(self, stack: ExitStack) -> dict[str, Any]:
        for path in self.plan.layout.stretched if len(self.lanes) > 1 else ():
            rope = self.plan.model.get_submodule(path)
            stack.enter_context(rope.register_forward_hook(_for_each_lane, with_kwargs=True))
        starts = np.array([[lane.start] for lane in self.lanes])
        return {"position_ids": torch.as_tensor(starts + np.arange(self.tokens), device=self.plan.device)}

    def length(self, index: int) -> Opaque:
        return Opaque()

    def mask_sizes(self, index: int, query_length: int) -> tuple[Opaque, Opaque]:
        return Opaque(), Opaque()

    def mask(self, **arguments: Any) -> _Mask:
        if arguments.get("attention_mask") is not None or arguments.get("use_vmap"):
            raise TypeError("The model's mask goes by more than positions.")
        return _Mask(arguments["mask_function"])

    def fetched(self, index: int, new: Sequence[Tensor]) -> Sequence[Any]:
        parts = zip(self.lanes, *(each.split(1) for each in new), strict=True)
        lanes = [self._visible(index, lane, pair) for lane, *pair in parts]
        self._latest = _Fetched(lanes), _Fetched(lanes)
        if self.plan.layout.by_position == "stored":
            return self._latest
        return torch.cat([each.keys for each in lanes], 2), torch.cat([each.values for each in lanes], 2)

    def attend(self, call: AttentionCall) -> Tensor:
        if not isinstance(call.mask, _Mask):
            raise TypeError("The model's attention has a mask of its own making.")
        # Any other tensor may have an axis for the keys, or for the batch.
        options = {name: Opaque() if type(x) is Tensor else x for name, x in call.options.items()}
        outputs = []
        for place, (query, visible) in enumerate(zip(call.query.split(1), self._opened(call), strict=True)):
            visible = _aligned(visible) if self.hook else visible
            mask = self._mask(call.mask, place, visible, query)
            own = AttentionCall(
                call.function, call.module, query, visible.keys, visible.values, mask, options
            )
            if self.hook:
                own.columns = visible.located().max(axis=0) // (1 if self.stores else 2)
            outputs.append(self.hook.attend(own) if self.hook else own.run())
        return torch.cat(outputs)

    def _visible(self, index: int, lane: Lane, new: Sequence[Tensor]) -> _Visible:
        first = self.first_visible(index, lane.start)
        if self.stores:
            rows = self.appended(index, lane, new)
            keys, values = self.decoded(index, rows.stored(rows.before(first) if first else 0))
            return _Visible(keys, values, rows)
        rows, end = lane.cache.rows[index], lane.start + self.tokens
        held = rows.positions()
        is_seen = (held >= first) & (held < end - 1)
        wanted = slice(rows.before(first), int(np.flatnonzero(is_seen.any(axis=0)).max(initial=-1)) + 1)
        own = np.broadcast_to(np.arange(lane.start, end), (len(held), self.tokens))
        stored = [torch.cat([x[:, :, wanted], y], 2) for x, y in zip(rows.stored(), new, strict=True)]
        keys, values = self.decoded(index, stored)
        # Doubled, and odd for the new rows: that tells them from the stored rows of the same positions.
        positions = np.concatenate([np.where(is_seen, 2 * held, NO_ROW)[:, wanted], 2 * own + 1], axis=1)
        return _Visible(keys, values, positions=positions)

    def _opened(self, call: AttentionCall) -> list[_Visible]:
        if isinstance(call.key, _Fetched) and isinstance(call.value, _Fetched):
            if call.key.lanes is not call.value.lanes or call.key is call.value:
                raise TypeError("The model's attention has keys and values that were not stored as a pair.")
            return call.key.lanes
        lanes = self._latest[0].lanes
        counts = [each.keys.shape[2] for each in lanes]
        made = zip(lanes, call.key.split(counts, 2), call.value.split(counts, 2), strict=True)
        return [_Visible(keys, values, each.rows, each.positions) for each, keys, values in made]

    def _mask(self, mask: _Mask, lane: int, visible: _Visible, query: Tensor) -> Tensor | None:
        """Where all heads hold the same rows, so do the layers that hold equally many."""
        key, rows = (lane, visible.keys.shape[2]), visible.rows
        if rows is None or self.lanes[lane].cache.held_rows.heads is not None:
            return self._made(mask.rule, lane, visible, query)
        if key not in mask.made:
            mask.made[key] = self._made(mask.rule, lane, visible, query)
        return mask.made[key]

    def _made(
        self, rule: Callable[..., Tensor], lane: int, visible: _Visible, query: Tensor
    ) -> Tensor | None:
        def on_device(values: Any) -> Tensor:
            return torch.as_tensor(np.ascontiguousarray(values), device=query.device)

        keys = on_device(visible.located())[None, :, None, :]
        queries = on_device(np.arange(self.tokens) + self.lanes[lane].start)[None, None, :, None]
        allowed = keys != NO_ROW
        if not self.stores:
            is_new, keys = keys % 2 == 1, keys // 2
            allowed = allowed & torch.where(is_new, keys == queries, keys < queries)
        allowed = allowed & rule(on_device([[[[lane]]]]), on_device([[[[0]]]]), queries, keys)
        if allowed.all():
            return None
        mask = torch.zeros_like(allowed, dtype=query.dtype).masked_fill_(
            ~allowed, torch.finfo(query.dtype).min
        )
        return mask if mask.shape[1] == 1 else mask.repeat_interleave(query.shape[1] // mask.shape[1], 1)


def _aligned(visible: _Visible) -> _Visible:
    """Copy the rows so that each place has one position in all heads that hold it, in ascending order."""
    held = visible.located()
    union = np.unique(held[held != NO_ROW])
    if held.shape == (1, len(union)) and (held == union).all():
        return visible
    order = np.argsort(held, axis=1)
    found = np.stack(
        [np.searchsorted(row, union, sorter=each) for row, each in zip(held, order, strict=True)]
    )
    places = np.take_along_axis(order, found.clip(max=held.shape[1] - 1), 1)
    positions = np.where(np.take_along_axis(held, places, 1) == union, union, NO_ROW)
    return _Visible(taken(visible.keys, places), taken(visible.values, places), positions=positions)


def _for_each_lane(rope: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], joint: Any) -> Any:
    """Compute again, apart, a RoPE that would let one sequence's length change another's."""

    def part(value: Any, lane: int) -> Any:
        return value[lane : lane + 1] if isinstance(value, Tensor) else value

    parts = [
        rope.forward(*(part(x, lane) for x in args), **{name: part(x, lane) for name, x in kwargs.items()})
        for lane in range(len(joint if isinstance(joint, Tensor) else joint[0]))
    ]
    return torch.cat(parts) if isinstance(joint, Tensor) else tuple(map(torch.cat, zip(*parts, strict=True)))
