"""Corrections for mixtures of experts."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import SwigluOAI
from mlx_lm.models.base import scaled_dot_product_attention

from exo_jupyter.engines.mlx.corrections import latent
from exo_jupyter.engines.mlx.corrections.correction import (
    Config,
    Correction,
    Weights,
    assign,
    head_size,
    named,
    renamed,
)
from exo_jupyter.engines.mlx.corrections.routing import best, grouped_mixture, mixture, weighted_sum
from exo_jupyter.engines.mlx.hooks import override
from exo_jupyter.engines.settings import Settings, Unsupported

_SLIDING, _FULL = "sliding_attention", "full_attention"


def _alternating(config: Config) -> Config:
    """mlx-lm needs a layer of each kind. They differ only in their windows and RoPEs, which are replaced."""
    if {*config["layer_types"]} == {_SLIDING, _FULL}:
        return {}
    kinds = [(_SLIDING, _FULL)[layer % 2] for layer in range(config["num_hidden_layers"])]
    return {"layer_types": kinds, "sliding_window": config["sliding_window"] or 1}


def _require_layers(config: Config, *kinds: str) -> None:
    for kind in kinds:
        if kind not in config["layer_types"]:
            raise Unsupported(f"its layer_types has no {kind} layer, and mlx-lm's code for it needs one")


def _plain_ropes(config: Config) -> Config:
    """mlx-lm refuses many kinds of scaling, and its RoPEs are replaced anyway."""
    return {"rope_parameters": {kind: {"rope_theta": 10000.0} for kind in (_SLIDING, _FULL)}}


def _partial_ropes(model: Any, config: Config, usual: float = 1.0) -> None:
    """Each kind of layer turns its own share of a head. `usual` is that of a RoPE without scaling."""
    for layer, kind in zip(model.layers, config["layer_types"], strict=True):
        rope = config["rope_parameters"][kind]
        share = rope.get("partial_rotary_factor", usual if rope["rope_type"] == "default" else 1.0)
        layer.self_attn.rope.dims = int(config["head_dim"] * share)


def _afmoe_arguments(config: Config) -> Config:
    _require_layers(config, _FULL)
    Settings(config).count("num_experts_per_tok", least=2)  # mlx-lm does not normalise a lone expert
    return {}


def _dbrx_arguments(config: Config) -> Config:
    experts = config["ffn_config"]
    if (power := experts["moe_normalize_expert_weights"]) != 1:
        raise Unsupported(f"its ffn_config sets moe_normalize_expert_weights to {power}, and not to 1")
    Settings({"ffn_act_fn": experts["ffn_act_fn"].get("name")}).expect("ffn_act_fn", "silu")
    attention = config["attn_config"]
    return {"attn_config": attention | {"rope_theta": 10000.0, "clip_qkv": attention["clip_qkv"] or 1e30}}


def _ernie(model: Any, config: Config) -> None:
    """mlx-lm drops the bias by which experts are chosen."""

    def mix(block: Any, x: mx.array) -> mx.array:
        scores = block.gate_act(block.gate(x).astype(mx.float32))
        chosen = best(scores + block.routing_bias, block.k)
        shares = mx.take_along_axis(scores, chosen, axis=-1)
        shares = shares / mx.maximum(shares.sum(axis=-1, keepdims=True), config["moe_norm_min"])
        y = weighted_sum(block.switch_mlp(x, chosen), shares)
        return y if block.shared_experts is None else y + block.shared_experts(x)

    if config.get("moe_use_aux_free", True):
        model.cast_predicate = lambda name: not name.endswith("routing_bias")
        for block in [each for each in named(model, "mlp") if "switch_mlp" in each]:
            block.routing_bias = mx.zeros((1, config["moe_num_experts"]))
            override(block, "__call__", mix)
    else:
        Settings(config).expect("moe_norm_min", 1e-12)


def _ernie_tensors(weights: Weights, config: Config) -> Weights:
    weights = renamed(weights, (r"(gate\.)?moe_statics\.e_score_correction_bias$", "routing_bias"))
    converted = any(".switch_mlp." in name for name in weights)
    if converted and config.get("moe_use_aux_free", True) and not any("routing_bias" in n for n in weights):
        raise Unsupported(
            "mlx-lm's conversion has dropped e_score_correction_bias, by which its experts are chosen "
            "(the original has it, and bits= quantises that while loading)"
        )
    return weights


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
    _require_layers(config, _FULL)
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
    _require_layers(config, _SLIDING, _FULL)
    return {name: of(config) for name, of in _MIMO.items()} | {
        "sliding_window_size": config["sliding_window"]
    }


def _minimax_arguments(config: Config) -> Config:
    dims = int(config["head_dim"] * config["partial_rotary_factor"])
    return {"rotary_dim": dims, "shared_intermediate_size": 0}


def _phimoe(model: Any, config: Config) -> None:
    """In mlx-lm these always have biases. Other scalings than LongRoPE would take its amplitudes."""
    Settings(config["rope_parameters"]).expect("rope_type", "default", "longrope")
    for pattern, setting in [("self_attn.?_proj", "attention_bias"), ("lm_head", "lm_head_bias")]:
        for matrix in [] if config[setting] else list(named(model, pattern)):
            del matrix["bias"]


def _qwen2(model: Any, config: Config) -> None:
    """mlx-lm does not normalise the shares of the chosen experts."""

    def mix(block: Any, x: mx.array) -> mx.array:
        logits = block.gate(x)
        chosen = best(logits, block.top_k)
        shares = mx.softmax(mx.take_along_axis(logits, chosen, axis=-1), axis=-1, precise=True)
        shared: mx.array = mx.sigmoid(block.shared_expert_gate(x)) * block.shared_expert(x)
        return weighted_sum(block.switch_mlp(x, chosen), shares) + shared

    for block in named(model, "mlp") if config["norm_topk_prob"] else ():
        override(block, "__call__", mix)


CORRECTIONS = latent.CORRECTIONS | {
    "afmoe": mixture(arguments=_afmoe_arguments, honours={"global_attn_every_n_layers", "route_scale"}),
    "dbrx": Correction(arguments=_dbrx_arguments),
    "dots1": grouped_mixture(),
    "ernie4_5_moe": mixture(
        _ernie,
        tensors=_ernie_tensors,
        honours={"moe_norm_min"},
        requires={"use_bias": False},  # the libraries differ in which matrices get one
    ),
    "exaone_moe": grouped_mixture(
        _exaone,
        arguments=lambda config: {"is_moe_layer": _sparse(config)},
        honours={"mlp_layer_types", "sliding_window_pattern"},
    ),
    "glm4_moe": grouped_mixture(),
    "gpt_oss": Correction(
        arguments=_alternating,
        modules=_gpt_oss,
        tensors=_gpt_oss_tensors,
        honours={"swiglu_alpha", "swiglu_limit", "hidden_act"},
    ),
    "granitemoe": mixture(
        tensors=lambda weights, _: renamed(weights, (r"router\.weight$", "router.layer.weight"))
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
    "minimax": Correction(
        refusal="it is MiniMax-Text-01 or M1, with lightning attention, and mlx-lm's minimax is MiniMax-M2"
    ),
    "minimax_m2": mixture(
        arguments=_minimax_arguments,
        honours={"partial_rotary_factor"},
        requires={"scoring_func": "sigmoid"},
    ),
    "mixtral": mixture(head_size, honours={"head_dim"}),
    "olmoe": mixture(),
    "phimoe": mixture(
        _phimoe,
        tensors=lambda weights, _: renamed(weights, (r"\.mlp\.router\.", ".mlp.gate.")),
        honours={"input_jitter_noise"},
        requires={"num_experts_per_tok": 2},  # transformers takes two whatever this says
    ),
    "qwen2_moe": mixture(
        _qwen2, head_size, honours={"norm_topk_prob", "head_dim"}, requires={"decoder_sparse_step": 1}
    ),
    "qwen3_moe": mixture(honours={"norm_topk_prob"}),
    "solar_open": grouped_mixture(
        arguments=lambda config: {
            name: config.get(name, 0) for name in ("first_k_dense_replace", "intermediate_size")
        },
        requires={"partial_rotary_factor": 1.0},
    ),
}
