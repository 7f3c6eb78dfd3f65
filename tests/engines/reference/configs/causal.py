"""A tiny config for each of transformers' causal model types, and for those that mlx-lm shares."""

import dataclasses

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.engines.reference.configs import shared
from tests.engines.reference.configs.common import FULL, LINEAR, SLIDING, WINDOW, each, ropes, settings_for

MODEL_TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *shared.MODEL_TYPES})

# Of the families that mlx-lm lacks, each takes those that its config declares.
_SIZES = {
    **each(4, "encoder_layers decoder_layers num_layers num_encoder_layers num_decoder_layers"),
    **each(4, "encoder_attention_heads decoder_attention_heads attention_heads num_heads"),
    **each(4, "num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads"),
    **each(48, "encoder_ffn_dim decoder_ffn_dim ffn_dim dff dim_ff d_inner feed_forward_size"),
    **each(48, "first_dense_intermediate_size mlp_only_intermediate_size dense_intermediate_size"),
    **each(24, "shared_experts_intermediate_size embedding_size input_embedding_size output_embedding_size"),
    **each(64, "n_ctx max_target_positions context_length"),
    **each(WINDOW, "window_size sliding_window_size"),
    **each(8, "kv_channels dim_head swa_head_dim mamba_d_state mamba_chunk_size chunk_size adapter_rank"),
    **each(2, "swa_num_key_value_heads linear_num_key_heads moe_topk"),
    **each(8, "linear_key_head_dim gated_norm_rank hc_lowrank loop_gate_rank router_hidden_size"),
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 12,
    "index_topk": 9,
    "index_n_heads": 32,  # with few, many of the indexer's scores are exactly 0, and a tie may go either way
    "index_head_dim": 16,
    **each(8, "indexer_head_dim indexer_budget"),
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 2,
    "unpadded_vocab_size": 60,
    "rel_extent": 20,
    "log_scaling_n_floor": 12,
    "rotary_dim": 4,
    "emb_dim": 32,
    "decoder_start_token_id": 1,
    "is_decoder": True,
}


def _with_sizes(model_type, **overrides):
    names = {field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type])}
    return settings_for(model_type, **{name: _SIZES[name] for name in _SIZES.keys() & names} | overrides)


def _wrapper(decoder, overrides=None, **others):
    return {"text_config": _with_sizes(decoder, **overrides or {}) | {"model_type": decoder}, **others}


_MIXED = {"layer_types": [SLIDING, FULL, FULL, SLIDING]}
_LATENT = {"num_key_value_heads": 4, "head_dim": ...}
_OWN_ROPE = {"rope_parameters": ...}
_DOTS3 = _LATENT | _OWN_ROPE | each(2, "swa_num_attention_heads swa_num_key_value_heads")
_DOTS3 |= each(16, "swa_q_lora_rank swa_kv_lora_rank swa_head_dim") | each(
    8, "swa_qk_nope_head_dim swa_v_head_dim"
)
_CALM = {"initializer_range": 0.8, "ngpt_alpha_init": 0.3}  # its scales divide by the first
_HYBRID = {"layers_block_type": [LINEAR, "hybrid", LINEAR, "hybrid"], "n_mamba_heads": 2}
_INKLING = {"layer_types": ["hybrid_sliding", "hybrid", "hybrid", "hybrid_sliding"]}
_BLOCKS = _INKLING | {"n_layers_per_attn_res_block": 1}
_QWEN4 = {"layer_types": [LINEAR, "indexed_attention"] * 2}
_NGRAMS = _QWEN4 | {
    "ple_layer_ids": [3],
    "ngram_vocab_size_base": 50,
    "heads_per_ngram": 2,
    "split_ngram_parts": 2,
}
_TOWER = each(16, "hidden_size intermediate_size") | {"num_hidden_layers": 1, "num_attention_heads": 2}
_PICTURES = _TOWER | {"image_size": 8, "patch_size": 4}
_QWEN_TOWER = each(16, "hidden_size intermediate_size num_position_embeddings")
_QWEN_TOWER |= {"depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}
_BYTES = _TOWER | {"vocab_size": 64, "hidden_size_global": 32}
_ASSISTED = _wrapper(
    "gemma4_text", _MIXED | _OWN_ROPE | each(0, "hidden_size_per_layer_input vocab_size_per_layer_input")
)
_ASSISTED |= {"backbone_hidden_size": 32, "num_centroids": 8, "centroid_intermediate_top_k": 2}
_MUSIC = {"decoder": _with_sizes("musicgen_decoder")}
_MUSIC |= {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}}

_OVERRIDES = {
    **each(_LATENT, "axk1 axk2 sarvam_mla youtu"),
    **each(_MIXED, "cohere2_moe cwm ergo flint granite_swa granitemoe_swa kolibri1 ministral"),
    **each(_MIXED | ropes(), "beam lfm3"),
    **each(_HYBRID, "zamba zamba2"),
    **each(_NGRAMS, "qwen4_exp_text qwen4_moe_text"),
    **each(_ASSISTED, "gemma4_assistant gemma4_unified_assistant"),
    **each(_MUSIC, "musicgen musicgen_melody"),
    "bamba": {"mamba_n_heads": 8, "attn_layer_indices": [1, 3]},
    "big_bird": {"attention_type": "original_full"},
    "blt": each(_BYTES, "patcher_config encoder_config decoder_config")
    | {"global_config": _TOWER | {"hidden_size": 32}, "encoder_hash_byte_group_vocab": 50},
    "cohere_compass_text": _MIXED | ropes(mrope_section=[2, 1, 1]),
    "deepseek_v4": {
        "layer_types": [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention", SLIDING],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5},
        "mlp_layer_types": ["hash_moe", "moe", "hash_moe", "moe"],
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "o_groups": 2,
        "o_lora_rank": 8,
    },
    "doge": {"keep_window_size": 20},
    "dory": _MIXED | ropes() | each(1, "n_input_layers n_output_layers") | _CALM,
    "dots3_note": _wrapper(
        "dots3_note_text",
        _DOTS3,
        vision_config=_TOWER | {"adapter_in_dim": 16, "adapter_out_dim": 32, "pyramid_num_routed": [-1]},
        audio_config=_TOWER | each(16, "downsample_hidden_size adapter_input_size") | {"adapter_out_dim": 32},
    ),
    "dots3_note_text": _DOTS3,
    "emu3": _wrapper(
        "emu3_text_model",
        vq_config={"codebook_size": 8, "base_channels": 32, "channel_multiplier": [1], "hidden_size": 32},
        vocabulary_map={"<image>": 60, "<|extra_200|>": 61, "<|visual token 000000|>": 62},
    ),
    "fuyu": _wrapper("persimmon", patch_size=2, image_token_id=63),
    "git": {"vision_config": _PICTURES},
    "got_ocr2": _wrapper("qwen2", vision_config=_PICTURES | each(16, "output_channels mlp_dim")),
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "inkling2_loop_text": _BLOCKS | {"loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "inkling2_text": _BLOCKS | {"n_layers_per_attn_res_block": 2},
    "inkling_text": _INKLING,
    "kolibri1_1": {
        "layer_types": [SLIDING, "indexed_attention", SLIDING, "indexed_attention"],
        "head_dim": 16,
        "index_pool_size": 16,
        **each(2, "index_num_heads index_compression index_num_local_tokens index_num_sink_tokens"),
    },
    "mllama": _wrapper(
        "mllama_text_model",
        {"cross_attention_layers": [1]},
        vision_config=_PICTURES
        | {"attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 32}
        | {"intermediate_layers_indices": [0]},
    ),
    "modernbert-decoder": _MIXED | ropes() | {"local_attention": 2 * WINDOW},
    "moshi": {"sliding_window": 64},  # as published, the whole context: only its cache has the window
    "moss_transcribe_diarize": _wrapper("qwen3", audio_config=_TOWER),
    "phi4_multimodal": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
        "vision_config": _PICTURES | {"crop_size": 8},
        "audio_config": _TOWER
        | each(16, "ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels")
        | {"num_blocks": 1},
    },
    "qwen4": _wrapper("qwen4_text", _QWEN4, vision_config=_QWEN_TOWER),
    "qwen4_exp": _wrapper("qwen4_exp_text", _NGRAMS, vision_config=_QWEN_TOWER),
    "qwen4_moe": _wrapper("qwen4_moe_text", _NGRAMS, vision_config=_QWEN_TOWER),
    "qwen4_text": _QWEN4,
    "reformer": {
        "attn_layers": ["local"] * 4,
        "axial_pos_shape": [8, 8],
        "axial_pos_embds_dim": [16, 16],
        "local_attn_chunk_length": 4,
    },
    "roc_bert": each(16, "pronunciation_embed_dim pronunciation_vocab_size shape_embed_dim shape_vocab_size"),
    "vaultgemma": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.5},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "qk_dim_factor": 0.5, "v_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": _OWN_ROPE | {"num_experts_per_tok": 1, "layer_types": ["hybrid", "hybrid_sliding"] * 2},
}


def tiny_settings(model_type):
    if model_type in shared.MODEL_TYPES:
        return shared.tiny_settings(model_type)
    return _with_sizes(model_type, **_OVERRIDES.get(model_type, {}))
