"""Corrections for mixtures of experts in which sliding and full layers take turns."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import SwigluOAI
from mlx_lm.models.base import scaled_dot_product_attention

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.intercept import override
from exo_jupyter.engines.mlx.corrections.correction import (
    Config,
    Correction,
    Weights,
    assign,
    named,
    renamed,
    require_layers,
)
from exo_jupyter.engines.mlx.corrections.experts import grouped_mixture, mixture

_SLIDING, _FULL = "sliding_attention", "full_attention"


def _alternating(config: Config) -> Config:
    """mlx-lm needs a layer of each kind. They differ only in their windows and RoPEs, which are replaced."""
    if {*config["layer_types"]} == {_SLIDING, _FULL}:
        return {}
    kinds = [(_SLIDING, _FULL)[layer % 2] for layer in range(config["num_hidden_layers"])]
    return {"layer_types": kinds, "sliding_window": config["sliding_window"] or 1}


def _require_ropes(config: Config) -> None:
    for kind in config["layer_types"]:
        if not (config["rope_parameters"] or {}).get(kind, {}).get("rope_theta"):
            raise Unsupported(f"its rope_parameters give no rope_theta for {kind}")


def _plain_ropes(config: Config) -> Config:
    """mlx-lm refuses many kinds of scaling, and its RoPEs are replaced anyway."""
    _require_ropes(config)
    return {"rope_parameters": {kind: {"rope_theta": 10000.0} for kind in (_SLIDING, _FULL)}}


def _partial_ropes(model: Any, config: Config, usual: float = 1.0) -> None:
    """Each kind of layer turns its own share of a head. `usual` is that of a RoPE without scaling."""
    for layer, kind in zip(model.layers, config["layer_types"], strict=True):
        rope = config["rope_parameters"][kind]
        share = rope.get(
            "partial_rotary_factor", usual if rope.get("rope_type", "default") == "default" else 1.0
        )
        layer.self_attn.rope.dims = int(config["head_dim"] * share)


def _afmoe_arguments(config: Config) -> Config:
    require_layers(config, _FULL)
    ConfigReader(config).count("num_experts_per_tok", least=2)  # mlx-lm does not normalise a lone expert
    return {}


def _exaone(model: Any, config: Config) -> None:
    """Only the sliding layers have RoPE, even if there are none."""
    for layer, kind in zip(model.layers, config["layer_types"], strict=True):
        layer.self_attn.use_rope = kind == _SLIDING


def _sparse(config: Config) -> list[int]:
    return [int(kind == "sparse") for kind in config["mlp_layer_types"]]


def _gpt_oss(model: Any, config: Config) -> None:
    assign(model, "experts", activation=SwigluOAI(config["swiglu_alpha"], config["swiglu_limit"]))


def _gpt_oss_tensors(weights: Weights, _: Config) -> Weights:
    """mlx-lm knows the experts only in mxfp4. Unquantised, they are stored transposed."""
    weights = dict(weights)
    for name in [name for name in weights if name.endswith((".gate_up_proj", ".down_proj"))]:
        transposed = mx.swapaxes(weights.pop(name), -1, -2, stream=mx.cpu)
        weights[f"{name}.weight"] = mx.contiguous(transposed, stream=mx.cpu)
    return weights


def _laguna_arguments(config: Config) -> Config:
    require_layers(config, _FULL)
    return _plain_ropes(config) | {"gating": True, "qkv_bias": config["attention_bias"]}


def _laguna(model: Any, config: Config) -> None:
    """mlx-lm has only one gate for each head, and not one for each of its elements."""
    if config["gating"] not in (True, "per-head"):
        for attention in list(named(model, "self_attn")):
            attention.g_proj = nn.Linear(config["hidden_size"], len(attention.q_proj.weight), bias=False)
            override(attention, "__call__", _gated_by_element)


def _gated_by_element(this: Any, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
    def heads(matrix: Any) -> mx.array:
        return mx.unflatten(matrix(x), -1, (-1, this.head_dim)).swapaxes(1, 2)

    queries = this.rope(this.q_norm(heads(this.q_proj)), offset=cache.offset)
    keys = this.rope(this.k_norm(heads(this.k_proj)), offset=cache.offset)
    keys, values = cache.update_and_fetch(keys, heads(this.v_proj))
    mixed = scaled_dot_product_attention(queries, keys, values, cache=cache, scale=this.scale, mask=mask)
    gates = nn.softplus(this.g_proj(x).astype(mx.float32)).astype(mixed.dtype)
    output: mx.array = this.o_proj(mixed.swapaxes(1, 2).flatten(-2) * gates)
    return output


# The authors' spelling, which mlx-lm reads and transformers passes over. The two must agree.
_MIMO: dict[str, Any] = {
    "hybrid_layer_pattern": lambda config: [int(kind == _SLIDING) for kind in config["layer_types"]],
    "moe_layer_freq": _sparse,
    "layernorm_epsilon": lambda config: config["rms_norm_eps"],
    "rope_theta": lambda config: config["rope_parameters"][_FULL]["rope_theta"],
    "swa_rope_theta": lambda config: config["rope_parameters"][_SLIDING]["rope_theta"],
    "swa_num_attention_heads": lambda config: config["num_attention_heads"],
    "swa_num_key_value_heads": lambda config: 2 * config["num_key_value_heads"],
    "swa_head_dim": lambda config: config["head_dim"],
    "swa_v_head_dim": lambda config: config["v_head_dim"],
    "add_swa_attention_sink_bias": lambda _: True,
    "add_full_attention_sink_bias": lambda _: False,
    "n_shared_experts": lambda _: None,
    "topk_method": lambda _: "noaux_tc",
    "scoring_func": lambda _: "sigmoid",
}


def _mimo_arguments(config: Config) -> Config:
    require_layers(config, _SLIDING, _FULL)
    _require_ropes(config)
    return {name: of(config) for name, of in _MIMO.items()} | {
        "sliding_window_size": config["sliding_window"]
    }


CORRECTIONS = {
    "afmoe": mixture(arguments=_afmoe_arguments, honours={"global_attn_every_n_layers", "route_scale"}),
    "exaone_moe": grouped_mixture(
        _exaone,
        arguments=lambda config: {"is_moe_layer": _sparse(config)},
        honours={"mlp_layer_types", "sliding_window_pattern"},
    ),
    "gpt_oss": Correction(
        arguments=_alternating,
        modules=_gpt_oss,
        tensors=_gpt_oss_tensors,
        honours={"swiglu_alpha", "swiglu_limit", "hidden_act"},
    ),
    "laguna": mixture(
        _laguna,
        _partial_ropes,
        arguments=_laguna_arguments,
        tensors=lambda weights, _: renamed(weights, (r"\.shared_experts\.", ".shared_expert.")),
        honours={
            *("gating", "partial_rotary_factor", "num_attention_heads"),
            *("moe_routed_scaling_factor", "moe_router_logit_softcapping"),
        },
        requires={"norm_topk_prob": True},
    ),
    "mellum": mixture(
        arguments=lambda config: _alternating(config) | _plain_ropes(config),
        requires={"mlp_layer_types": lambda config: ["sparse"] * config["num_hidden_layers"]},
    ),
    "mimo_v2_flash": grouped_mixture(
        lambda model, config: _partial_ropes(model, config, usual=0.334),
        arguments=_mimo_arguments,
        tensors=lambda weights, _: renamed(weights, (r"\.sinks$", ".attention_sink_bias")),
        honours={"mlp_layer_types", "rms_norm_eps"},
        requires=_MIMO,
    ),
}
