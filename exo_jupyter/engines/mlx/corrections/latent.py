"""Corrections for the families with DeepSeek's latent attention."""

import math
from typing import Any

import mlx.nn as nn

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.intercept import override
from exo_jupyter.engines.mlx.corrections.correction import Config, Correction, Weights, assign, renamed
from exo_jupyter.engines.mlx.corrections.experts import grouped_mixture, mixture, route_by_groups

LATENT_EPS = 1e-6  # whatever rms_norm_eps is
_HEADS = "num_key_value_heads"  # every head has keys of its own


def latent_attention(model: Any, config: Config, *, interleaved: bool = True, scale: str = "scale") -> None:
    """YaRN's `mscale_all_dim` sharpens the whole attention, and not only the part that RoPE turns."""
    rope, sharpness = ConfigReader(config["rope_parameters"]), 1.0
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        sharpness += 0.1 * rope.positive("mscale_all_dim") * math.log(max(rope.positive("factor"), 1))
    for attention in [each for each in model.modules() if "kv_a_layernorm" in each]:
        setattr(attention, scale, getattr(attention, scale) * sharpness**2)
        attention.rope = nn.RoPE(config["qk_rope_head_dim"], interleaved, rope.positive("rope_theta"))
        assign(attention, "*_a_layernorm", eps=LATENT_EPS)


def _either_pairing(model: Any, config: Config) -> None:
    latent_attention(model, config, interleaved=bool(config["rope_interleave"]))


def _keep_layer_61(model: Any, config: Config) -> None:
    """mlx-lm drops it, since in DeepSeek V3 itself it only predicts further tokens."""
    if config["num_hidden_layers"] <= 61:
        return
    original = type(model).sanitize

    def sanitize(this: Any, weights: Weights) -> Weights:
        own = {name: each for name, each in weights.items() if ".layers.61." in name}
        as_first = original(this, renamed(own, (r"\.layers\.61\.", ".layers.0.")))
        others: Weights = original(this, weights)
        return others | renamed(as_first, (r"\.layers\.0\.", ".layers.61."))

    override(model, "sanitize", sanitize)


def _indexed(model: Any, config: Config) -> None:
    latent_attention(model, config)
    assign(model, "indexer.k_norm", eps=LATENT_EPS)


def _dense_layers(config: Config) -> int:
    return int(config["mlp_layer_types"].count("dense"))


def _dense_first(config: Config) -> list[str]:
    dense = _dense_layers(config)
    return ["dense"] * dense + ["sparse"] * (config["num_hidden_layers"] - dense)


def _by_layer_types(config: Config) -> Config:
    return {"first_k_dense_replace": _dense_layers(config), "moe_layer_freq": 1}


def _glm_dsa_arguments(config: Config) -> Config:
    if set(config["indexer_types"]) != {"full"}:
        raise Unsupported("by its indexer_types some layers share an indexer, and in mlx-lm each has its own")
    plain = {"rope_theta": config["rope_parameters"]["rope_theta"], "rope_type": "default"}
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    return _by_layer_types(config) | routing | {"rope_parameters": plain}


def _deepseek_v2_arguments(config: Config) -> Config:
    ConfigReader(config).expect("topk_method", "greedy", "group_limited_greedy")
    return {"rope_scaling": {"factor": 1.0}}  # mlx-lm fails without any


def _minicpm3_arguments(config: Config) -> Config:
    """mlx-lm scales the logits only of a head that it takes to be untied."""
    if config["q_lora_rank"] is None:
        raise Unsupported("its q_lora_rank is null, and mlx-lm's code for it always compresses the queries")
    return {"rope_scaling": {}, "tie_word_embeddings": False}


def _borrowed(model: Any, config: Config) -> None:
    """For DeepSeek V3's code under a name that transformers lacks, whose RoPE stays mlx-lm's."""
    ConfigReader(config).expect("rope_interleave", True)
    route_by_groups(model, config)


_INDEXED = {_HEADS, "layer_types", "mlp_bias"}
_LONGCAT = {"zero_expert_type": "identity", "mla_scale_q_lora": True, "mla_scale_kv_lora": True}

CORRECTIONS = {
    "deepseek_v2": mixture(
        latent_attention,
        arguments=_deepseek_v2_arguments,
        honours={_HEADS, "n_group", "topk_group", "topk_method", "routed_scaling_factor"},
        requires={"scoring_func": "softmax"},
    ),
    "deepseek_v3": grouped_mixture(_either_pairing, _keep_layer_61, honours={_HEADS, "rope_interleave"}),
    "deepseek_v32": grouped_mixture(
        _indexed,
        arguments=_by_layer_types,
        honours=_INDEXED,
        requires={"mlp_layer_types": _dense_first, "rope_interleave": True},
    ),
    "glm4_moe_lite": grouped_mixture(
        _either_pairing,
        arguments=_by_layer_types,
        honours={_HEADS, "rope_interleave"},
        requires={"mlp_layer_types": _dense_first},
    ),
    "glm_moe_dsa": grouped_mixture(
        _indexed,
        arguments=_glm_dsa_arguments,
        honours={*_INDEXED, "indexer_types"},
        requires={"mlp_layer_types": _dense_first, "rope_interleave": True},
    ),
    **dict.fromkeys(("joyai_llm_flash", "kimi_k2"), Correction(modules=_borrowed)),
    "longcat_flash": mixture(
        latent_attention,
        arguments=lambda _: _LONGCAT | {"attention_method": "MLA"},
        honours={_HEADS},
        requires=_LONGCAT,
    ),
    "minicpm3": mixture(
        lambda model, config: latent_attention(model, config, interleaved=False, scale="softmax_scale"),
        arguments=_minicpm3_arguments,
        honours={_HEADS},
        requires={"v_head_dim": lambda config: config["hidden_size"] // config["num_attention_heads"]},
    ),
}
