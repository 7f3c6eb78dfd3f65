"""What the tiny configs of recurrent and hybrid models need besides the common sizes."""

from tests.engines.reference.configs.common import FULL, LINEAR, WINDOW, YARN, each, settings_for

_MIXED = {"layer_types": [LINEAR, FULL, LINEAR, FULL]}
_HALF_YARN = {"rope_parameters": YARN | {"rope_theta": 300.0, "partial_rotary_factor": 0.5}}
_GROUPED = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}

_DELTA = _MIXED | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
_QWEN = _DELTA | _HALF_YARN | {"head_dim": 16, "full_attention_interval": 2}
_QWEN3_5 = _QWEN | {"rope_parameters": _QWEN["rope_parameters"] | {"mrope_section": [2, 1, 1]}}
_TOWER = each(16, "hidden_size intermediate_size num_position_embeddings")
_TOWER |= {"depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}
_KDA = _MIXED | _GROUPED | {"num_local_experts": 8, "num_key_value_heads": 4, "v_head_dim": 12}

_LIMIT = {"time_step_limit": [0.4, 1.5]}
_MAMBA = {"state_size": 8, "conv_kernel": 3}
_MAMBA2 = _LIMIT | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_d_conv": 3}
_MAMBA2 |= {"mamba_chunk_size": 8}
_CONV = {"layer_types": ["conv", FULL, FULL, "conv"], "conv_L_cache": 4}


def _with_tower(decoder):
    return {"text_config": settings_for(decoder, **_QWEN3_5), "vision_config": _TOWER}


OVERRIDES = {
    "bailing_hybrid": _KDA
    | {
        "head_dim": 12,
        "short_conv_kernel_size": 3,
        "rope_theta": 300.0,
        "rope_parameters": YARN | {"rope_theta": 300.0, "mscale": 0.7, "mscale_all_dim": 1.2},
        "expert_swiglu_limit_list": [0, 0, 0.5, 0.8],
        "share_expert_swiglu_limit_list": [0, 0.6, 0, 0.4],
    },
    "falcon_h1": _MAMBA2
    | {
        "mamba_d_ssm": 48,
        "mamba_rms_norm": True,
        "head_dim": 16,
        "key_multiplier": 0.4,
        "attention_out_multiplier": 0.9,
        "ssm_out_multiplier": 0.7,
        "lm_head_multiplier": 0.6,
        "mlp_multipliers": [0.8, 1.2],
        "ssm_multipliers": [0.7, 1.1, 0.9, 1.4, 0.6],
    },
    "falcon_mamba": _MAMBA,
    "granitemoehybrid": _MIXED | _MAMBA2 | {"position_embedding_type": "rope", "attention_multiplier": 0.3},
    "jamba": {"mamba_d_state": 8, "mamba_d_conv": 3, "attn_layer_period": 3, "attn_layer_offset": 2}
    | {"expert_layer_period": 3},
    "kimi_linear": _KDA
    | {"q_lora_rank": None, "linear_head_dim": 8, "linear_num_heads": 2, "linear_conv_kernel_dim": 3},
    "lfm2": _CONV | {"block_multiple_of": 8},
    "lfm2_moe": _CONV | {"num_dense_layers": 1},
    "mamba": _MAMBA,
    "mamba2": _MAMBA | _LIMIT | {"num_heads": 8, "n_groups": 2, "chunk_size": 8},
    "nemotron_h": _GROUPED
    | _LIMIT
    | {
        "layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR, "moe"],
        "sliding_window": None,
        "head_dim": 16,
        "n_groups": 2,
        "routed_scaling_factor": 1.5,
        **each(8, "n_routed_experts ssm_state_size mamba_num_heads mamba_head_dim chunk_size"),
        **each(16, "moe_shared_expert_intermediate_size moe_latent_size"),
    },
    "olmo_hybrid": _DELTA,
    "qwen3_5": _with_tower("qwen3_5_text"),
    "qwen3_5_moe": _with_tower("qwen3_5_moe_text"),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": _QWEN | {"mlp_only_layers": [1]},
    "recurrent_gemma": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "attention_window_size": WINDOW,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.25},
        "lru_width": 24,
        "conv1d_width": 3,
        "logits_soft_cap": 2.0,
    },
}
