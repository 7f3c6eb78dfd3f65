"""What the tiny configs of dense decoders need besides the common sizes."""

from tests.engines.reference.configs.common import FULL, SLIDING, YARN, ropes

_MIXED = {"layer_types": [SLIDING, FULL, FULL, SLIDING]}
_QWEN = {"use_sliding_window": True, "max_window_layers": 2}
_CAPS = {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5}
_LONGROPE = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 6.0, 9.0]}

OVERRIDES = {
    "cohere2": _MIXED,
    "exaone4": _MIXED,
    "gemma2": _CAPS | {"attn_logit_softcapping": 1.5},
    "gemma3_text": _MIXED | ropes() | _CAPS,
    "gpt_neox": {"intermediate_size": 128},  # the only width that mlx-lm can convert
    "gptj": {"rotary_dim": 4},
    "ministral3": {"rope_parameters": YARN | {"rope_theta": 300.0, "llama_4_scaling_beta": 0.4}},
    "nanochat": {"rope_parameters": ..., "rms_norm_eps": ..., "final_logit_softcapping": ...},
    "olmo3": _MIXED | ropes(),
    "phi3": {"rope_parameters": {"rope_type": "longrope", "rope_theta": 300.0} | _LONGROPE},
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "smollm3": {"use_sliding_window": True, "no_rope_layer_interval": 2},
}
