"""What the tiny configs of multimodal models need besides the common sizes."""

from tests.engines.reference.configs import dense
from tests.engines.reference.configs.common import FULL, SLIDING, WINDOW, YARN, each, ropes, settings_for

_TOWER = each(16, "hidden_size intermediate_size") | {"num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}
_QWEN_TOWER = _TOWER | each(16, "embed_dim out_hidden_size num_position_embeddings") | {"depth": 1}
_QWEN_TOWER |= {"num_heads": 2, "deepstack_visual_indexes": [0]}
_MUSE_TOWER = _TOWER | each(2, "pos_emb_height pos_emb_width")
_MUSE_PROJECTOR = {"out_hidden_size": 64, "projector_hidden_size": 16}

_YARN = YARN | {"rope_theta": 300.0}
_MROPE = {"rope_parameters": _YARN | {"mrope_section": [2, 1, 1]}}
_SHARING = {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "layer_types": [SLIDING, FULL] * 3}
_PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
_GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_key_value_heads": 4, "head_dim": ...}

_GEMMA3N = _SHARING | _PER_LAYER_INPUTS | ropes() | {"laurel_rank": 4, "final_logit_softcapping": 2.0}
_GEMMA3N |= {"activation_sparsity_pattern": [0.7, 0.9, 0.0, 0.0, 0.0, 0.0], "altup_coef_clip": 0.2}
_GEMMA4_DENSE = _SHARING | {
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        SLIDING: _YARN,
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 70.0},
    },
}
_GEMMA4 = _GEMMA4_DENSE | _PER_LAYER_INPUTS | {"enable_moe_block": True, "top_k_experts": 2}
_LLAMA4 = {
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 3,
    "intermediate_size_mlp": 40,
    "attention_chunk_size": WINDOW,
    "floor_scale": 5,
}
_SCOUT_ROPE = {"rope_type": "llama3", "rope_theta": 300.0, "factor": 4.0} | each(
    1.0, "low_freq_factor high_freq_factor"
)
_SCOUT_ROPE |= {"original_max_position_embeddings": 16}
_MISTRAL4 = _GROUPED | {
    "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 0.7}
}
_MINIMAX_M3 = {
    "layer_types": [FULL, "indexed_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "dense_intermediate_size": 40,
    "swiglu_limit": 1.0,
    "index_n_heads": 2,
    "index_head_dim": 8,
    "index_block_size": 4,
    "index_topk_blocks": 3,
    "rope_parameters": _YARN | {"partial_rotary_factor": 0.5},
}
_STEP = ropes() | {
    "layer_types": [FULL, SLIDING, SLIDING, FULL],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "num_sliding_attention_heads": 6,
    "share_expert_dim": 16,
    "query_pre_attn_scalar": 5,
    "swiglu_limits": [0.0, 0.0, 0.7, 0.9],
    "swiglu_limits_shared": [0.8, 0.0, 0.0, 0.6],
}
_STEP["rope_parameters"][FULL] |= {"partial_rotary_factor": 0.5}


def _wrapper(decoder, overrides, tower=_TOWER, **others):
    text = settings_for(decoder, **overrides) | {"model_type": decoder}
    return {"text_config": text, "vision_config": tower, **others}


OVERRIDES = {
    "gemma3": _wrapper("gemma3_text", dense.OVERRIDES["gemma3_text"], mm_tokens_per_image=4),
    "gemma3n": _wrapper(
        "gemma3n_text",
        _GEMMA3N,
        {"hidden_size": 16},
        audio_config={
            "hidden_size": 16,
            "conf_num_hidden_layers": 1,
            "input_feat_size": 8,
            "sscp_conv_channel_size": [2, 2],
        },
    ),
    "gemma3n_text": _GEMMA3N,
    "gemma4": _wrapper(
        "gemma4_text",
        _GEMMA4,
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _wrapper(
        "gemma4_unified_text",
        _GEMMA4_DENSE,
        each(4, "patch_size mm_embed_dim mm_posemb_size output_proj_dims"),
    ),
    "gemma4_unified_text": _GEMMA4_DENSE,
    "kimi_k25": _wrapper(
        "deepseek_v3", _GROUPED, _MUSE_TOWER, projection_hidden_size=16, tie_word_embeddings=False
    ),
    "llama4": _wrapper(
        "llama4_text",
        _LLAMA4 | {"rope_parameters": _SCOUT_ROPE},
        _TOWER | each(16, "vision_output_dim projector_input_dim projector_output_dim"),
    ),
    "llama4_text": _LLAMA4,
    "llava": _wrapper("qwen2", dense.OVERRIDES["qwen2"]),  # which mlx-lm's wrapper would run as a Llama
    "minimax_m3_vl": _wrapper("minimax_m3_vl_text", _MINIMAX_M3, projector_hidden_size=16),
    "mistral3": _wrapper("mistral", {}),
    "mistral4": _MISTRAL4,
    "muse_glimmer": _wrapper(
        "muse_glimmer_text", {"final_logit_softcapping": 2.0}, _MUSE_TOWER, **_MUSE_PROJECTOR
    ),
    "muse_spark": _wrapper(
        "muse_spark_text",
        {"moe_hidden_size": 32, "rope_parameters": ..., "residual_gate_temperature": ...}
        | {"qk_scale_factor": 1.3},
        _MUSE_TOWER,
        audio_config={"hidden_sizes": [4] * 4, "depths": [1] * 4, "out_hidden_size": 32},
        **_MUSE_PROJECTOR,
    ),
    "qwen2_5_vl": _wrapper("qwen2_5_vl_text", dense.OVERRIDES["qwen2"] | _MROPE, _QWEN_TOWER),
    "qwen2_vl": _wrapper("qwen2_vl_text", dense.OVERRIDES["qwen2"] | _MROPE, _QWEN_TOWER),
    "qwen3_vl": _wrapper("qwen3_vl_text", _MROPE, _QWEN_TOWER),
    "qwen3_vl_moe": _wrapper("qwen3_vl_moe_text", _MROPE | {"mlp_only_layers": [1]}, _QWEN_TOWER),
    "step3p7": _wrapper("step3p5", _STEP),  # only within it does transformers give that decoder a head
}
