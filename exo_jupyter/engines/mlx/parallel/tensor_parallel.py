"""One rank's slice of a model: making it, and where it lies in the whole."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers import distributed
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache
from msgspec.structs import replace

from exo_jupyter.engines.base import TensorShare, TensorSlice
from exo_jupyter.engines.checkpoint.adapter import Place
from exo_jupyter.engines.cuts import PASSES
from exo_jupyter.engines.intercept import Model, restore, wrap
from exo_jupyter.engines.mlx.cache_tensors import CacheTensors, contents_of
from exo_jupyter.engines.mlx.dataflow import trace, unevaluated
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import flatten
from exo_jupyter.engines.mlx.parallel import dense_slices
from exo_jupyter.engines.mlx.parallel.group import TensorParallelGroup, uncompiled
from exo_jupyter.engines.mlx.probes.probe_sites import find_sites
from exo_jupyter.protocol.llm.weights import MatrixRole
from exo_jupyter.protocol.model_spec import LayerFacts, Portion

# What `shard` leaves, as the plain matrices that batching and BLAS know, and whether a sum must follow.
_PLAIN = {
    distributed.AllToShardedLinear: (nn.Linear, False),
    distributed.ShardedToAllLinear: (nn.Linear, True),
    distributed.QuantizedAllToShardedLinear: (nn.QuantizedLinear, False),
    distributed.QuantizedShardedToAllLinear: (nn.QuantizedLinear, True),
}


class ModelSlice:
    """Narrows `model`, which must still be lazy, to one rank's slice, and knows its place in the whole."""

    def __init__(self, model: Model, share: TensorShare, *, plain_head: bool) -> None:
        portion, self._peers = share
        with uncompiled():
            flow = trace(model)
            self._whole = contents_of(flow, model.layers)
            self._sites = find_sites(model, flow, self._whole, range(len(model.layers)))
        self._portion, self._vocab_size = portion, flow.vocab_size
        self._segments = [_convolved(layer) for layer in model.layers]
        self._before = Fraction(self._peers.rank, self._peers.size)  # the share of the heads
        self._is_dense = dense_slices.is_dense(model)
        if self._is_dense:
            self._before = Fraction(portion.heads[0], model.layers[0].self_attn.n_heads)
        self._repeats = self._peers.rank > 0 and not (plain_head and dense_slices.ends_of(model))
        self._group = TensorParallelGroup(self._peers.rank, self._peers.size)
        self._partial = divide(model, portion, self._group, plain_head=plain_head)
        dry_run(model)

    def add_sums(self) -> None:
        """Add the all-reduces. Call it last, once the matrices have their ways to compute a product."""
        for matrix in self._partial:
            wrap(matrix, lambda product, this, x: self._group.all_sum(product(this, x)))

    @contextmanager
    def beneath_sums(self) -> Iterator[None]:
        """Within this, what a matrix is made to add to its product becomes part of its term of the sum."""
        for matrix in self._partial:
            restore(matrix)
        try:
            yield
        finally:
            self.add_sums()

    def joined(self) -> AbstractContextManager[None]:
        """Within this, calls of the model exchange their sums."""
        return self._group.joined(self._peers)

    def columns(self, logits: mx.array) -> mx.array:
        """This rank's columns of the logits. Where the head is not divided, all count as rank 0's."""
        return mx.zeros((len(logits), 0)) if self._repeats else logits

    def whole(self, layer: int, facts: LayerFacts) -> LayerFacts:
        main, sites, unserved = self._whole[layer].main, self._sites[layer], dict(facts.unserved)
        if self._peers.size > 1 and facts.neurons == sites.neurons:
            unserved.setdefault(
                "neurons", "a tensor split leaves its MLP whole (strategy='pipeline' serves it)"
            )
        kv_heads = main.layout.kv_heads if main else 0
        return replace(facts, heads=sites.heads, kv_heads=kv_heads, neurons=sites.neurons, unserved=unserved)

    def cache_slices(self, ours: CacheTensors) -> dict[str, TensorSlice]:
        cache_slices = {}
        for part, whole in zip(ours.parts, self._whole[ours.layer].parts, strict=True):
            for field, (shape, _) in part.layout.fields.items():
                for axis, (held, size) in enumerate(zip(shape, whole.layout.fields[field][0], strict=True)):
                    if held != size:
                        indices = tuple(self._indices(ours.layer, held, size))
                        cache_slices[part.names[field]] = TensorSlice(
                            axis - (part.layout.kind == "rows"), size, indices
                        )
        return cache_slices

    def matrix_slice(self, role: MatrixRole, layer: int, ours: LayerFacts, held: int) -> TensorSlice:
        """Where this rank's `held` rows of a matrix lie. `ours` are the facts of its slice of the layer."""
        whole = self.whole(layer, ours)
        match role:
            case "embedding" | "unembedding":
                size, first = self._vocab_size, self._portion.vocabulary[0]
            case "mlp_output":
                start, stop = self._portion.mlp  # empty if the model's own code made equal slices
                size, first = whole.neurons, start if start < stop else self._peers.rank * held
            case _:
                is_shared = role in ("key", "value")
                heads, own = (facts.kv_heads if is_shared else facts.heads for facts in (whole, ours))
                size, first = heads * (held // own), int(self._before * heads) * (held // own)
        return TensorSlice(0, size, range(size) if held == size else range(first, first + held))

    def axis_indices(self, place: Place, held: int, size: int) -> Sequence[int]:
        """Where this rank's `held` outputs or inputs of a matrix should lie, if its family is like others."""
        if held == size:
            return range(size)
        if isinstance(place, str):
            first = self._portion.vocabulary[0]
        elif self._is_dense:
            first = self._portion.mlp[0] if place[1].startswith("mlp.") else int(self._before * size)
        elif sum(self._segments[place[0]]) == size:
            return list(self._indices(place[0], held, size))
        else:
            first = int(self._before * size) // held * held  # ranks may share a key-value head
        return range(first, first + held)

    def _indices(self, layer: int, held: int, size: int) -> Iterator[int]:
        """Ranks that outnumber the key-value heads share them."""
        segments = self._segments[layer] if sum(self._segments[layer]) == size else (size,)
        for begin, end in pairwise(accumulate(segments, initial=0)):
            first = begin + int(self._before * (end - begin))
            yield from range(first, first + (end - begin) * held // size)


def divide(
    model: Model, portion: Portion, group: TensorParallelGroup, *, plain_head: bool
) -> list[nn.Module]:
    """Keep one slice. Returns the matrices that need a sum. With `plain_head`, each logit stands alone."""
    ends, before = dense_slices.ends_of(model) if plain_head else [], dict(tree_flatten(model.parameters()))
    with mx.stream(mx.cpu), unevaluated():  # as for a cast, the GPU must not wait for the disk
        if dense_slices.is_dense(model):
            partial = [
                matrix for layer in model.layers for matrix in dense_slices.divide_layer(layer, portion)
            ]
        else:
            partial = _shard_layers(model, ends, group)
        for matrix in partial if group.rank() else ():
            matrix.pop("bias", None)  # the sum must have it once
        if ends:
            dense_slices.divide_ends(ends, portion.vocabulary, group)
        # A plain slice would keep the whole tensor alive.
        cut = [(name, w) for name, w in tree_flatten(model.parameters()) if w is not before.get(name)]
        model.update(tree_unflatten([(name, mx.contiguous(weight)) for name, weight in cut]))
    return partial


def dry_run(model: Model) -> list[Cache]:
    """The caches after a divided model's first calls, which stay lazy."""
    caches = make_prompt_cache(model)
    with unevaluated(), uncompiled():
        for tokens in PASSES:
            model(mx.zeros((1, tokens), mx.int32), cache=caches)
    return list(flatten(caches))


def _shard_layers(model: Model, ends: list[tuple[Any, str]], group: TensorParallelGroup) -> list[nn.Module]:
    kept = [owner[name] for owner, name in ends]
    model.shard(group)
    model.eval()  # new modules begin in training mode
    for (owner, name), module in zip(ends, kept, strict=True):
        if owner[name] is not module:  # such a head would send its logits to all ranks
            owner[name], owner.sharding_group = module, None
    partial = []
    for module in model.modules():
        if type(module) in _PLAIN:
            kind, is_partial = _PLAIN[type(module)]
            object.__setattr__(module, "__class__", kind)
            partial += [module] * is_partial
    return partial


def _convolved(layer: Any) -> tuple[int, ...]:
    """A linear attention keeps its latest queries, keys and values side by side, and divides each."""
    for module in layer.modules():
        if hasattr(module, "conv_dim") and hasattr(module, "key_dim"):
            return module.key_dim, module.key_dim, module.conv_dim - 2 * module.key_dim
        if "qkv_conv" in module:
            return (module.projection_dim,) * 3
    return ()
