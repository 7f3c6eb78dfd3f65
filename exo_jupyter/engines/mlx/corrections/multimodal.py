"""Corrections for multimodal models, and the decoders that only they have."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.intercept import override
from exo_jupyter.engines.mlx.corrections import dense
from exo_jupyter.engines.mlx.corrections.correction import Config, Correction, Weights, assign, named, renamed
from exo_jupyter.engines.mlx.corrections.gemma import GEMMA3N, GEMMA4, GEMMA4_UNIFIED
from exo_jupyter.engines.mlx.corrections.hybrid import scale_parts
from exo_jupyter.engines.mlx.corrections.llama4 import LLAMA4
from exo_jupyter.engines.mlx.corrections.wrappers import bare_names, unwrapped, wrapped_in, wrapped_names


def _around(*decoders: str) -> Correction:
    """transformers lets it hold any decoder, and mlx-lm would run each with the code of one of these."""

    def nesting(arguments: Config) -> Config:
        return arguments if arguments["text_config"]["model_type"] in decoders else unwrapped(arguments)

    def tensors(weights: Weights, config: Config) -> Weights:
        return (wrapped_names if config["model_type"] in decoders else bare_names)(weights, config)

    return Correction(nesting=nesting, tensors=tensors)


def _minimax_m3_arguments(config: Config) -> Config:
    """mlx-lm prefers older settings, which transformers has converted or passes over."""
    turned = int(config["head_dim"] * config["partial_rotary_factor"])
    if "indexed_attention" in config["layer_types"] and config["index_head_dim"] < turned:
        raise ConfigReader(config).refusal("index_head_dim")
    return {
        "rotary_dim": turned,
        **dict.fromkeys(("rope_parameters", "sparse_attention_config")),
        **dict.fromkeys(("use_qk_norm", "use_gemma_norm"), True),
    }


def _scale_experts(model: Any, _: Config) -> None:
    """transformers scales the experts' outputs. mlx-lm scales their weights, which "router" would show."""
    for block in named(model, "mlp", "block_sparse_moe"):
        if "switch_mlp" in block:
            router = block if hasattr(block, "routed_scaling_factor") else block.gate
            scale_parts(block.switch_mlp, down_proj=router.routed_scaling_factor)
            router.routed_scaling_factor = 1.0


def _muse_spark_arguments(config: Config) -> Config:
    if config["rope_parameters"]["rope_type"] != "default":  # its fused kernel takes only a base
        raise ConfigReader(config["rope_parameters"]).refusal("rope_type")
    if "dense" in config["mlp_layer_types"]:
        raise ConfigReader(config).refusal("mlp_layer_types")
    return {}


def _qwen3_vl_moe_tensors(weights: Weights, config: Config) -> Weights:
    """The published experts are transposed. As in transformers, only their shapes show that."""
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    shapes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
    return {
        name: array
        if shapes.get(name.rpartition(".experts.")[2], array.shape[1:]) == array.shape[1:]
        else mx.swapaxes(array, 1, 2, stream=mx.cpu)
        for name, array in wrapped_names(weights, config).items()
    }


def _step3p5_arguments(config: Config) -> Config:
    """In the spelling of the published config, which transformers converts."""
    sparse = [str(layer) for layer, kind in enumerate(config["mlp_layer_types"]) if kind == "sparse"]
    if not sparse:  # only by the experts' names does mlx-lm know that the norms are still centred on 0
        raise ConfigReader(config).refusal("mlp_layer_types")
    own = {int(layer): sizes for layer, sizes in (config.get("per_layer_config") or {}).items()}
    heads = {"num_attention_heads": config["num_attention_heads"]}
    sliding = {"num_attention_heads": config["num_sliding_attention_heads"]}
    for layer, kind in enumerate(config["layer_types"]):
        if heads | own.get(layer, {}) != (sliding if kind == "sliding_attention" else heads):
            raise Unsupported("its per_layer_config does not agree with num_sliding_attention_heads")
    return {
        "moe_layers_enum": ",".join(sparse),
        "attention_other_setting": sliding | {"num_attention_groups": config["num_key_value_heads"]},
        "partial_rotary_factors": [
            config["rope_parameters"][kind].get("partial_rotary_factor", 1) for kind in config["layer_types"]
        ],
        "rope_theta": 10000.0,
        "rope_scaling": None,
    }


def _step3p5(model: Any, config: Config) -> None:
    assign(model, "self_attn", scale=config["query_pre_attn_scalar"] ** -0.5)
    _scale_experts(model, config)


_WRAPPER = Correction(tensors=wrapped_names)
_KIMI = _around("deepseek_v3")
_QWEN2 = dense.CORRECTIONS["qwen2"]

CORRECTIONS = {
    **dict.fromkeys(("gemma4", "gemma4_unified", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"), _WRAPPER),
    **dict.fromkeys(
        ("llava", "mistral3"), _around("llama", "mistral", "ministral", "ministral3", "mistral4")
    ),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _QWEN2),
    "gemma3": _around("gemma3_text"),
    "gemma3n_text": GEMMA3N,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "kimi_k25": replace(  # transformers saves the decoder's layers under the name of the tower's
        _KIMI,
        tensors=lambda weights, config: _KIMI.tensors(renamed(weights, (r"\.blocks\.", ".layers.")), config),
    ),
    "llama4_text": LLAMA4,
    "minimax_m3_vl_text": Correction(
        arguments=_minimax_m3_arguments,
        nesting=wrapped_in("minimax_m3_vl"),
        modules=_scale_experts,
        tensors=wrapped_names,
        honours={"router_jitter_noise"},
    ),
    "mistral4": Correction(
        # mlx-lm takes a null for true.
        arguments=lambda config: {"rope_interleave": bool(config["rope_interleave"])},
        requires={
            "num_key_value_heads": lambda config: config["num_attention_heads"],
            "partial_rotary_factor": lambda config: config["qk_rope_head_dim"] / config["qk_head_dim"],
        },
    ),
    "muse_spark": Correction(nesting=lambda arguments: arguments | {"vision_config": None}),
    "muse_spark_text": Correction(arguments=_muse_spark_arguments, unused=r"_input_scale$"),
    "pixtral": _around("llama", "mistral", "ministral"),
    "qwen3_vl_text": dense.CORRECTIONS["qwen3"],
    "qwen3_vl_moe": Correction(
        arguments=lambda _: {"norm_topk_prob": True},
        # mlx-lm's own step takes all experts to be transposed, and fails without a head.
        modules=lambda model, _: override(model, "sanitize", lambda _, weights: weights),
        tensors=_qwen3_vl_moe_tensors,
    ),
    "step3p5": Correction(
        arguments=_step3p5_arguments,
        modules=_step3p5,
        honours={
            *("mlp_layer_types", "num_sliding_attention_heads", "per_layer_config"),
            *("num_local_experts", "query_pre_attn_scalar", "partial_rotary_factor"),
        },
        # transformers has these fixed, and the authors' code follows the config.
        requires={
            "norm_expert_weight": True,
            "use_head_wise_attn_gate": True,
            "yarn_only_types": ["full_attention"],
        },
    ),
    "step3p7": Correction(nesting=unwrapped, tensors=bare_names),
}
