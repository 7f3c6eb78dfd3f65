"""Which tensor splits a model allows, found from its config by trying them on lazy weights."""

from collections.abc import Callable, Sequence
from typing import Any

from mlx.utils import tree_flatten

from exo_jupyter.engines.checkpoint.folder import Checkpoint, quantization_of
from exo_jupyter.engines.checkpoint.quantising import GROUP
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import cost_of
from exo_jupyter.engines.mlx.loading.architecture import Model
from exo_jupyter.engines.mlx.parallel import dense_slices
from exo_jupyter.engines.mlx.parallel.group import TensorParallelGroup
from exo_jupyter.engines.mlx.parallel.tensor_parallel import divide, dry_run
from exo_jupyter.engines.shard_constraints import dense_division
from exo_jupyter.protocol.model_spec import CacheCost, EqualSlice, Portion, TensorSplit

ByLayer = Callable[[Sequence[CacheCost]], tuple[tuple[CacheCost, ...], ...]]  # from each cache's cost

_MOST_RANKS = 64  # each count takes a trial
_USUAL_GROUP = 128  # for a format that does not state one


def division(checkpoint: Checkpoint, build: Callable[[], Model], by_layer: ByLayer) -> TensorSplit:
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
    return dense_division(
        heads=attention.n_heads,
        kv_heads=attention.n_kv_heads,
        head_dim=queries // attention.n_heads,
        mlp=mlp,
        mlp_matrices=3,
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
        ranks, share, 1 / ranks if ends else 1.0, by_layer([cost_of(cache) for cache in caches])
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
