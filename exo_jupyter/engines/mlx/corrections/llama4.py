"""Corrections for Llama 4's decoder.

mlx-lm's `llama4_text` lacks experts, chunks and the temperature, so `llama4` serves for both types. That one
takes the kinds of its layers to follow the published models' periods.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import ChunkedKVCache, KVCache
from mlx_lm.models.llama4 import MoE

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.intercept import override
from exo_jupyter.engines.mlx.corrections.correction import Config, Correction, Weights, renamed
from exo_jupyter.engines.mlx.corrections.wrappers import wrapped_in, wrapped_names


class _TurnedAndNormed(nn.Module):  # type: ignore[misc]
    """In the place of a RoPE and the norm after it, whose epsilon is fixed in mlx-lm."""

    def __init__(self, rope: nn.Module, eps: float) -> None:
        super().__init__()
        self.rope, self.eps = rope, eps

    def __call__(self, x: mx.array, offset: int = 0) -> mx.array:
        return mx.fast.rms_norm(self.rope(x, offset=offset), None, self.eps)


def _arguments(config: Config) -> Config:
    """All layers are built dense, and `_modules` gives them their experts."""
    if config["moe_layers"]:
        ConfigReader(config).expect("num_experts_per_tok", 1)
    return {"interleave_moe_layer_step": config["num_hidden_layers"] + 1, "use_qk_norm": False}


def _modules(model: Any, config: Config) -> None:
    decoder = model.language_model.model
    for index, layer in enumerate(model.layers):
        attention = layer.self_attn
        attention.use_rope = bool(config["no_rope_layers"][index])  # sic
        attention.pop("rope", None)
        if attention.use_rope:
            rope = nn.RoPE(attention.head_dim, traditional=True)
            attention.rope = _TurnedAndNormed(rope, config["rms_norm_eps"]) if config["use_qk_norm"] else rope
        if index in config["moe_layers"]:
            layer.feed_forward = MoE(decoder.args)
    chunks = [_chunk(kind, config) for kind in config["layer_types"]]
    override(model, "make_cache", lambda _: [ChunkedKVCache(size) if size else KVCache() for size in chunks])
    override(decoder, "__call__", _run_layers)


def _chunk(kind: str, config: Config) -> int:
    """0 for a layer that sees the whole context."""
    if kind == "full_attention":
        return 0
    if kind != "chunked_attention":
        raise Unsupported(f"its layer_types has {kind!r:.60}")
    size = ConfigReader(config).count("attention_chunk_size")
    return size if size < config["max_position_embeddings"] else 0


def _run_layers(decoder: Any, tokens: mx.array, caches: list[Any]) -> Any:
    hidden = decoder.embed_tokens(tokens)
    masks = {}
    for cache in caches:
        if chunked := isinstance(cache, ChunkedKVCache):
            cache.maybe_trim_front()
        if chunked not in masks:
            masks[chunked] = (_chunk_mask if chunked else create_attention_mask)(hidden, cache)
    for layer, cache in zip(decoder.layers, caches, strict=True):
        hidden = layer(hidden, masks[isinstance(cache, ChunkedKVCache)], cache=cache)
    return decoder.norm(hidden)


def _chunk_mask(hidden: mx.array, cache: Any) -> mx.array:
    end = cache.offset + hidden.shape[1]
    keys, queries = mx.arange(cache.start_position, end), mx.arange(cache.offset, end)[:, None]
    return (keys <= queries) & (keys >= queries - queries % cache.chunk_size)


def _tensors(weights: Weights, config: Config) -> Weights:
    """`output` is the head of what mlx-lm's `llama4_text` converted."""
    return wrapped_names(renamed(weights, (r"^output\.", "lm_head.")), config)


LLAMA4 = Correction(
    arguments=_arguments,
    nesting=wrapped_in("llama4"),
    modules=_modules,
    tensors=_tensors,
    honours={
        *("layer_types", "no_rope_layers", "no_rope_layer_interval", "moe_layers", "router_jitter_noise"),
        *("num_experts_per_tok", "num_local_experts"),  # also if no layer has experts
    },
)
