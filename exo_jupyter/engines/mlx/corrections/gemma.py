"""Corrections for the decoders of Gemma 3n and Gemma 4."""

import re
from dataclasses import replace
from typing import Any

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from exo_jupyter.engines.mlx.corrections.correction import Config, Correction, Weights, renamed
from exo_jupyter.engines.mlx.corrections.wrappers import bare_names, wrapped_in

# Published checkpoints hold these also for the layers that take their keys and values from earlier ones.
_KEYS_AND_VALUES = r"\.self_attn\.[kv]_(proj|norm)\."


def _gemma3n_arguments(config: Config) -> Config:
    """transformers clips its coefficients only while it trains."""
    if {*config["layer_types"]} != {"sliding_attention", "full_attention"}:
        raise Unsupported("mlx-lm's code for it needs both sliding and full attention in layer_types")
    return {"rope_local_base_freq": 10000.0, "altup_coef_clip": None}


def _gemma3n(model: Any, _: Config) -> None:
    """mlx-lm wants those tensors, which it does not use and transformers does not save."""
    for attention in (layer.self_attn for layer in model.layers):
        if attention.is_kv_shared_layer:
            del attention["k_proj"], attention["v_proj"], attention["k_norm"]


def _gemma3n_tensors(weights: Weights, config: Config) -> Weights:
    first_sharing = config["num_hidden_layers"] - config["num_kv_shared_layers"]
    used = {
        name: array
        for name, array in bare_names(weights, config).items()
        if not (re.search(_KEYS_AND_VALUES, name) and (layer_of(name) or 0) >= first_sharing)
    }
    return renamed(used, (r"^model\.", "model.language_model."))


def _gemma4_arguments(config: Config) -> Config:
    """transformers has sizes for each layer, and mlx-lm one set for those with full attention."""
    usual = {name: config[name] for name in ("head_dim", "num_key_value_heads")}
    own = {int(layer): sizes for layer, sizes in (config.get("per_layer_config") or {}).items()}
    layers = [usual | own.get(layer, {}) for layer in range(config["num_hidden_layers"])]
    full = usual | {"head_dim": layers[-1]["head_dim"]}
    if config["attention_k_eq_v"]:
        full["num_key_value_heads"] = layers[-1]["num_key_value_heads"]
    if layers != [full if kind == "full_attention" else usual for kind in config["layer_types"]]:
        raise Unsupported("its per_layer_config gives layers settings that mlx-lm's code cannot give them")
    return {
        "model_type": "gemma4_text",
        "global_head_dim": full["head_dim"],
        "num_global_key_value_heads": full["num_key_value_heads"],
        "rope_parameters": {},
    }


GEMMA3N = Correction(
    arguments=_gemma3n_arguments,
    nesting=wrapped_in("gemma3n"),
    modules=_gemma3n,
    tensors=_gemma3n_tensors,
    unused=_KEYS_AND_VALUES,
)
GEMMA4 = Correction(
    arguments=_gemma4_arguments,
    honours={
        *("per_layer_config", "head_dim", "num_key_value_heads"),
        # mlx-lm reads these only in a model that has such parts.
        *("vocab_size_per_layer_input", "num_experts", "top_k_experts"),
    },
    requires={  # with "vision", only the tokens of a picture see ahead
        "use_bidirectional_attention": lambda config: config["use_bidirectional_attention"] and "vision"
    },
    unused=_KEYS_AND_VALUES,
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    arguments=lambda config: (
        _gemma4_arguments(config) | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    ),
)
