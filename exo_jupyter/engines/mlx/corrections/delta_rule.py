"""Corrections for the models that mix attention with the gated delta rule."""

import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader
from exo_jupyter.engines.intercept import override
from exo_jupyter.engines.mlx.corrections.correction import Config, Correction, Weights, assign, named, renamed
from exo_jupyter.engines.mlx.corrections.experts import EXPERT_SETTINGS, choose, weighted_sum
from exo_jupyter.engines.mlx.corrections.hybrid import FULL, LINEAR, require_mixed
from exo_jupyter.engines.mlx.corrections.latent import LATENT_EPS, latent_attention

_CONVOLUTION = re.compile(r"(.+)\.(q_)?conv1d\.weight")
_QWEN_NORM = re.compile(r"(_layernorm|model\.norm|\.[qk]_norm)\.weight$")


def _kinds(config: Config) -> list[str]:
    kinds: list[str] = config["layer_types"]
    if not {*kinds} <= {LINEAR, FULL}:
        raise ConfigReader(config).refusal("layer_types")
    return kinds


def _rebuild(layers: list[Any], args: Any, changes: Callable[[int], Config]) -> None:
    """mlx-lm takes the kinds of layers to follow a period. So each is built from arguments of its own."""
    for index, layer in enumerate(layers):
        own = copy(args)
        vars(own).update(changes(index))
        layers[index] = type(layer)(own, index)


def _first(kinds: list[str], kind: str) -> int | None:
    return kinds.index(kind) if kind in kinds else None


def _split_convolutions(weights: Weights, widths: Sequence[int]) -> Weights:
    """transformers holds those of the queries, keys and values as one, and saves that in equal thirds."""
    weights = dict(weights)
    for prefix in {found[1] for found in map(_CONVOLUTION.fullmatch, weights) if found}:
        names = [f"{prefix}.{letter}_conv1d.weight" for letter in "qkv"]
        whole = weights.pop(f"{prefix}.conv1d.weight", None)
        if whole is None and all(name in weights for name in names) and len(weights[names[0]]) != widths[0]:
            whole = mx.concatenate([weights[name] for name in names], stream=mx.cpu)
        if whole is not None:
            weights |= zip(names, mx.split(whole, list(accumulate(widths[:-1])), stream=mx.cpu), strict=True)
    return weights


def _qwen(model: Any, config: Config) -> None:
    decoder, kinds = getattr(model, "language_model", model), _kinds(config)
    require_mixed("layer_types", (kind == FULL for kind in kinds))  # convolutions show if it is converted
    periods = {FULL: 1, LINEAR: len(kinds) + 1}
    _rebuild(decoder.model.layers, decoder.args, lambda at: {"full_attention_interval": periods[kinds[at]]})
    decoder.model.fa_idx, decoder.model.ssm_idx = _first(kinds, FULL), _first(kinds, LINEAR)


def _qwen3_next_tensors(weights: Weights, _: Config) -> Weights:
    """mlx-lm converts its norms and convolutions only if it finds a tensor for each expert."""
    convolutions = {name: each for name, each in weights.items() if name.endswith("conv1d.weight")}
    converted = all(each.shape[-1] == 1 for each in convolutions.values())
    if converted or any(name.endswith(".experts.0.up_proj.weight") for name in weights):
        return weights
    norms = {name: each + 1 for name, each in weights.items() if _QWEN_NORM.search(name)}
    return weights | norms | {name: each.moveaxis(2, 1) for name, each in convolutions.items()}


def _qwen3_5(code: str, **fixed: Any) -> Correction:
    """`code` also serves the decoder alone. It takes the size of its RoPE from `rope_parameters` only."""

    def arguments(config: Config) -> Config:
        rope = {"type": "default", "partial_rotary_factor": config["partial_rotary_factor"]}
        return {"model_type": code, "rope_parameters": rope, **fixed}

    return Correction(arguments=arguments, modules=_qwen, honours={"layer_types"})


def _stack_experts(weights: Weights, config: Config) -> Weights:
    """mlx-lm takes Qwen3.5's only as they are first published, fused."""
    weights = dict(weights)
    for name in [name for name in weights if ".experts.0." in name]:
        names = [name.replace(".experts.0.", f".experts.{each}.") for each in range(config["num_experts"])]
        if all(each in weights for each in names):
            weights[name.replace(".experts.0.", ".switch_mlp.")] = mx.stack(list(map(weights.pop, names)))
    return weights


def _olmo_arguments(config: Config) -> Config:
    base = (config["rope_parameters"] or {}).get("rope_theta")  # without one it has no RoPE
    return {
        "rope_parameters": {"rope_theta": base},
        "layer_types": _kinds(config),
        "layer_norm_epsilon": 1e-5,
    }


def _olmo_tensors(weights: Weights, config: Config) -> Weights:
    keys, values = (
        config[f"linear_num_{of}_heads"] * config[f"linear_{of}_head_dim"] for of in ("key", "value")
    )
    return renamed(
        _split_convolutions(weights, (keys, keys, values)),
        ("attention_layer_norm", "input_layernorm"),
        ("feedforward_layer_norm", "post_attention_layernorm"),
    )


def _first_sparse(config: Config, index: int) -> Config:
    return {"first_k_dense_replace": index + (config["mlp_layer_types"][index] != "sparse")}


def _kda_tensors(weights: Weights, config: Config) -> Weights:
    width = config["linear_num_heads"] * config["linear_head_dim"]
    return renamed(_split_convolutions(weights, [width] * 3), (r"\.forget_gate\.", "."))


def _kimi_arguments(config: Config) -> Config:
    require_mixed("layer_types", (kind == FULL for kind in _kinds(config)))
    linear = {
        "kda_layers": [number for number, kind in enumerate(_kinds(config), 1) if kind == LINEAR],
        "num_heads": config["linear_num_heads"],
        "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
    }
    sparse = {"first_k_dense_replace": config["mlp_layer_types"].count("dense"), "moe_layer_freq": 1}
    return sparse | {"linear_attn_config": linear, "rope_theta": None}


def _kimi(model: Any, config: Config) -> None:
    """It routes as DeepSeek V3 does, in float32."""
    _rebuild(model.model.layers, model.args, lambda index: _first_sparse(config, index))
    assign(model, "kv_a_layernorm", eps=LATENT_EPS)
    counts = config["num_experts_per_tok"], config["n_group"], config["topk_group"] or 1
    routing = counts, config["norm_topk_prob"], config["routed_scaling_factor"]

    def call(this: Any, x: mx.array) -> mx.array:
        chosen, shares = choose(this.gate(x), this.e_score_correction_bias, *routing)
        routed = weighted_sum(this.switch_mlp(x, chosen), shares)
        return routed if this.shared_experts is None else routed + this.shared_experts(x)

    for block in named(model, "mlp"):
        if "switch_mlp" in block:
            override(block, "__call__", call)


def _kimi_tensors(weights: Weights, config: Config) -> Weights:
    return renamed(
        _kda_tensors(weights, config),
        (r"\.block_sparse_moe\.(?=\w+_proj\.)", ".mlp."),  # a dense layer's, as transformers saves them
        (r"\.mlp\.gate\.e_score", ".mlp.e_score"),
    )


def _is_ling3(config: Config) -> bool:
    """Ling 2.5 has the same model_type and another design, for which mlx-lm's reading stands."""
    return "linear_head_dim" in config


def _ling_arguments(config: Config) -> Config:
    if not _is_ling3(config):
        return {}
    return {
        "model_type": "bailing_moe_v3",
        "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
        "moe_shared_expert_intermediate_size": config["moe_intermediate_size"],
        "first_k_dense_replace": 0,  # so that it looks for experts in every layer
        "kda_lower_bound": config["kda_lower_bound"] if config["kda_safe_gate"] else None,
        **dict.fromkeys(("kda_safe_gate", "no_kda_lora", "rope_interleave"), True),
    }


def _ling(model: Any, config: Config) -> None:
    if not _is_ling3(config):
        return
    decoder, kinds = model.model, _kinds(config)

    def changes(index: int) -> Config:
        period = 1 if kinds[index] == FULL else index + 2
        return {"layer_group_size": period, "num_hidden_layers": period * len(kinds)} | _first_sparse(
            config, index
        )

    _rebuild(decoder.layers, model.args, changes)
    decoder.attention_index, decoder.linear_index = _first(kinds, FULL), _first(kinds, LINEAR)
    latent_attention(model, config)
    limits = config["expert_swiglu_limit_list"], config["share_expert_swiglu_limit_list"]
    for layer, routed, shared in zip(decoder.layers, *limits, strict=True):
        if "switch_mlp" in layer.mlp:
            _limit_experts(layer.mlp, routed, shared)


def _limit_experts(block: Any, routed: float, shared: float) -> None:
    """mlx-lm passes over the limits. 0 stands for none."""

    def limited(up: mx.array, gate: mx.array, limit: float) -> mx.array:
        return mx.minimum(nn.silu(gate), limit) * mx.clip(up, -limit, limit)

    if routed:
        block.switch_mlp.activation = lambda up, gate: limited(up, gate, routed)
    if shared:
        override(
            block.shared_experts,
            "__call__",
            lambda this, x: this.down_proj(limited(this.up_proj(x), this.gate_proj(x), shared)),
        )


def _ling_tensors(weights: Weights, config: Config) -> Weights:
    weights = renamed(
        _kda_tensors(weights, config),
        (r"\.embed_tokens\.", ".word_embeddings."),
        (r"\.self_attn\.", ".attention."),
        ("e_score_correction_bias", "expert_bias"),
    )
    # The output matrix has one name in an attention layer, and another in a recurrent one.
    for index, kind in enumerate(config["layer_types"]):
        own = "dense" if kind == FULL else "o_proj"
        for name in [name for name in weights if re.search(rf"\.{index}\.attention\.(dense|o_proj)\.", name)]:
            weights[re.sub("dense|o_proj", own, name)] = weights.pop(name)
    return weights


_INITIAL = {f"linear_{each}" for each in ("a_log_min", "a_log_max", "dt_min", "dt_max", "dt_init_floor")}
_KDA = {
    *("layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads", "linear_conv_kernel_dim"),
    *("num_local_experts", "n_group", "topk_group", "routed_scaling_factor", *EXPERT_SETTINGS),
}

CORRECTIONS = {
    "qwen3_next": Correction(
        modules=_qwen,
        tensors=_qwen3_next_tensors,
        honours={*EXPERT_SETTINGS, "layer_types", "norm_topk_prob"},
    ),
    "qwen3_5_text": _qwen3_5("qwen3_5", num_experts=0),
    "qwen3_5_moe_text": replace(_qwen3_5("qwen3_5_moe", norm_topk_prob=True), tensors=_stack_experts),
    "olmo_hybrid": Correction(
        arguments=_olmo_arguments,
        tensors=_olmo_tensors,
        honours={*_INITIAL, "num_hidden_layers"},
    ),
    "kimi_linear": Correction(
        arguments=_kimi_arguments,
        modules=_kimi,
        tensors=_kimi_tensors,
        honours={*_KDA, "norm_topk_prob"},
        requires={"moe_router_activation_func": "sigmoid"},
    ),
    "bailing_hybrid": Correction(
        arguments=_ling_arguments,
        modules=_ling,
        tensors=_ling_tensors,
        honours={
            *_KDA,
            *("expert_swiglu_limit_list", "share_expert_swiglu_limit_list", "num_key_value_heads"),
            *("num_mtp_layers", "partial_rotary_factor"),
        },
        requires={"no_kda_lora": True, "rope_interleave": True},
    ),
}
