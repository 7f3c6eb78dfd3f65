"""Corrections for recurrent and hybrid models. The two large groups have a module each."""

from typing import Any

import mlx.core as mx

from exo_jupyter.engines.mlx.corrections import delta_rule, state_space
from exo_jupyter.engines.mlx.corrections.correction import Config, Correction, assign
from exo_jupyter.engines.mlx.corrections.hybrid_steps import FULL, require_mixed, scale_parts
from exo_jupyter.engines.mlx.corrections.routing import EXPERT_SETTINGS, GROUPED


def _lfm2_arguments(config: Config) -> Config:
    """`layer_types` and `intermediate_size` have taken in the older settings, which mlx-lm would prefer."""
    require_mixed("layer_types", (kind == FULL for kind in config["layer_types"]))
    return {"full_attn_idxs": None, "block_ff_dim": None, "block_dim": config["hidden_size"]}


def _recurrent_gemma_arguments(config: Config) -> Config:
    require_mixed(
        "block_types", (kind == "attention" for kind in config["block_types"][: config["num_hidden_layers"]])
    )
    return {"embeddings_scale_by_sqrt_dim": False}


def _recurrent_gemma(model: Any, config: Config) -> None:
    """mlx-lm builds its layers with default sizes, and does not round the embedding's scale to bfloat16."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    for layer in model.layers:
        if layer.temporal_block_type == "recurrent":
            sizes = hidden, heads, config["lru_width"], config["conv1d_width"]
            layer.temporal_block = type(layer.temporal_block)(*sizes)
    assign(model, "*_pre_norm", eps=config["rms_norm_eps"])
    assign(model, "rope", dims=int(hidden // heads * config["partial_rotary_factor"]))
    scale_parts(model.model, embed_tokens=float(mx.array(hidden**0.5, mx.bfloat16)))


CORRECTIONS = {
    **delta_rule.CORRECTIONS,
    **state_space.CORRECTIONS,
    **dict.fromkeys(
        ("lfm2", "lfm2_moe"), Correction(arguments=_lfm2_arguments, honours=EXPERT_SETTINGS | GROUPED)
    ),
    "recurrent_gemma": Correction(
        arguments=_recurrent_gemma_arguments,
        modules=_recurrent_gemma,
        honours={"lru_width", "conv1d_width", "partial_rotary_factor", "w_init_variance_scale"},
        requires={"num_key_value_heads": 1},
    ),
}
