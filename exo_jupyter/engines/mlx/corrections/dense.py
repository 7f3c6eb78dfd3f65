"""Corrections for dense decoders."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.intercept import wrap
from exo_jupyter.engines.mlx.corrections.correction import (
    Config,
    Correction,
    Weights,
    activation,
    assign,
    gated_mlps,
    head_size,
    named,
    plain_mlps,
    renamed,
    require_layers,
)


def _slides(config: Config) -> list[bool]:
    return [kind == "sliding_attention" for kind in config["layer_types"]]


def _llama(model: Any, config: Config) -> None:
    if config["hidden_act"] not in ("silu", "swish"):
        gated_mlps(named(model, "mlp"), activation(config, "hidden_act"))


def _olmo(model: Any, config: Config) -> None:
    """It is a Llama whose norms are LayerNorms without weights."""
    _llama(model, config)
    for owner in list(model.modules()):
        for name in [name for name, child in owner.items() if isinstance(child, nn.RMSNorm)]:
            owner[name] = nn.LayerNorm(config["hidden_size"], affine=False)


def _cohere2(model: Any, config: Config) -> None:
    """Only the sliding layers have RoPE, and mlx-lm takes those to follow a period."""
    for layer, slides in zip(model.layers, _slides(config), strict=True):
        layer.self_attn.use_sliding_window = slides


def _exaone4(model: Any, config: Config) -> None:
    """The same, where there is a window at all."""
    for layer, slides in zip(model.layers, _slides(config), strict=True):
        layer.self_attn.use_rope = slides or config["sliding_window"] is None


def _gemma2_arguments(config: Config) -> Config:
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if config[name] is None:
            raise Unsupported(f"its {name} is null, and mlx-lm's code for it always applies a cap")
    return {}


def _olmo3_arguments(config: Config) -> Config:
    require_layers(config, "sliding_attention", "full_attention")
    return {}


def _gemma2(model: Any, _: Config) -> None:
    """Its scores have two axes of heads, and a batch's mask has only one."""

    def attend(original: Callable[..., mx.array], this: Any, x: mx.array, mask: Any, cache: Any) -> mx.array:
        is_batched = this.repeats > 1 and getattr(mask, "ndim", 0) == 4
        return original(this, x, mask[:, None] if is_batched else mask, cache)

    for layer in model.layers:
        wrap(layer.self_attn, attend)


def _gemma3(model: Any, config: Config) -> None:
    """mlx-lm rounds the embedding's scale to bfloat16 in any type, and has no cap on the logits."""
    scale = config["hidden_size"] ** 0.5
    rounding = scale / float(mx.array(scale, mx.bfloat16))

    def embed(
        original: Callable[..., mx.array], this: Any, tokens: mx.array, cache: Any = None, *_: Any
    ) -> mx.array:
        rows = this.embed_tokens(tokens)
        return original(this, tokens, cache, rows if rows.dtype == mx.bfloat16 else rows * rounding)

    decoder = getattr(model, "language_model", model)
    wrap(decoder.model, embed)
    if decoder is model and (cap := config["final_logit_softcapping"]):  # transformers' wrapper has none
        wrap(decoder, lambda original, *args, **kwargs: cap * mx.tanh(original(*args, **kwargs) / cap))


def _glm(model: Any, config: Config) -> None:
    """mlx-lm turns the whole head."""
    assign(model, "rope", dims=int(config["head_dim"] * config["partial_rotary_factor"]))


def _plamo3(model: Any, _: Config) -> None:
    """Its mask lets a token see `window_size` earlier ones, for which its cache is one too short."""
    model.config = replace(model.config, sliding_window=model.config.window_size + 1)


def _gpt2_scales(model: Any, config: Config) -> None:
    for index, layer in enumerate(model.layers):
        scale = layer.attn.scale if config["scale_attn_weights"] else 1.0
        layer.attn.scale = scale / (index + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale


def _mlps(up: str, down: str, width: str, setting: str, *others: Callable[[Any, Config], None]) -> Correction:
    """In mlx-lm these have one activation, often another than the default, and some have one width."""

    def modules(model: Any, config: Config) -> None:
        plain_mlps(model, up, down, config[width] or 4 * config["hidden_size"], activation(config, setting))
        for other in others:
            other(model, config)

    return Correction(modules=modules, honours={width, setting})


def _gpt_bigcode_tensors(weights: Weights, config: Config) -> Weights:
    if not config["multi_query"]:
        raise Unsupported("with multi_query off, its queries, keys and values are stored in another order")
    return weights


_NANOCHAT_NAMES = [
    (r"^model\.embed_tokens", "transformer.wte"),
    (r"^model\.layers", "transformer.h"),
    (r"self_attn\.o_proj", "attn.c_proj"),
    (r"self_attn\.([qkv])_proj", r"attn.c_\1"),
    (r"mlp\.fc1", "mlp.c_fc"),
    (r"mlp\.fc2", "mlp.c_proj"),
]
_LLAMA = Correction(
    arguments=lambda _: {"layer_types": None},  # mlx-lm fails unless some layer has full attention
    modules=_llama,
    honours={"hidden_act"},
)
_GPT2 = _mlps("c_fc", "c_proj", "n_inner", "activation_function", _gpt2_scales)
_WHOLE_HEADS = {"head_dim": lambda config: config["hidden_size"] // config["num_attention_heads"]}
_CLASSIFIER = ("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels")
_IN_FLOAT32 = ("reorder_and_upcast_attn", "attention_softmax_in_fp32", "scale_attention_softmax_in_fp32")

CORRECTIONS = {
    **dict.fromkeys(("llama", "mistral", "ministral", "iquestcoder"), _LLAMA),
    "apertus": Correction(arguments=lambda _: {"mlp_bias": False, "post_norm": False, "qk_norm": True}),
    "cohere2": Correction(
        arguments=lambda _: {"sliding_window_pattern": 1}, modules=_cohere2, requires=_WHOLE_HEADS
    ),
    "exaone": Correction(requires=_WHOLE_HEADS),
    "exaone4": Correction(
        arguments=lambda _: {"sliding_window_pattern": None},
        modules=_exaone4,
        honours={"sliding_window_pattern"},
    ),
    "gemma": Correction(  # mlx-lm has the exact GELU
        modules=lambda model, config: gated_mlps(named(model, "mlp"), activation(config, "hidden_act")),
        honours={"hidden_act"},
    ),
    "gemma2": Correction(arguments=_gemma2_arguments, modules=_gemma2),
    "gemma3_text": Correction(
        arguments=lambda _: {"sliding_window_pattern": 1},
        modules=_gemma3,
        honours={"final_logit_softcapping"},
        overflows=True,
    ),
    "glm": Correction(modules=_glm, honours={"partial_rotary_factor"}),
    "gpt2": replace(
        _GPT2,
        arguments=lambda config: {"n_ctx": config["n_positions"]},
        tensors=lambda weights, _: renamed(weights, (r"^transformer\.", "")),
        honours={
            *_GPT2.honours,
            "scale_attn_weights",
            "scale_attn_by_inverse_layer_idx",
            *_CLASSIFIER,
            *_IN_FLOAT32,
        },
    ),
    "gpt_bigcode": replace(
        _GPT2,
        arguments=lambda config: {"n_inner": config["n_inner"] or 4 * config["n_embd"]},
        tensors=_gpt_bigcode_tensors,
        honours={*_GPT2.honours, "scale_attn_weights", *_IN_FLOAT32},
    ),
    "gpt_neox": replace(
        _mlps("dense_h_to_4h", "dense_4h_to_h", "intermediate_size", "hidden_act"),
        arguments=lambda config: {"rotary_emb_base": 10000, "rotary_pct": config["partial_rotary_factor"]},
        tensors=lambda weights, _: renamed(weights, (r"^lm_head\.", "embed_out.")),
        honours={"hidden_act", "partial_rotary_factor"},
        overflows=True,  # Pythia's attention scores
    ),
    "gptj": _mlps("fc_in", "fc_out", "n_inner", "activation_function"),
    "ministral3": Correction(arguments=lambda _: {"layer_types": None}),
    "nanochat": Correction(
        tensors=lambda weights, _: renamed(weights, *_NANOCHAT_NAMES), requires={"rms_norm_eps": 1e-5}
    ),
    "olmo": replace(  # mlx-lm's own is for the checkpoints that need the ai2-olmo package
        _LLAMA, arguments=lambda _: {"model_type": "llama", "rms_norm_eps": 1e-5}, modules=_olmo
    ),
    "olmo3": Correction(arguments=_olmo3_arguments),
    "phi": _mlps("fc1", "fc2", "intermediate_size", "hidden_act"),
    "plamo3": Correction(modules=_plamo3),
    "qwen2": Correction(modules=head_size, honours={"head_dim"}),
    "qwen3": Correction(arguments=lambda _: {"rope_parameters": None}),  # or it would scale a RoPE of its own
    "smollm3": replace(_LLAMA, honours={"hidden_act", "no_rope_layer_interval"}),
    "starcoder2": _mlps("c_fc", "c_proj", "intermediate_size", "hidden_act"),
}
