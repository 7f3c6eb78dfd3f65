"""The sizes that all the tiny configs share, and how a family's config is made from them."""

import dataclasses

from transformers import CONFIG_MAPPING

from exo_jupyter.engines.checkpoint.config_reader import is_inert

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
WINDOW, ORIGINAL_LENGTH = 6, 16


def each(value, names):
    return dict.fromkeys(names.split(), value)


# A family takes those that its config declares.
_SIZES = {
    **each(32, "hidden_size n_embd d_model"),
    **each(4, "num_hidden_layers n_layer n_layers num_attention_heads n_head n_heads"),
    **each(64, "vocab_size max_position_embeddings n_positions max_seq_len model_max_length"),
    **each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **each(2, "num_key_value_heads num_experts_per_tok num_experts_per_token"),
    **each(24, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **each(1, "n_group topk_group first_k_dense_replace n_shared_experts num_shared_experts"),
    **each(16, "kv_lora_rank q_lora_rank"),
    **each(8, "qk_rope_head_dim qk_nope_head_dim v_head_dim"),
    "intermediate_size": 48,
    "head_dim": 8,
    "sliding_window": WINDOW,
    "original_max_position_embeddings": ORIGINAL_LENGTH,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL_LENGTH}
YARN |= {"beta_fast": 2.0, "beta_slow": 0.2}


def settings_for(model_type, **overrides):
    """Small sizes, and every real number off its default. An override of ... removes a setting."""
    settings = {}
    for field in dataclasses.fields(CONFIG_MAPPING[model_type]):
        if field.name in _SIZES:
            settings[field.name] = _SIZES[field.name]
        elif field.name == "rope_parameters":
            settings[field.name] = YARN | {"rope_theta": 300.0}
        elif isinstance(field.default, float) and not is_inert(field.name):
            # An epsilon must be large for a wrong one to show.
            settings[field.name] = 0.01 if "eps" in field.name else field.default * 1.3
    return {name: value for name, value in (settings | overrides).items() if value is not ...}


def ropes(**shared):
    """For a family with a RoPE for each kind of layer."""
    sliding = {"rope_type": "default", "rope_theta": 70.0}
    return {"rope_parameters": {SLIDING: sliding | shared, FULL: YARN | {"rope_theta": 300.0} | shared}}
