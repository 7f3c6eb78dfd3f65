"""Sliding windows for the layers that mlx-lm gives none, or another."""

import inspect
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from exo_jupyter.engines.intercept import override, wrap
from exo_jupyter.engines.mlx.kv_cache.rows import window_of


def install_windows(model: nn.Module, windows: Sequence[int]) -> None:
    """Give each layer its window, and a mask from its own cache: a model's loop makes one for many."""
    caches = make_prompt_cache(model)
    plain = {
        layer: window
        for layer, (cache, window) in enumerate(zip(caches, windows, strict=False))
        if type(cache) in (KVCache, RotatingKVCache)
    }
    if all(window_of(caches[layer]) == window for layer, window in plain.items()):
        return
    original = getattr(type(model), "make_cache", lambda this: [None] * len(caches))

    def make_cache(this: Any) -> list[Any]:
        made: list[Any] = original(this)
        for layer, window in plain.items():
            made[layer] = RotatingKVCache(max_size=window) if window else KVCache()
        return made

    override(model, "make_cache", make_cache)
    for layer in plain:
        _mask_by_own_cache(model.layers[layer])


def _mask_by_own_cache(layer: nn.Module) -> None:
    _, *names = inspect.signature(type(layer).__call__).parameters
    mask_name = next(name for name in names if name.endswith("mask"))

    def call(original: Any, this: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        spelled = isinstance(given.get(mask_name), mx.array)  # some attentions cannot take "causal"
        tokens = given[names[0]].shape[-2]
        given[mask_name] = given["cache"].make_mask(tokens, return_array=spelled, window_size=None)
        return original(this, **given)

    wrap(layer, call)
