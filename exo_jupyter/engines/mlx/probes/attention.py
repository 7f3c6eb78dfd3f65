"""Catches a layer's attention as it runs, and works out the scores and weights that its kernel never stores.

`rows` are indices of queries. Scores and weights are float32 [heads, rows, keys].
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any
from unittest import mock

import mlx.core as mx

from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.engines.mlx.kv_cache.views import CacheView, mask_for
from exo_jupyter.engines.mlx.probes.operators import operators_intercepted

Edit = Callable[[mx.array], mx.array]
Rows = tuple[mx.array, mx.array]  # keys and values, each [1, kv_heads, rows, dim]
Update = Callable[[mx.array, mx.array], Rows]  # a cache's `update_and_fetch`


@dataclass(frozen=True)
class FusedAttention:
    """A call of `mx.fast.scaled_dot_product_attention`."""

    output: mx.array  # [1, heads, tokens, dim]
    queries: mx.array  # [1, heads, tokens, dim]
    keys: mx.array  # [1, kv_heads, keys, dim]
    values: mx.array
    scale: float
    mask: mx.array | str | None
    sinks: mx.array | None  # [heads]: a score that takes part in the softmax, and has no value
    picked: mx.array | None  # which of the cache's rows the keys are, if an indexer gathered them

    @property
    def heads(self) -> int:
        return int(self.queries.shape[1])

    def scores(self, rows: mx.array) -> mx.array:
        queries = self.queries[0][:, rows].astype(mx.float32) * self.scale
        scores = _grouped_product(queries, self.keys[0].swapaxes(1, 2))
        tokens, n_keys = self.queries.shape[2], self.keys.shape[2]
        if self.mask is None:
            return scores
        if isinstance(self.mask, str):  # "causal", with the last query at the last key
            mask = mx.arange(n_keys) <= rows[:, None] + (n_keys - tokens)
        else:
            mask = mx.broadcast_to(self.mask, (1, self.heads, tokens, n_keys))[0][:, rows]
        return mx.where(mask, scores, -mx.inf) if mask.dtype == mx.bool_ else scores + _widened(mask)

    def weights(self, scores: mx.array) -> mx.array:
        if self.sinks is None:
            return _softmax(scores)
        sinks = mx.broadcast_to(self.sinks.astype(mx.float32)[:, None, None], (*scores.shape[:2], 1))
        return _softmax(mx.concatenate([scores, sinks], axis=-1))[..., :-1]

    def outputs(self, weights: mx.array) -> mx.array:
        """The rows of `output` that these weights give."""
        return _grouped_product(weights, self.values[0])


@dataclass(frozen=True)
class EagerAttention:
    """A softmax that the layer calls itself, such as after capping the scores."""

    output: mx.array  # the weights, [1, heads in one or two axes, tokens, keys]
    keys: mx.array  # the scores, which are made from them
    picked: None = None

    @property
    def heads(self) -> int:
        return prod(self.keys.shape[:-2])

    def scores(self, rows: mx.array) -> mx.array:
        return _widened(self.keys.flatten(0, -3)[:, rows])

    def weights(self, scores: mx.array) -> mx.array:
        return _softmax(scores)

    def outputs(self, weights: mx.array) -> mx.array:
        return weights


Attention = FusedAttention | EagerAttention


def reweighted(attention: Attention, rows: mx.array, weights: mx.array, changed: mx.array) -> mx.array:
    """The output of `attention` with other weights for some queries. `changed` is [heads, rows].

    A head's output for a query whose weights have not changed keeps its bits. Its gradient still goes by
    way of `weights`.
    """
    output = attention.output.flatten(0, -3)
    computed = attention.outputs(weights)
    kept = mx.stop_gradient(output[:, rows]) + (computed - mx.stop_gradient(computed))
    replaced = mx.where(changed[..., None], computed, kept).astype(output.dtype)
    places = mx.broadcast_to(rows[:, None], replaced.shape)
    return mx.put_along_axis(output, places, replaced, axis=1).reshape(attention.output.shape)


@contextmanager
def attention_intercepted(
    tokens: int, attend: Callable[[Attention], mx.array], edit_queries: Edit = lambda queries: queries
) -> Iterator[None]:
    """Each attention over `tokens` queries gives what `attend` returns for its output.

    MLX's kernel takes its queries from `edit_queries`. Model code looks these functions up as it calls them.
    """
    fused, softmax, take = mx.fast.scaled_dot_product_attention, mx.softmax, mx.take_along_axis
    gathered: list[tuple[mx.array, mx.array]] = []

    def on_fused(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        q = edit_queries(q)
        output = fused(q, k, v, **options)
        picked = next((indices[0, 0, :, 0] for result, indices in gathered if result is k), None)
        scale, mask, sinks = options["scale"], mask_for(q, k, options.get("mask")), options.get("sinks")
        return attend(FusedAttention(output, q, k, v, scale, mask, sinks, picked))

    def on_softmax(scores: mx.array, *args: Any, **options: Any) -> mx.array:
        output = softmax(scores, *args, **options)
        is_attention = scores.ndim >= 4 and scores.shape[-2] == tokens
        return attend(EagerAttention(output, scores)) if is_attention else output

    def on_take(array: mx.array, indices: mx.array, *args: Any, **options: Any) -> mx.array:
        gathered.append((take(array, indices, *args, **options), indices))
        return gathered[-1][0]

    with (
        mock.patch.object(mx.fast, "scaled_dot_product_attention", on_fused),
        mock.patch.multiple(mx, softmax=on_softmax, take_along_axis=on_take),
    ):
        yield


@contextmanager
def updates_intercepted(cache: Cache, store: Callable[[Update, mx.array, mx.array], Rows]) -> Iterator[None]:
    """Send new keys and values to `store`. Through a view they come twice: as they are, and then encoded."""

    def intercepted(original: Any) -> Any:
        def update(this: Any, keys: mx.array, values: mx.array) -> Any:
            if (this.cache if type(this) is CacheView else this) is cache:
                return store(partial(original, this), keys, values)
            return original(this, keys, values)

        return update

    with ExitStack() as stack:
        for kind in (CacheView, type(cache)):
            stack.enter_context(
                mock.patch.object(kind, "update_and_fetch", intercepted(kind.update_and_fetch))
            )
        yield


def scaling_intercepted(edit: Edit) -> AbstractContextManager[None]:
    """Pass each array of heads that is multiplied by a number through `edit`.

    An eager attention does that to its queries, and it is the first that it does after updating its cache.
    """

    def multiply(product: Any, array: mx.array, factor: Any) -> Any:
        return product(edit(array) if array.ndim == 4 and isinstance(factor, float) else array, factor)

    return operators_intercepted(["__mul__", "__rmul__"], multiply)


def _grouped_product(by_head: mx.array, by_kv_head: mx.array) -> mx.array:
    """[heads, rows, n] times [kv_heads, n, m], in float32."""
    (heads, rows, n), (kv_heads, _, m) = by_head.shape, by_kv_head.shape
    grouped = by_head.reshape(kv_heads, heads // kv_heads * rows, n)
    return (grouped @ by_kv_head.astype(mx.float32)).reshape(heads, rows, m)


def _widened(scores: mx.array) -> mx.array:
    """In float32, with -inf where a model has masked a place by its type's lowest number."""
    return mx.where(scores < mx.finfo(scores.dtype).min / 2, -mx.inf, scores.astype(mx.float32))


def _softmax(scores: mx.array) -> mx.array:
    """Spelled out, since `mx.softmax` is being listened to. A query that sees no key has no weights."""
    largest = mx.maximum(scores.max(axis=-1, keepdims=True), mx.finfo(mx.float32).min)
    shifted = scores - mx.stop_gradient(largest)
    powers = mx.where(shifted < -100, 0, mx.exp(shifted))
    total = powers.sum(axis=-1, keepdims=True)
    return powers / mx.where(total == 0, 1, total)
