"""Lazy runs that find out whether a model's code suits our own kinds of cache. Nothing is evaluated."""

from typing import Any
from unittest import mock

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from exo_jupyter.engines.mlx.dataflow import PASSES, Dataflow, unevaluated
from exo_jupyter.engines.mlx.graph import dependencies
from exo_jupyter.engines.mlx.intercept import Model
from exo_jupyter.engines.mlx.kv_cache.encoding import Formats
from exo_jupyter.engines.mlx.kv_cache.pruned import Mask
from exo_jupyter.engines.mlx.kv_cache.rows import Cache, window_of
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import flatten
from exo_jupyter.engines.mlx.kv_cache.views import CacheView, replaced
from exo_jupyter.protocol.errors import LoadError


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
