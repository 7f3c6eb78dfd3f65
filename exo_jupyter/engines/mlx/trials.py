"""Lazy runs that find out whether a model's code suits our own kinds of cache. Nothing is evaluated."""

from contextlib import ExitStack
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from exo_jupyter.engines.cuts import PASSES
from exo_jupyter.engines.intercept import Model, overridden
from exo_jupyter.engines.mlx.boundary import leaves, map_arrays
from exo_jupyter.engines.mlx.dataflow import Dataflow, unevaluated
from exo_jupyter.engines.mlx.graph import dependencies
from exo_jupyter.engines.mlx.kv_cache.encoding import Formats
from exo_jupyter.engines.mlx.kv_cache.lanes import Lanes
from exo_jupyter.engines.mlx.kv_cache.pruned import Mask
from exo_jupyter.engines.mlx.kv_cache.rows import Cache, window_of
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import CachePlan, SequenceCaches, flatten
from exo_jupyter.engines.mlx.kv_cache.views import CacheView, replaced
from exo_jupyter.engines.mlx.parallel.pipeline_parallel import sent_shapes
from exo_jupyter.protocol.errors import LoadError

_LANES = 11  # no axis of a model is likely to have this size, so a wrong broadcast fails


def check_cache_bits(model: Model, flow: Dataflow, bits: int | None) -> None:
    """Raises LoadError unless the model has rows, and all of them can be encoded."""
    if bits and (reason := _obstacle_to_encoding(model, flow, bits)):
        raise LoadError(f"This model cannot have cache_bits={bits}: {reason}. Leave out cache_bits.")


def _obstacle_to_encoding(model: Model, flow: Dataflow, bits: int) -> str | None:
    if any(use.layout.kind == "own" and use.layout.fields for use in flow.caches):
        return "its cache is of the model's own kind, whose layout only the model knows"
    if not any(use.layout.has_rows for use in flow.caches):
        return "it holds no keys or values, only a recurrent state"
    try:
        _run_on_views(model, flow, lambda _, cache, formats: CacheView(cache, formats), bits)
    except (TypeError, AttributeError):
        return "its code reaches into the arrays of its cache"
    return None


def maskable_by_head(model: Model, flow: Dataflow) -> set[int]:
    """The caches whose keys and values go only to MLX's attention, and with their own mask."""
    trial = _HeadTrial()
    try:
        with mock.patch.object(mx.fast, "scaled_dot_product_attention", trial.attend):
            trial.others += _run_on_views(model, flow, lambda *args: _Witness(trial, *args))
    except Exception:  # such a model still evicts from all heads at once
        return set()
    (strays,) = dependencies([trial.others], [array for _, pair in trial.fetched for array in pair])
    return trial.attended - {trial.fetched[place // 2][0].index for place in strays}


def batch_edges(model: Model, flow: Dataflow) -> set[int]:
    """The layers before which a shard may begin or end, and still run a decode batch in one call.

    It has none if the model's code cannot take a batch. Ask only for a model that can evict.
    """
    if not flow.in_order or not all(use.layout.has_rows or not use.layout.fields for use in flow.caches):
        return set()
    try:
        lanes, results, logits = _run_in_lanes(model, flow)
    except Exception:  # it is batched by its matrix products alone
        return set()
    if logits.shape != (_LANES, 1, flow.vocab_size) or not _heeds_masks(flow, lanes, results):
        return set()
    inner = {layer + 1 for layer, result in enumerate(results) if _is_separable(flow, layer, result)}
    return {0, len(results), *inner}


def _run_in_lanes(model: Model, flow: Dataflow) -> tuple[Lanes, list[Any], mx.array]:
    """The graph is cut after each layer, whose result is returned."""
    plan = CachePlan([use.layout for use in flow.caches], [], [])  # blanks are quicker to make than to move
    caches, lanes = SequenceCaches([], plan), Lanes(make_prompt_cache(model), plan)
    caches.length = PASSES[0]
    lanes.rebuild(dict.fromkeys(range(_LANES), caches), caches.capacities())
    for cache, layout in zip(lanes.single, plan.layouts, strict=True):
        for name, ((_, heads, _, width), dtype) in layout.fields.items():
            setattr(cache, name, mx.zeros((_LANES, heads, cache.columns.positions.shape[1], width), dtype))
    results = []

    def call_layer(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        results.append(original(*args, **kwargs))
        return map_arrays(lambda _, array: mx.zeros(array.shape, array.dtype), results[-1])

    with unevaluated(), ExitStack() as stack:
        for layer in model.layers:
            stack.enter_context(overridden(layer, call_layer))
        with lanes.extended() as full:
            return lanes, results, model(mx.zeros((_LANES, 1), mx.int32), cache=full)


def _heeds_masks(flow: Dataflow, lanes: Lanes, results: list[Any]) -> bool:
    """Whether each layer takes the mask of its own columns. Code for one token may well take none."""
    masks = [(window, mask) for window, each in lanes.columns.items() for mask in each.masks.values()]
    streams = [[next(leaves(result))[1]] for result in results]
    taken = [{masks[place][0] for place in found} for found in dependencies(streams, [m for _, m in masks])]
    return all(
        taken[layer] == {use.layout.window}
        for use in flow.caches
        for layer in use.layers
        if use.layout.has_rows
    )


def _is_separable(flow: Dataflow, layer: int, result: Any) -> bool:
    """Whether all that a layer sends on has the lanes along its first axis."""
    alone = sent_shapes(flow, layer)
    has_values = any(leaf is not None and not isinstance(leaf, mx.array) for _, leaf in leaves(result))
    if has_values or any(shape[:1] != (1,) for shape in alone):
        return False
    return sent_shapes(flow, layer, result) == [(_LANES, *shape[1:]) for shape in alone]


def _run_on_views(model: Model, flow: Dataflow, view: Any, bits: int | None = None) -> list[mx.array]:
    full = make_prompt_cache(model)
    views = {
        id(cache): view(index, cache, use.layout.formats(bits))
        for index, (cache, use) in enumerate(zip(flatten(full), flow.caches, strict=True))
        if use.layout.has_rows
    }
    viewed = replaced(full, lambda cache: views.get(id(cache), cache))
    with unevaluated():
        return [model(mx.zeros((1, tokens), mx.int32), cache=viewed) for tokens in PASSES]


class _HeadTrial:
    def __init__(self) -> None:
        self.masks: list[tuple[mx.array, int]] = []  # each with its window
        self.fetched: list[tuple[_Witness, tuple[mx.array, mx.array]]] = []
        self.attended: set[int] = set()
        self.others: list[mx.array] = []  # none of these may be computed from a cache's rows

    def attend(self, q: mx.array, k: mx.array, v: mx.array, *, mask: Mask = None, **_: Any) -> mx.array:
        owner = next((each for each, (keys, values) in self.fetched if keys is k and values is v), None)
        self.others += [q] if owner and self._is_own(mask, owner) else [q, k, v]
        if owner:
            self.attended.add(owner.index)
        return mx.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)

    def _is_own(self, mask: Mask, owner: "_Witness") -> bool:
        if not isinstance(mask, mx.array):
            return True
        return any(made is mask and window == window_of(owner.cache) for made, window in self.masks)


class _Witness(CacheView):
    """Tells a trial of each mask that it makes and each row that it hands out."""

    __slots__ = ("_trial", "index")

    def __init__(self, trial: _HeadTrial, index: int, cache: Cache, formats: Formats) -> None:
        super().__init__(cache, formats)
        self._trial, self.index = trial, index

    def make_mask(self, tokens: int, window_size: int | None = None, return_array: bool = False) -> mx.array:
        window, earlier = window_of(self.cache), self.cache.offset
        mask = mx.ones((tokens, (min(earlier, window - 1) if window else earlier) + tokens), mx.bool_)
        self._trial.masks.append((mask, window_size or window))
        return mask

    def _handed_out(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        pair = mx.zeros(keys.shape, keys.dtype), mx.zeros(values.shape, values.dtype)
        self._trial.others += [keys, values]
        self._trial.fetched.append((self, pair))
        return pair
