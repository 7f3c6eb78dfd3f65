"""What a correction can do, and the steps that several of them share."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.intercept import override

Config = dict[str, Any]  # the decoder's settings, under each of their names
Weights = dict[str, mx.array]

_ACTIVATIONS = {
    "gelu": nn.gelu,
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), nn.gelu_approx),
    **dict.fromkeys(("silu", "swish"), nn.silu),
    "relu": nn.relu,
    "relu2": nn.relu2,
}


@dataclass(frozen=True, kw_only=True)
class Correction:
    """Makes mlx-lm's code for one family agree with transformers. Its functions may raise Unsupported.

    A setting that mlx-lm's code does not read must have transformers' default, unless it is named here.
    """

    # What mlx-lm is told besides the settings, or in their place.
    arguments: Callable[[Config], Config] = lambda _: {}
    # Rearranges all that it is told, where its code is for a decoder in another wrapper, or in none.
    nesting: Callable[[Config], Config] = lambda arguments: arguments
    # Alters the model as mlx-lm built it, before its RoPEs and windows are replaced and it is quantised.
    modules: Callable[[Any, Config], None] = lambda *_: None
    # Respells transformers' tensors, before mlx-lm does. It also meets those that mlx-lm converted.
    tensors: Callable[[Weights, Config], Weights] = lambda weights, _: weights
    # The settings that these honour, or that make no difference in transformers.
    honours: Collection[str] = ()
    # The one value that a setting may have, or a function of the config that gives it.
    requires: Mapping[str, Any] = field(default_factory=dict)
    # A pattern for the tensors that neither library uses.
    unused: str = ""
    # Whether its activations exceed the range of float16.
    overflows: bool = False
    # Why mlx-lm cannot run it at all, as a clause.
    refusal: str = ""


def named(model: nn.Module, *patterns: str) -> Iterator[Any]:
    """The modules whose paths end in one of `patterns`, such as "self_attn.*_norm"."""
    for path, module in model.named_modules():
        if any(fnmatchcase(f".{path}", f"*.{pattern}") for pattern in patterns):
            yield module


def assign(model: nn.Module, pattern: str, **attributes: Any) -> None:
    for module in named(model, pattern):
        for name, value in attributes.items():
            setattr(module, name, value)


def require_layers(config: Config, *kinds: str) -> None:
    for kind in kinds:
        if kind not in config["layer_types"]:
            raise Unsupported(f"its layer_types has no {kind} layer, and mlx-lm's code for it needs one")


def activation(config: Config, setting: str) -> Callable[[mx.array], mx.array]:
    ConfigReader(config).expect(setting, *_ACTIVATIONS)
    function: Callable[[mx.array], mx.array] = _ACTIVATIONS[config[setting]]
    return function


def gated_mlps(mlps: Iterable[nn.Module], function: Callable[[mx.array], mx.array]) -> None:
    """Gives these gated MLPs this activation."""
    for mlp in mlps:
        override(
            mlp, "__call__", lambda this, x: this.down_proj(function(this.gate_proj(x)) * this.up_proj(x))
        )


def plain_mlps(
    model: nn.Module, up: str, down: str, width: int, function: Callable[[mx.array], mx.array]
) -> None:
    """Gives every MLP of two matrices this width and activation."""
    for mlp in list(named(model, "mlp")):
        hidden = mlp[up].weight.shape[1]
        mlp[up], mlp[down] = nn.Linear(hidden, width), nn.Linear(width, hidden)
        override(mlp, "__call__", lambda this, x: this[down](function(this[up](x))))


def head_size(model: nn.Module, config: Config) -> None:
    """For an attention whose code takes `head_dim` to be the hidden size over the heads."""
    size, hidden = config.get("head_dim"), config["hidden_size"]
    if size in (None, hidden // config["num_attention_heads"]):
        return
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    for attention in list(named(model, "self_attn")):
        shapes = {"q_proj": (hidden, queries), "k_proj": (hidden, keys), "v_proj": (hidden, keys)}
        for name, shape in (shapes | {"o_proj": (queries, hidden)}).items():
            attention[name] = nn.Linear(*shape, bias="bias" in attention[name])
        attention.head_dim, attention.rope.dims, attention.scale = size, size, size**-0.5


def renamed(weights: Weights, *replacements: tuple[str, str]) -> Weights:
    """Each replacement is a regular expression and what takes its place."""
    result = {}
    for name, array in weights.items():
        respelled = reduce(lambda each, rule: re.sub(rule[0], rule[1], each), replacements, name)
        result[respelled] = array
    return result
