"""Corrections for recurrent and hybrid models, and the steps that `delta_rule` and `state_space` share."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import mlx.core as mx
import mlx.nn as nn

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.intercept import wrap
from exo_jupyter.engines.mlx.corrections.correction import Config, Correction, assign
from exo_jupyter.engines.mlx.corrections.experts import EXPERT_SETTINGS, GROUPED

LINEAR, FULL = "linear_attention", "full_attention"

Factor: TypeAlias = float | mx.array


class _Scaled:
    """Stands for a module in its own code."""

    def __init__(self, module: nn.Module, factors: Mapping[str, Factor], call: Callable[..., Any]) -> None:
        self._module, self._factors, self._call = module, factors, call

    def __getattr__(self, name: str) -> Any:
        part, factor = getattr(self._module, name), self._factors.get(name)
        return part if factor is None else partial(self._call, part, factor)


def scale_parts(module: nn.Module, **factors: Factor) -> None:
    """Multiplies what these parts return. They stay plain matrices, which can be quantised and batched."""
    _scale(module, factors, lambda part, factor, *args, **kwargs: _times(part(*args, **kwargs), factor))


def scale_inputs(module: nn.Module, **factors: Factor) -> None:
    """Multiplies what these parts are given, which is what a site before one of them shows."""
    _scale(module, factors, lambda part, factor, x: part(_times(x, factor)))


def _scale(module: nn.Module, factors: Mapping[str, Factor], scaled: Callable[..., Any]) -> None:
    factors = {name: each for name, each in factors.items() if isinstance(each, mx.array) or each != 1}
    if factors:
        wrap(module, lambda call, this, *args, **named: call(_Scaled(this, factors, scaled), *args, **named))


def _times(x: mx.array, factor: Factor) -> mx.array:
    return (x * factor).astype(x.dtype)


def require_mixed(setting: str, attends: Iterable[bool]) -> None:
    """For a model whose loop makes its masks from one cache of each kind."""
    if len(set(attends)) < 2:
        raise Unsupported(
            f"by its {setting}, all layers attend or none does, and mlx-lm's code for it needs both kinds"
        )


def _lfm2_arguments(config: Config) -> Config:
    """`layer_types` and `intermediate_size` have taken in the older settings, which mlx-lm would prefer."""
    require_mixed("layer_types", (kind == FULL for kind in config["layer_types"]))
    return {"full_attn_idxs": None, "block_ff_dim": None, "block_dim": config["hidden_size"]}


def _recurrent_gemma_arguments(config: Config) -> Config:
    require_mixed(
        "block_types", (kind == "attention" for kind in config["block_types"][: config["num_hidden_layers"]])
    )
    return {"embeddings_scale_by_sqrt_dim": False}


def _recurrent_gemma(model: Any, config: Config) -> None:
    """mlx-lm builds its layers with default sizes, and does not round the embedding's scale to bfloat16."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    for layer in model.layers:
        if layer.temporal_block_type == "recurrent":
            sizes = hidden, heads, config["lru_width"], config["conv1d_width"]
            layer.temporal_block = type(layer.temporal_block)(*sizes)
    assign(model, "*_pre_norm", eps=config["rms_norm_eps"])
    assign(model, "rope", dims=int(hidden // heads * config["partial_rotary_factor"]))
    scale_parts(model.model, embed_tokens=float(mx.array(hidden**0.5, mx.bfloat16)))


CORRECTIONS = {
    **dict.fromkeys(
        ("lfm2", "lfm2_moe"), Correction(arguments=_lfm2_arguments, honours=EXPERT_SETTINGS | GROUPED)
    ),
    "recurrent_gemma": Correction(
        arguments=_recurrent_gemma_arguments,
        modules=_recurrent_gemma,
        honours={"lru_width", "conv1d_width", "partial_rotary_factor", "w_init_variance_scale"},
        requires={"num_key_value_heads": 1},
    ),
}
