"""What the tiny configs of mixtures of experts and latent attention need besides the common sizes."""

from tests.engines.reference.configs.common import FULL, ORIGINAL_LENGTH, SLIDING, YARN, ropes

_MIXED = {"layer_types": [SLIDING, FULL, FULL, SLIDING]}
# Nearly every expert of the better group is chosen, so that some are chosen with a negative score.
_GROUPS = {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 3}
_GROUPED = _GROUPS | {"n_routed_experts": 8}
_SHARPENED = YARN | {"rope_theta": 300.0, "mscale": 0.8, "mscale_all_dim": 1.2}
_LATENT = {"num_key_value_heads": 4, "rope_parameters": _SHARPENED}
# With few heads, many of the indexer's scores are exactly 0, and either library may break the tie.
_INDEXED = _GROUPED | _LATENT | {"index_topk": 9, "index_n_heads": 32, "index_head_dim": 16}
_FACTORS = [1.2, 1.9, 2.6, 3.3]
_LONGROPE = {"rope_type": "longrope", "rope_theta": 300.0, "short_factor": _FACTORS, "long_factor": _FACTORS}
_LONGROPE |= {"original_max_position_embeddings": ORIGINAL_LENGTH}
_LAGUNA_ROPES = ropes()
_LAGUNA_ROPES["rope_parameters"][FULL]["partial_rotary_factor"] = 0.5


_HALF_ROPE = {"rope_parameters": YARN | {"rope_theta": 300.0, "partial_rotary_factor": 0.5}}


OVERRIDES = {
    "afmoe": _MIXED | {"mup_enabled": True},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 300.0},
        "ffn_config": {"ffn_hidden_size": 24, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": _GROUPED | _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _GROUPED | _LATENT,
    "deepseek_v32": _INDEXED,
    "dots1": _GROUPED | {"max_window_layers": 2},
    "ernie4_5_moe": {"moe_k": 2},
    "exaone_moe": _GROUPS | _MIXED | {"num_experts": 8},
    "glm4_moe": _GROUPED | _HALF_ROPE | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _GROUPED | _LATENT,
    "glm_moe_dsa": _INDEXED,
    "gpt_oss": {"swiglu_limit": 1.5, "rope_parameters": YARN | {"rope_theta": 300.0, "truncate": False}},
    "laguna": _MIXED
    | _LAGUNA_ROPES
    | {"num_attention_heads_per_layer": [6, 4, 4, 6], "moe_router_logit_softcapping": 1.5},
    "longcat_flash": _LATENT
    | {"num_layers": 2, "ffn_hidden_size": 48, "expert_ffn_hidden_size": 24}
    | {"moe_topk": 3, "zero_expert_num": 2},
    "mellum": _MIXED | ropes(),
    "mimo_v2_flash": _GROUPED | _MIXED | ropes(partial_rotary_factor=0.5) | {"head_dim": 16},
    "minicpm3": _LATENT | {"rope_parameters": _LONGROPE, "scale_emb": 3, "dim_model_base": 20},
    "minimax_m2": _HALF_ROPE,
    "phimoe": {"attention_bias": True, "lm_head_bias": True, "router_jitter_noise": 0.2}
    | {"rope_parameters": _LONGROPE | {"short_mscale": 1.2, "long_mscale": 1.2}},
    "qwen2_moe": {"use_sliding_window": True, "max_window_layers": 2},
    "qwen3_moe": {"use_sliding_window": True, "mlp_only_layers": [1], "norm_topk_prob": True},
    "solar_open": _GROUPED,
}
