"""Corrections for Mamba, and the models that mix it with attention."""

import math
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.activations import swiglu

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader
from exo_jupyter.engines.intercept import override
from exo_jupyter.engines.mlx.corrections.correction import Config, Correction, Weights, assign, named, renamed
from exo_jupyter.engines.mlx.corrections.experts import (
    EXPERT_SETTINGS,
    GROUPED,
    best,
    route_by_groups,
    weighted_sum,
)
from exo_jupyter.engines.mlx.corrections.hybrid import FULL, LINEAR, require_mixed, scale_inputs, scale_parts

# These only start a training run, or choose among kernels and their precision.
_NO_EFFECT = {
    *("time_step_min", "time_step_max", "time_step_floor", "time_step_scale", "time_step_init_scheme"),
    *("rescale_prenorm_residual", "residual_in_fp32", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap"),
    *("use_mamba_kernels", "use_mambapy", "use_associative_scan", "chunk_size", "mamba_chunk_size"),
}


def _step_limit(config: Config) -> tuple[float, ...]:
    return tuple(config["time_step_limit"] or (0.0, math.inf))


def _group_norms(model: Any, groups: int, eps: float) -> None:
    """Mamba-2 normalises each group of heads by itself, and mlx-lm all of them together."""

    def call(this: Any, x: mx.array, gate: mx.array) -> mx.array:
        gate_last = getattr(this, "norm_before_gate", False)
        grouped = mx.unflatten(x if gate_last else swiglu(gate, x), -1, (groups, -1))
        normed: mx.array = this.weight * mx.fast.rms_norm(grouped, None, eps).flatten(-2)
        return swiglu(gate, normed) if gate_last else normed

    for norm in named(model, "mixer.norm", "mamba.norm") if groups > 1 else ():
        override(norm, "__call__", call)


def _mamba(model: Any, config: Config) -> None:
    """Its norms have MLX's default epsilon."""
    for pattern in ("norm", "norm_f"):
        assign(model, pattern, eps=config["layer_norm_epsilon"])


def _mamba2(model: Any, config: Config) -> None:
    _mamba(model, config)
    _group_norms(model, config["n_groups"], config["layer_norm_epsilon"])


def _mamba_tensors(weights: Weights, _: Config) -> Weights:
    return renamed(weights, (r"^backbone\.embedding\.", "backbone.embeddings."))


def _falcon_h1(model: Any, config: Config) -> None:
    """mlx-lm folds the multipliers into the weights, which rounds those, and misses the keys' and values'."""
    assign(model, "mamba", time_step_limit=_step_limit(config))
    _group_norms(model, config["mamba_n_groups"], config["rms_norm_eps"])

    def sanitize(this: Any, weights: Weights) -> Weights:
        convolutions = {name: each for name, each in weights.items() if name.endswith("conv1d.weight")}
        folded = all(each.shape[-1] == 1 for each in convolutions.values())  # mlx-lm has converted it
        _multiply_attention(this, config, folded)
        if folded:
            return weights
        _multiply_others(this, config)
        return weights | {name: each.moveaxis(2, 1) for name, each in convolutions.items()}

    override(model, "sanitize", sanitize)


def _multiply_attention(model: Any, config: Config, folded: bool) -> None:
    """The keys and values stay without their multipliers, as cache files have them."""
    before, after = config["attention_in_multiplier"], config["attention_out_multiplier"]
    for attention in named(model, "self_attn"):
        attention.scale *= config["key_multiplier"] * (1 if folded else before**2)
        scale_inputs(attention, o_proj=before)
        scale_parts(attention, o_proj=1 if folded else after)


def _multiply_others(model: Any, config: Config) -> None:
    inner, state = model.args.mamba_d_ssm, config["mamba_n_groups"] * config["mamba_d_state"]
    sections = np.repeat(config["ssm_multipliers"], [inner, inner, state, state, config["mamba_n_heads"]])
    projected = mx.array((sections * config["ssm_in_multiplier"]).astype(np.float32))
    gate, down = config["mlp_multipliers"]
    for layer in model.layers:
        scale_parts(layer.mamba, in_proj=projected, out_proj=config["ssm_out_multiplier"])
        scale_parts(layer.feed_forward, gate_proj=gate, down_proj=down)
    scale_parts(
        model.model, embed_tokens=config["embedding_multiplier"], final_layernorm=config["lm_head_multiplier"]
    )
    model.args.embedding_multiplier = model.args.lm_head_multiplier = 1.0  # a tied head would undo them


def _granite_arguments(config: Config) -> Config:
    width = "intermediate_size" if config["num_local_experts"] else "shared_intermediate_size"
    return {
        "layer_types": ["mamba" if kind == LINEAR else "attention" for kind in config["layer_types"]],
        "position_embedding_type": "rope" if config["position_embedding_type"] == "rope" else "nope",
        "intermediate_size": config[width],
        "time_step_limit": _step_limit(config),
    }


def _jamba_arguments(config: Config) -> Config:
    period, offset = config["attn_layer_period"], config["attn_layer_offset"]
    attends = (index % period == offset for index in range(config["num_hidden_layers"]))
    require_mixed("attn_layer_period and attn_layer_offset", attends)
    # mlx-lm adds the experts' offset where it should subtract it.
    return {"expert_layer_offset": -config["expert_layer_offset"], "layers_block_type": None}


def _jamba(model: Any, _: Config) -> None:
    """The chosen experts keep their shares of the softmax over all. mlx-lm makes those add up to one."""

    def call(this: Any, x: mx.array) -> mx.array:
        shares = mx.softmax(this.router(x), axis=-1, precise=True)
        chosen = best(shares, this.num_experts_per_tok)
        return weighted_sum(this.switch_mlp(x, chosen), mx.take_along_axis(shares, chosen, axis=-1))

    for block in named(model, "feed_forward"):
        if "router" in block:
            override(block, "__call__", call)


def _nemotron_h_arguments(config: Config) -> Config:
    ConfigReader(config).expect("sliding_window")
    mixers = [kind for kind in config["layers_block_type"] if kind in (FULL, LINEAR)]
    require_mixed("layers_block_type", (kind == FULL for kind in mixers))
    return {"hybrid_override_pattern": None, "mamba_proj_bias": config["use_bias"], "attention_bias": False}


_MAMBA = Correction(
    modules=_mamba,
    tensors=_mamba_tensors,
    honours={*_NO_EFFECT, "layer_norm_epsilon", "expand"},
    requires={"rescale_prenorm_residual": False},  # transformers would rescale even the trained weights
)
_GRANITE_MIXER = {  # Granite 4.0 Micro has none
    f"mamba_{each}"
    for each in ("n_heads", "n_groups", "d_state", "d_head", "d_conv", "expand", "conv_bias", "proj_bias")
} | {"time_step_limit"}
_MULTIPLIERS = {
    *("embedding_multiplier", "lm_head_multiplier", "mlp_multipliers", "ssm_multipliers", "key_multiplier"),
    *("attention_in_multiplier", "attention_out_multiplier", "ssm_in_multiplier", "ssm_out_multiplier"),
}

CORRECTIONS = {
    **dict.fromkeys(("mamba", "falcon_mamba"), _MAMBA),
    "mamba2": replace(
        _MAMBA,
        arguments=lambda config: {
            "intermediate_size": config["num_heads"] * config["head_dim"],
            "ssm_state_size": None,
        },
        modules=_mamba2,
    ),
    "falcon_h1": Correction(
        arguments=lambda config: {"mamba_d_ssm": config["mamba_n_heads"] * config["mamba_d_head"]},
        modules=_falcon_h1,
        honours={*_NO_EFFECT, *_MULTIPLIERS, "time_step_limit", "mamba_expand", "mamba_norm_before_gate"},
        # A bias would need multipliers of its own.
        requires=dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), False),
    ),
    "granitemoehybrid": Correction(
        arguments=_granite_arguments,
        modules=lambda model, config: _group_norms(model, config["mamba_n_groups"], config["rms_norm_eps"]),
        tensors=lambda weights, _: renamed(weights, (r"\.router\.weight$", ".router.layer.weight")),
        honours={*_NO_EFFECT, *EXPERT_SETTINGS, *_GRANITE_MIXER, "num_hidden_layers"},
    ),
    "jamba": Correction(arguments=_jamba_arguments, modules=_jamba, honours=_NO_EFFECT | EXPERT_SETTINGS),
    "nemotron_h": Correction(
        arguments=_nemotron_h_arguments,
        modules=route_by_groups,
        tensors=lambda weights, config: _mamba_tensors(renamed(weights, (r"^model\.", "backbone.")), config),
        honours={*_NO_EFFECT, *EXPERT_SETTINGS, *GROUPED, "expand"},
    ),
}
