"""Tiny random models of mlx-lm's architectures, written as real checkpoint folders."""

import json
import zlib
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

from exo_jupyter.engines.checkpoint.description import describe
from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from exo_jupyter.engines.mlx.loading import matching
from exo_jupyter.engines.mlx.loading.architecture import mended
from exo_jupyter.engines.mlx.loading.model_args import arguments

N_LAYERS = 4
WINDOW = 4  # tokens; the sweep's prompts are longer

_S, _F = "sliding_attention", "full_attention"


def _all(value, names):
    return dict.fromkeys(names.split(), value)


# A model ignores the settings that it does not know, so one config holds every family's spelling.
_COMMON = {
    **_all(32, "hidden_size n_embd d_model model_dim hidden_dim block_dim dim_model_base"),
    **_all(N_LAYERS, "num_hidden_layers num_layers n_layer n_layers num_transformer_layers"),
    **_all(64, "intermediate_size n_inner ffn_hidden_size intermediate_size_mlp ff_intermediate_size"),
    **_all(2, "num_attention_heads num_heads n_head n_heads"),
    **_all(1, "num_key_value_heads num_kv_heads n_kv_heads"),
    **_all(2048, "max_position_embeddings n_positions n_ctx block_size model_max_length"),
    **_all(1e-5, "rms_norm_eps layer_norm_epsilon layer_norm_eps norm_eps layernorm_epsilon"),
    **_all(False, "tie_word_embeddings attention_bias mlp_bias use_bias"),
    **_all(True, "use_qk_norm qk_norm"),
    **_all(0, "pad_token_id bos_token_id eos_token_id"),
    "head_dim": 16,
    "rope_theta": 10000.0,
}
_MOE = {
    **_all(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_all(2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    **_all(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **_all(32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size share_expert_dim"),
    **_all(1, "n_shared_experts num_shared_experts num_shared_expert n_group topk_group"),
    **_all(1, "first_k_dense_replace num_dense_layers decoder_sparse_step"),
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "mlp_only_layers": [],
}
_LATENT = {
    **_all(32, "kv_lora_rank q_lora_rank"),
    **_all(8, "qk_rope_head_dim qk_nope_head_dim"),
    "v_head_dim": 16,
    "num_key_value_heads": 2,
}
_DEEPSEEK = _MOE | _LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_INDEXER = {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 4}
_SLIDING = {"sliding_window": WINDOW, "layer_types": [_S, _F, _S, _F]}
_PATTERN = {"sliding_window": WINDOW, "sliding_window_pattern": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_ROPES = {"rope_parameters": {_S: _ROPE, _F: _ROPE}}
_YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024, "mscale_all_dim": 1.0}
_SCALED = {"rope_parameters": _ROPE | _YARN | {"rope_type": "yarn", "llama_4_scaling_beta": 0.1}}
_HALF_ROPE = {"partial_rotary_factor": 0.5}
_ALL_HEADS = {"num_key_value_heads": 2}
_TIED = {"tie_word_embeddings": True}
_MAMBA = {
    **_all(4, "conv_kernel mamba_d_conv mamba_n_heads mamba_num_heads time_step_rank"),
    **_all(32, "state_size ssm_state_size mamba_d_state"),
    **_all(16, "mamba_d_head mamba_head_dim"),
    **_all(1, "n_groups mamba_n_groups"),
    **_all(True, "use_conv_bias mamba_conv_bias"),
    "mamba_expand": 2,
    "mamba_d_ssm": 64,
    "mamba_proj_bias": False,
}
_DELTA = {
    **_all(2, "linear_num_value_heads linear_num_key_heads full_attention_interval"),
    **_all(32, "linear_key_head_dim linear_value_head_dim"),
    "linear_conv_kernel_dim": 4,
}
_KDA_LAYERS = {"kda_layers": [1, 3], "full_attn_layers": [2, 4]}  # counted from 1
_KDA = {"linear_attn_config": _KDA_LAYERS | {"num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}}
_CONV = {"conv_bias": False, "conv_L_cache": 3, "layer_types": ["conv", _F, "conv", _F]}
_LFM = _CONV | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False}
_GRANITE = _all(0.5, "logits_scaling attention_multiplier embedding_multiplier residual_multiplier")
_MINICPM = {"scale_depth": 1.4, "scale_emb": 2.0}
_LING = _MOE | {"layer_group_size": 2, "group_norm_size": 1}
_LONGCAT = _DEEPSEEK | _all(True, "mla_scale_q_lora mla_scale_kv_lora")
_LONGCAT |= {"attention_method": "MLA", "zero_expert_type": "identity", "zero_expert_num": 1}
_HUNYUAN = _MOE | {"use_mixed_mlp_moe": True, "cla_share_factor": 2}
_HUNYUAN |= {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}
_GEMMA4 = _PATTERN | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
_SHARED_KV = {"num_hidden_layers": 6, "layer_types": [_S, _F] * 3, "num_kv_shared_layers": 2}
_NAS_BLOCK = {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.5}}

# By model_type; what follows a "+" only names a variant. A config with "text" is nested as text_config.
# fmt: off
CONFIGS = {
    # Dense
    **_all({}, "cohere ernie4_5 exaone gemma gemma2 glm helium hunyuan_v1_dense internlm2 "
               "internlm3 llama mimo mistral nanbeige nanochat olmo2 phi3 qwen2 qwen3 seed_oss "
               "smollm3 starcoder2 talkie telechat3"),
    "apertus": {"post_norm": False},
    "glm4": _HALF_ROPE,
    "gpt2": _ALL_HEADS | _TIED,
    "gpt_bigcode": {},
    "gpt_neox": _ALL_HEADS | {"rotary_emb_base": 10000, "rotary_pct": 0.5},
    "gptj": {"rotary_dim": 8},
    "granite": _GRANITE,
    "lille-130m": {"n_embd": 64},
    "llama+tied": _TIED,
    "minicpm": _MINICPM,
    "minicpm3": _MINICPM | _LATENT | {"rope_scaling": {"original_max_position_embeddings": 2048}},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {"block_configs": [_NAS_BLOCK, _NAS_BLOCK | {"attention": {"no_op": True}}] * 2},
    "openelm": {"ffn_dim_divisor": 16, "num_query_heads": [2, 2, 4, 4], "num_kv_heads": [1, 1, 2, 2],
                "ffn_multipliers": [1.0, 1.5, 2.0, 2.5]},
    "phi": _HALF_ROPE,
    "plamo": {"n_shared_head": 2},
    "qwen": _ALL_HEADS | {"kv_channels": 16},
    "stablelm": _HALF_ROPE | {"use_qkv_bias": True},
    "youtu_llm": _LATENT,
    # Sliding windows and chunks
    "baichuan_m1": {"sliding_window": WINDOW, "sliding_window_layers": [0, 2], "conv_window": 2},
    "cohere2": _PATTERN,
    "exaone4": _SLIDING | {"sliding_window_pattern": "LG"},
    "gemma3_text": _PATTERN,
    "gemma4_text": _GEMMA4,
    "llama+sliding": _SLIDING,
    "llama4_text": {"no_rope_layers": [1, 1, 1, 0]},
    "ministral3": _SLIDING | _SCALED,
    "muse_glimmer": _SLIDING | {"text": "muse_glimmer_text"},
    "olmo3": _SLIDING,
    "plamo3": _PATTERN | {"window_size": WINDOW},
    "spark2_5": _SLIDING | _ROPES,
    # Mixtures of experts
    **_all(_MOE, "Klear bailing_moe deepseek dots1 ernie4_5_moe mixtral olmoe qwen2_moe qwen3_moe"),
    "afmoe": _MOE | _SLIDING,
    "dbrx": {"ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
             "attn_config": {"kv_n_heads": 1, "clip_qkv": 8, "rope_theta": 10000}},
    "exaone_moe": _MOE | _SLIDING | {"is_moe_layer": [False, True, True, True]},
    "glm4_moe": _MOE | _HALF_ROPE,
    "gpt_oss": _MOE | _SLIDING,
    "granitemoe": _MOE | _GRANITE,
    "hunyuan": _HUNYUAN | {"use_cla": False},
    "hunyuan+shared": _HUNYUAN | {"use_cla": True, "num_hidden_layers": 6, "cla_share_factor": 3},
    "laguna": _MOE | _SLIDING,
    "llama4": _MOE | {"text": "llama4_text", "attention_chunk_size": WINDOW, "interleave_moe_layer_step": 2,
                      "num_experts_per_tok": 1},
    "mellum": _MOE | _SLIDING | _ROPES,
    "mimo_v2_flash": _DEEPSEEK | _HALF_ROPE | _all(16, "swa_head_dim swa_v_head_dim") | {
        "hybrid_layer_pattern": [1, 0, 1, 0], "moe_layer_freq": [0, 1, 1, 1], "sliding_window_size": WINDOW,
        "add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False, "swa_rope_theta": 1e4,
        "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "num_key_value_heads": 1,
        "layer_types": [_S, _F, _S, _F], "n_shared_experts": None,
        "rope_parameters": {_S: _ROPE | _HALF_ROPE, _F: _ROPE | _HALF_ROPE}},
    "minimax": _MOE | {"rotary_dim": 8},
    "minimax_m3_vl": _MOE | {"text": "minimax_m3", "dense_intermediate_size": 64, "rotary_dim": 8,
                             "index_n_heads": 1, "index_head_dim": 16, "index_block_size": 2,
                             "index_topk_blocks": 2, "layer_types": [_F, "minimax_m3_sparse"] * 2},
    "phimoe": _MOE | {"rope_scaling": {"type": "longrope", "short_mscale": 1.0, "long_mscale": 1.0,
                                       "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}},
    "phixtral": _MOE | {"rotary_dim": 8},
    "solar_open": _MOE,
    "step3p5": _MOE | _SLIDING | {"num_attention_groups": 1},
    # Latent attention
    **_all(_DEEPSEEK, "deepseek_v3 glm4_moe_lite"),
    "deepseek_v2": _DEEPSEEK | {"topk_method": "greedy", "rope_scaling": _YARN, "norm_topk_prob": False,
                                "scoring_func": "softmax"},
    "deepseek_v32": _DEEPSEEK | _INDEXER,
    "glm_moe_dsa": _DEEPSEEK | _INDEXER | {"rope_parameters": _ROPE},
    "longcat_flash": _LONGCAT | {"num_layers": N_LAYERS, "num_hidden_layers": 2 * N_LAYERS},  # of attention
    "longcat_flash_ngram": _LONGCAT | {"ngram_vocab_size_ratio": 2, "emb_neighbor_num": 3,
                                       "emb_split_num": 2},
    "mistral4": _DEEPSEEK | _SCALED,
    # Recurrent and hybrid
    "bailing_hybrid": _LING | _LATENT,
    "bailing_moe_linear": _LING,
    "bailing_moe_v3": _LING | _LATENT | {"head_dim": 32},
    "falcon_h1": _MAMBA,
    "gear": _CONV | {"sliding_window": WINDOW, "layer_types": ["conv_mixer", _S, _F, _S]},
    "granitemoehybrid": _MAMBA | _MOE | _GRANITE | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": _MAMBA | _MOE | _all(1, "attn_layer_offset expert_layer_offset")
             | _all(2, "attn_layer_period expert_layer_period"),
    "kimi_k3": _DEEPSEEK | _KDA | {"text": "kimi_linear"},
    "kimi_k3+residuals": _DEEPSEEK | _KDA | {"text": "kimi_linear", "attn_res_block_size": 2},
    "kimi_linear": _DEEPSEEK | _KDA | {"q_lora_rank": None},
    "lfm2": _LFM,
    "lfm2_moe": _CONV | _MOE | {"use_expert_bias": True},
    "mamba": _MAMBA,
    "mamba2": _MAMBA | {"num_heads": 4, "time_step_limit": [0.0, 100.0]},
    "nemotron_h": _MAMBA | _MOE | {"hybrid_override_pattern": "M*EM"},
    "olmo_hybrid": _DELTA | {"linear_allow_neg_eigval": True, "layer_types": ["linear_attention", _F] * 2},
    "plamo2": _MAMBA | {"hidden_size_per_head": 16},
    "qwen3_5": _DELTA | {"text": "qwen3_5_text"},
    "qwen3_5_moe": _DELTA | _MOE | {"text": "qwen3_5_moe_text"},
    "qwen3_next": _DELTA | _MOE | _HALF_ROPE,
    "recurrent_gemma": {"conv1d_width": 4, "logits_soft_cap": 30.0, "attention_window_size": WINDOW,
                        "block_types": ["recurrent", "attention"]},
    "rwkv7": _all(8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    # The text parts of multimodal models
    "gemma3": _PATTERN | {"text": "gemma3_text"},
    "gemma4": _GEMMA4 | {"text": "gemma4_text"},
    "kimi_k25": _DEEPSEEK | {"text": "deepseek_v3"},
    "kimi_vl": _DEEPSEEK | {"text": "deepseek_v3"},
    "lfm2-vl": _LFM | {"text": "lfm2"},
    "mistral3": {"text": "llama"},
    "pixtral": {"text": "llama"},
    "qwen2_vl": {"text": "qwen2"},
    "qwen3_vl": {"text": "qwen3"},
    "qwen3_vl_moe": _MOE | {"text": "qwen3_moe"},
    # With cuts that are illegal
    "afm7": {"num_kv_reuse_layers": 2},
    "deepseek_v41": _DEEPSEEK | _INDEXER | {
        "head_dim": 32, "index_head_dim": 32, "o_groups": 2, "o_lora_rank": 16, "sliding_window": WINDOW,
        "hc_mult": 2, "hc_sinkhorn_iters": 2, "scoring_func": "sqrtsoftplus", "compress_ratios": [0, 2, 2, 2],
        "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3]},
    "gemma3n": _SLIDING | _SHARED_KV | {
        "text": "gemma3n_text", "rope_local_base_freq": 1000.0, "final_logit_softcapping": 30.0,
        "activation_sparsity_pattern": [0.9] + [0.0] * 5, "hidden_size_per_layer_input": 8, "laurel_rank": 4,
        "altup_num_inputs": 3, "altup_coef_clip": 120.0, "altup_correct_scale": True, "altup_active_idx": 0},
    "gemma4_text+shared": _GEMMA4 | _SHARED_KV,
    "iquestloopcoder": {"loop_window_size": WINDOW},
    "nanbeige+looped": {"num_loops": 2},
}
# fmt: on

# The legal cuts of those that cannot be cut before every layer.
RESTRICTED_CUTS = {
    "afm7": (1,),
    "deepseek_v41": (),
    "gemma3n": (1, 2),
    "gemma4_text+shared": (1, 2),
    "iquestloopcoder": (),
    "nanbeige+looped": (),
}


def config_of(name, vocab_size=64, **overrides):
    vocabulary = _all(vocab_size, "vocab_size num_vocab vocab_size_per_layer_input")
    config = {"rope_scaling": None} | _COMMON | vocabulary | CONFIGS[name] | overrides
    if text := config.pop("text", None):
        config = {"text_config": config | {"model_type": text}} | vocabulary
    return config | {"model_type": name.partition("+")[0]}


def random_weights(config):
    """Noise is added to every constant, such as a norm's ones, so that no weight can go missing unseen."""
    description = describe(config)
    model_class, args_class = _get_classes(arguments(description))
    model = mended(model_class, args_class.from_dict(arguments(description)), description)
    mx.random.seed(zlib.crc32(config["model_type"].encode()))
    if description.defaults and description.tied:
        matching.tie_head(model)
    elif description.defaults and not matching.has_head(model):
        matching.add_head(model)
    return {
        name: weight + 0.05 * mx.random.normal(weight.shape) if weight.dtype == mx.float32 else weight
        for name, weight in tree_flatten(model.parameters())
    }


def write_checkpoint(name, folder, vocab_size=64, *, dtype="float32", file_per_layer=False, **overrides):
    """Write the config and weights (no tokenizer) of `CONFIGS[name]` with `overrides`. Returns `folder`."""
    config = config_of(name, vocab_size, **overrides)
    weights = {
        key: weight.astype(getattr(mx, dtype)) if weight.dtype == mx.float32 else weight
        for key, weight in random_weights(config).items()
    }
    return save_checkpoint(folder, config, weights, file_per_layer=file_per_layer)


def save_checkpoint(folder, config, weights, *, file_per_layer=False):
    """With `file_per_layer`, model-N.safetensors holds layer N and model-rest.safetensors all else."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if not file_per_layer:
        mx.save_safetensors(str(folder / "model.safetensors"), weights)
        return folder
    places = {
        key: f"model-{'rest' if layer_of(key) is None else layer_of(key)}.safetensors" for key in weights
    }
    for file in set(places.values()):
        mx.save_safetensors(str(folder / file), {key: weights[key] for key in weights if places[key] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
