"""Divides the dense families, the embedding and the head into slices of any size. All of it stays lazy."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from exo_jupyter.engines.intercept import Model, wrap
from exo_jupyter.engines.mlx.parallel.group import TensorParallelGroup
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Portion

Span = tuple[int, int]

# Their layers treat each group of heads, and each unit of the MLP, by itself. Other models reuse them.
_FAMILIES = {
    f"mlx_lm.models.{name}" for name in ("llama", "qwen2", "qwen3", "ministral3", "gemma2", "gemma3_text")
}
_MATRICES = (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding)
_GROUPED = ("weight", "scales", "biases")  # each has a row for every output, and follows the inputs along it


def is_dense(model: Model) -> bool:
    parts = [part for layer in model.layers for part in (layer, layer.get("self_attn"), layer.get("mlp"))]
    return all(type(part).__module__ in _FAMILIES for part in parts)


def divide_layer(layer: Any, portion: Portion) -> list[nn.Module]:
    """Keep one slice of a layer. Returns the matrices whose results are now only terms of a sum."""
    attention, mlp = layer.self_attn, layer.mlp
    heads, sharing = attention.n_heads, attention.n_heads // attention.n_kv_heads
    for matrix in (attention.q_proj, attention.k_proj, attention.v_proj):
        _keep_outputs(matrix, portion.heads, heads)
    _keep(attention.o_proj, _GROUPED, 1, portion.heads, heads)
    attention.n_heads = portion.heads[1] - portion.heads[0]
    attention.n_kv_heads = attention.n_heads // sharing
    width = len(mlp.up_proj.weight)
    for matrix in (mlp.gate_proj, mlp.up_proj):
        _keep_outputs(matrix, portion.mlp, width)
    _keep(mlp.down_proj, _GROUPED, 1, portion.mlp, width)
    return [attention.o_proj, mlp.down_proj]


def ends_of(model: Model) -> list[tuple[Any, str]]:
    """The embedding and, unless that serves as one, the head: each by its owner and its name."""
    found = [
        (owner, name)
        for name in ("embed_tokens", "lm_head")
        for owner in model.modules()
        if isinstance(owner.get(name), nn.Module)
    ]
    known = [name for _, name in found] in (["embed_tokens"], ["embed_tokens", "lm_head"])
    return found if known and all(isinstance(owner[name], _MATRICES) for owner, name in found) else []


def divide_ends(ends: list[tuple[Any, str]], span: Span, group: TensorParallelGroup) -> None:
    """Keep these rows of the embedding and the head, so that the model makes only those logits."""
    modules = [owner[name] for owner, name in ends]
    for module in modules:
        _keep_outputs(module, span, len(module.weight))

    def embed(look_up: Any, this: Any, tokens: mx.array) -> mx.array:
        ours = (tokens >= span[0]) & (tokens < span[1])
        return group.all_sum(mx.where(ours[..., None], look_up(this, mx.where(ours, tokens - span[0], 0)), 0))

    wrap(modules[0], embed)


def _keep_outputs(matrix: Any, span: Span, whole: int) -> None:
    _keep(matrix, (*_GROUPED, "bias"), 0, span, whole)


def _keep(matrix: Any, names: tuple[str, ...], axis: int, span: Span, whole: int) -> None:
    if not isinstance(matrix, _MATRICES):
        raise LoadError(f"A {type(matrix).__name__} cannot be divided among ranks. Use strategy='pipeline'.")
    for name in names:
        if (array := matrix.get(name)) is not None:
            (begin, ragged), (end, also) = (divmod(edge * array.shape[axis], whole) for edge in span)
            if ragged or also:
                raise LoadError("This split would cut through a quantisation group. Use strategy='pipeline'.")
            matrix[name] = array[:, begin:end] if axis else array[begin:end]
