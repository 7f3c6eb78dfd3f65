"""Finds what only a model's code knows: its shape, its splits, and whether it runs a checkpoint rightly."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from msgspec.structs import replace

from exo_jupyter.engines.cache_format import row_bytes
from exo_jupyter.engines.checkpoint.folder import GROUP, Checkpoint, quantization_of
from exo_jupyter.engines.intercept import Model
from exo_jupyter.engines.mlx.dataflow import Dataflow, structure_of, trace
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import CacheLayout, cost_of
from exo_jupyter.engines.mlx.loading.architecture import as_load_error, skeleton
from exo_jupyter.engines.mlx.loading.dtypes import resolved
from exo_jupyter.engines.mlx.loading.lazy_tensors import main_dtype
from exo_jupyter.engines.mlx.loading.model_args import check_settings, reads_recorded
from exo_jupyter.engines.mlx.loading.weights import check_tensors
from exo_jupyter.engines.mlx.parallel import dense_slices
from exo_jupyter.engines.mlx.parallel.group import TensorParallelGroup
from exo_jupyter.engines.mlx.parallel.tensor_parallel import divide, dry_run
from exo_jupyter.engines.mlx.trials import check_cache_bits
from exo_jupyter.engines.shard_constraints import dense_split
from exo_jupyter.protocol.model_spec import (
    CacheCost,
    EngineFacts,
    EqualSlice,
    Portion,
    Structure,
    Survey,
    TensorSplit,
)

Found = Sequence[tuple[CacheCost, CacheLayout]]  # of each cache, in float32
ByLayer = Callable[[Found], tuple[tuple[CacheCost, ...], ...]]
_MOST_RANKS = 64  # each count takes a trial
_USUAL_GROUP = 128  # for a format that does not state one


def survey(checkpoint: Checkpoint, request: Survey) -> tuple[Structure, EngineFacts]:
    """The layers, vocabulary, legal cuts and caches of a model, from its config and its files' headers."""
    trust_remote_code, cache_bits = request.trust_remote_code, request.cache_bits
    build = partial(skeleton, checkpoint, trust_remote_code)
    with as_load_error(checkpoint):
        with reads_recorded() as read:
            model = build()
            flow = trace(model)
        check_settings(checkpoint.description, read)
        check_tensors(checkpoint, trust_remote_code)
        check_cache_bits(model, flow, cache_bits)
    stored = main_dtype(checkpoint).size
    width = {"auto": stored, "float32": 4}.get(resolved(checkpoint, request.dtype), 2)
    by_layer = partial(_caches, flow, width, cache_bits)
    with as_load_error(checkpoint):
        tensor_split = _tensor_split(checkpoint, build, by_layer) if request.strategy == "tensor" else None
    caches = by_layer([(use.cost, use.layout) for use in flow.caches])
    scale = _weight_scale(checkpoint, width / stored)
    # A CPU widens a matrix for each use. A quantised one has only its scales to widen, and holds them so.
    on_cpu = scale if checkpoint.bits or quantization_of(checkpoint.config) else min(scale, 1.0)
    return _structure(flow), EngineFacts(caches, on_cpu, tensor_split, gpu_weight_scale=scale)


def _structure(flow: Dataflow) -> Structure:
    def is_plain(cut: int) -> bool:
        return all(isinstance(each, mx.array) and each.ndim == 3 for each in flow.results[cut - 1])

    structure = structure_of(flow)
    return replace(structure, plain_cuts=tuple(filter(is_plain, structure.cuts)))


def _weight_scale(checkpoint: Checkpoint, widening: float) -> float:
    infos = filter(None, map(checkpoint.tensors.get, checkpoint.names))
    sizes = [checkpoint.held_bytes(info) for info in infos]
    share = sum(floats for _, floats in sizes) / max(1, sum(map(sum, sizes)))  # packed ones stay so
    return 1 + share * (widening - 1)


def _caches(
    flow: Dataflow, width: int, cache_bits: int | None, found: Found
) -> tuple[tuple[CacheCost, ...], ...]:
    """The skeleton ran in float32. Recurrent states mostly do so whatever the dtype."""
    layers: list[list[CacheCost]] = [[] for _ in flow.layers]
    for use, (cost, layout) in zip(flow.caches, found, strict=True):
        per_token = cost.per_token * width // 4
        if layout.has_rows:
            shapes = [shape for shape, _ in layout.fields.values()]
            per_token = sum(heads * row_bytes(size, cache_bits, width) for _, heads, _, size in shapes)
        layers[min(use.layers, default=0)].append(CacheCost(per_token, cost.window, cost.fixed))
    return tuple(map(tuple, layers))


def _tensor_split(checkpoint: Checkpoint, build: Callable[[], Model], by_layer: ByLayer) -> TensorSplit:
    """The tensor splits that a model allows, found by trying them on lazy weights."""
    model, config = build(), checkpoint.config
    group = _largest_group(checkpoint)
    if dense_slices.is_dense(model):
        return _dense(model.layers[0], group)
    if not hasattr(model, "shard"):
        return TensorSplit("mlx-lm has no code to divide its layers")
    heads, plain_head = config.get("num_attention_heads", 0), not config.get("model_file")
    counts = (ranks for ranks in range(2, min(heads, _MOST_RANKS) + 1) if heads % ranks == 0)
    trials = (_trial(build(), ranks, group, by_layer, plain_head) for ranks in counts)
    whole = ", in whole quantisation groups" if group > 1 else ""
    reason = f"mlx-lm gives every rank an equal part of its {heads} heads, of its keys and of its MLPs{whole}"
    return TensorSplit(reason, heads, equal=tuple(filter(None, trials)))


def _dense(layer: Any, group: int) -> TensorSplit:
    attention, mlp = layer.self_attn, len(layer.mlp.up_proj.weight)
    queries = len(attention.q_proj.weight)
    return dense_split(
        heads=attention.n_heads,
        kv_heads=attention.n_kv_heads,
        head_dim=queries // attention.n_heads,
        mlps=[mlp],
        mlp_weights=3 * mlp,
        output_group=_group_within(queries, group),
        down_group=_group_within(mlp, group),
    )


def _trial(model: Model, ranks: int, group: int, by_layer: ByLayer, plain_head: bool) -> EqualSlice | None:
    whole, ends = _layer_weights(model), dense_slices.ends_of(model) if plain_head else []
    try:
        divide(model, Portion((0, 0), (0, 0), (0, 1)), TensorParallelGroup(0, ranks), plain_head=plain_head)
        caches = dry_run(model)
    except Exception:  # `shard` checks little, and mostly it is the first call that fails
        return None
    held = _layer_weights(model)
    for name, weight in held.items():
        is_matrix = weight.ndim > 1 and whole[name].ndim > 1 and not name.endswith("bias")
        if is_matrix and weight.shape[-1] % _group_within(whole[name].shape[-1], group):
            return None
    share = sum(weight.size for weight in held.values()) / sum(weight.size for weight in whole.values())
    return EqualSlice(
        ranks,
        share,
        1 / ranks if ends else 1.0,
        by_layer([(cost_of(each), CacheLayout.of(each)) for each in caches]),
    )


def _layer_weights(model: Model) -> dict[str, Any]:
    return dict(tree_flatten([layer.parameters() for layer in model.layers]))


def _group_within(inputs: int, group: int) -> int:
    """A matrix whose inputs are not whole groups has smaller ones, or is left unquantised."""
    return next((size for size in (128, 64, 32, 16) if size <= group and inputs % size == 0), 1)


def _largest_group(checkpoint: Checkpoint) -> int:
    """Of the inputs that share a scale; 1 if nothing is quantised."""
    settings = quantization_of(checkpoint.config)
    if settings is None:
        return GROUP if checkpoint.bits else 1
    stated = [each.get("group_size") for each in (settings, *settings.values()) if isinstance(each, dict)]
    default = 32 if settings.get("quant_method") == "mxfp4" else _USUAL_GROUP
    return max((size for size in stated if isinstance(size, int)), default=default)
