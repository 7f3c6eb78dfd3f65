"""The settings of published models, in the spelling of their config.json. Only widths and counts are cut."""

from tests.engines.reference.configs.common import FULL, SLIDING

_CUT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "vocab_size": 64,
    "pad_token_id": 0,
}
_CUT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "torch_dtype": "bfloat16"}
_SILU = _CUT | {"hidden_act": "silu", "attention_bias": False, "tie_word_embeddings": False}
_LLAMA3 = _SILU | {
    "model_type": "llama",
    "max_position_embeddings": 131072,
    "mlp_bias": False,
    "pretraining_tp": 1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_ROPE |= {"original_max_position_embeddings": 8192}
_QWEN3 = _SILU | {
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "max_window_layers": 28,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "sliding_window": None,
    "use_sliding_window": False,
}
_QWEN_EXPERTS = {
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 32,
    "num_experts": 12,
}
_QWEN_EXPERTS |= {"norm_topk_prob": True, "output_router_logits": False, "router_aux_loss_coef": 0.001}
_LATENT = _SILU | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 64,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
    "topk_method": "noaux_tc",
}
_GEMMA = _CUT | {"head_dim": 256, "query_pre_attn_scalar": 256, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA |= {"rms_norm_eps": 1e-6, "attention_bias": False, "cache_implementation": "hybrid"}
_GPT2 = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "n_ctx": 1024,
    "n_positions": 1024,
    "summary_type": "cls_index",
    "summary_first_dropout": 0.1,
    "task_specific_params": {"text-generation": {"do_sample": True, "max_length": 50}},
    "n_embd": 64,
    "n_head": 4,
    "n_layer": 4,
    "vocab_size": 64,
}

# By the beginning of their cards' names, and then some that the catalog lacks.
PUBLISHED = {
    "deepseek-v3.2": _LATENT
    | {
        "model_type": "deepseek_v32",
        "ep_size": 1,
        "first_k_dense_replace": 3,
        "index_head_dim": 128,
        "index_n_heads": 16,
        "index_topk": 2048,
        "max_position_embeddings": 163840,
        "moe_layer_freq": 1,
        "n_group": 8,
        "n_routed_experts": 24,
        "num_experts_per_tok": 8,
        "qk_nope_head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_scaling": {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0}
        | {"mscale_all_dim": 1.0, "original_max_position_embeddings": 4096},
        "rope_theta": 10000,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_group": 4,
        "v_head_dim": 128,
    },
    "distilgpt-2": _GPT2 | {"_num_labels": 1, "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}},
    "glm-4.7-flash": _LATENT
    | {
        "model_type": "glm4_moe_lite",
        "first_k_dense_replace": 1,
        "max_position_embeddings": 202752,
        "n_group": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 4,
        "partial_rotary_factor": 1.0,
        "qk_nope_head_dim": 192,
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "rope_theta": 1000000,
        "routed_scaling_factor": 1.8,
        "topk_group": 1,
        "v_head_dim": 256,
    },
    "gpt-2": _GPT2,
    "gpt-oss": _SILU
    | {
        "model_type": "gpt_oss",
        "attention_bias": True,
        "experts_per_token": 4,
        "head_dim": 64,
        "initial_context_length": 4096,
        "layer_types": [SLIDING, FULL] * 2,
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 4,
        "num_local_experts": 8,
        "rms_norm_eps": 1e-5,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
        | {"original_max_position_embeddings": 4096, "truncate": False},
        "rope_theta": 150000,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
    },
    "llama-3.1": _LLAMA3 | {"head_dim": 128, "rope_scaling": _LLAMA3_ROPE | {"factor": 8.0}},
    "llama-3.2": _LLAMA3
    | {"head_dim": 64, "rope_scaling": _LLAMA3_ROPE | {"factor": 32.0}, "tie_word_embeddings": True},
    "qwen3-0.6b": _QWEN3 | {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3-30b": _QWEN3 | _QWEN_EXPERTS | {"model_type": "qwen3_moe", "num_experts_per_tok": 8},
    "qwen3-next": _SILU
    | _QWEN_EXPERTS
    | {
        "model_type": "qwen3_next",
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "num_experts_per_tok": 10,
        "partial_rotary_factor": 0.25,
        "rms_norm_eps": 1e-6,
        "rope_scaling": None,
        "rope_theta": 10000000,
        "shared_expert_intermediate_size": 32,
        "use_sliding_window": False,
    },
    "smollm2": _LLAMA3
    | {
        "is_llama_config": True,
        "max_position_embeddings": 8192,
        "rope_interleaved": False,
        "rope_scaling": None,
        "rope_theta": 100000,
        "tie_word_embeddings": True,
    },
    "gemma-2": _GEMMA
    | {
        "model_type": "gemma2",
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "rope_theta": 10000.0,
        "sliding_window": 4096,
    },
    "gemma-3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 7,
        "rope_local_base_freq": 10000,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_theta": 1000000,
        "sliding_window": 1024,
        "sliding_window_pattern": 6,
    },
}
PUBLISHED["llama-3.3"] = PUBLISHED["llama-3.1"]
