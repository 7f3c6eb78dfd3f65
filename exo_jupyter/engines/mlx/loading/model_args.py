"""A description in mlx-lm's spelling, and the check that its code then honours every setting."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from mlx_lm.models.base import BaseModelArgs
from mlx_lm.utils import _decode_tagged_floats

from exo_jupyter.engines.checkpoint.config_reader import Unsupported, first_count, is_inert
from exo_jupyter.engines.mlx.corrections import corrections_for
from exo_jupyter.engines.mlx.corrections.correction import Config
from exo_jupyter.protocol.description import Description

# Whether a matrix has a bias. Those that mlx-lm builds otherwise are made to follow the files.
BIASES = ("attention_bias", "mlp_bias", "use_bias", "qkv_bias", "use_qkv_bias", "lm_head_bias")
# Honoured for every family: by our RoPE and windows, and by tying the head or not.
_GENERAL = {
    *("rope_parameters", "rope_theta", "tie_word_embeddings", *BIASES),
    *("sliding_window", "use_sliding_window", "max_window_layers"),
}
_WINDOWED = {"full_attention", "sliding_attention"}
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}


def arguments(description: Description) -> Config:
    """What mlx-lm's `ModelArgs` are made from."""
    made = _nested_as_written(description)
    for correction in corrections_for(description):
        made = correction.nesting(made)
    return made


def _nested_as_written(description: Description) -> Config:
    config = settings_of(description)
    own = {*description.settings, *description.legacy, *description.aliases}
    decoder = {name: value for name, value in config.items() if name in own}
    # A type that transformers lacks keeps mlx-lm's default, unless a head in the files overrules the config.
    is_settled = description.defaults or (config.get("tie_word_embeddings") and not description.tied)
    tying = {"tie_word_embeddings": description.tied} if is_settled else {}
    decoder |= tying
    if description.defaults:
        decoder |= _rope_arguments(config)
    elif "rope_theta" in (rope := decoder.get("rope_parameters") or {}):
        scaled = rope.get("rope_type", "default") != "default"
        decoder["rope_theta"] = rope["rope_theta"]
        if scaled and not decoder.get("rope_scaling"):
            decoder["rope_scaling"] = rope | {"type": rope["rope_type"]}
    for correction in corrections_for(description):
        decoder |= correction.arguments(config)
    if not description.wrapper:
        return copy.deepcopy({**decoder, "model_type": _code_for(description, decoder)})
    outer = {"vocab_size": decoder.get("vocab_size")} | description.wrapper | tying
    if description.defaults:
        outer["vocab_size"] = decoder["vocab_size"]
    return copy.deepcopy(outer | {"text_config": decoder})


@contextmanager
def reads_recorded() -> Iterator[set[str]]:
    """The names of the settings that mlx-lm's code looks at meanwhile."""
    names: set[str] = set()

    def get(this: Any, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(this, name)

    with mock.patch.object(BaseModelArgs, "__getattribute__", get):
        yield names


def check_requirements(description: Description) -> None:
    """Raises Unsupported for what the corrections rule out, on which mlx-lm's code might fail obscurely."""
    config = settings_of(description)
    for correction in corrections_for(description):
        if correction.refusal:
            raise Unsupported(correction.refusal)
        for name, wanted in correction.requires.items() if description.defaults else ():
            _require(config, name, wanted(config) if callable(wanted) else wanted)


def check_settings(description: Description, read: set[str]) -> None:
    """Raises Unsupported for a setting that transformers declares, and that nothing here would honour."""
    if not description.defaults:
        return
    config, honoured = settings_of(description), read | _GENERAL
    for correction in corrections_for(description):
        honoured |= {*correction.honours, *correction.requires}
    # The tensors' shapes vouch for these, and a model need not have every kind of MLP.
    honoured |= {name for name in config if "intermediate_size" in name}
    honoured |= {name for alias, name in description.aliases.items() if alias in honoured}
    if set(config.get("layer_types") or ()) <= _WINDOWED:
        honoured.add("layer_types")
    for name, usual in _usual_values(description).items():
        if name not in honoured and not is_inert(name):
            _require(config, name, usual)


def _require(config: Config, name: str, wanted: Any) -> None:
    if name in config and not _is_same(config[name], wanted):
        raise Unsupported(
            f"its config sets {name} to {config[name]!r:.100}, and mlx-lm's code for it knows "
            f"only {wanted!r:.100}"
        )


def settings_of(description: Description) -> Config:
    """The settings as corrections see them."""
    config: Config = _decode_tagged_floats(description.config)
    fractions = [rope.fraction for rope in description.ropes if rope]
    return config | {"partial_rotary_factor": min(fractions)} if fractions else config


def _code_for(description: Description, decoder: Config) -> str:
    """The name under which mlx-lm has its code: the written one, unless a correction gives another."""
    corrected = decoder.get("model_type") != description.settings.get("model_type")
    return str(decoder["model_type"]) if corrected else description.model_type


def _rope_arguments(config: Config) -> Config:
    """Only the sizes matter, since the RoPEs are replaced. mlx-lm refuses many kinds of scaling."""
    rope = config.get("rope_parameters") or {}
    base = (rope.get("full_attention") or rope).get("rope_theta")
    sizes = {name: config[name] for name in ("partial_rotary_factor",) if name in config}
    if (size := _head_dim(config)) and not config.get("head_dim"):
        sizes["head_dim"] = size
    return sizes | ({"rope_theta": base, "rope_scaling": None} if base else {})


def _usual_values(description: Description) -> Config:
    """transformers' defaults, and those of the settings that any of its models may read undeclared."""
    config = description.config
    usual = {"partial_rotary_factor": 1.0, "is_causal": True, "per_layer_config": None}
    if "qk_rope_head_dim" in config:  # latent attention has sizes of its own, which give these
        derived = ("head_dim", "qk_head_dim")
        return usual | {name: value for name, value in description.defaults.items() if name not in derived}
    return description.defaults | usual | ({"head_dim": _head_dim(config)} if config.get("head_dim") else {})


def _head_dim(config: Config) -> int:
    heads = first_count(config, "num_attention_heads")
    return heads and first_count(config, "hidden_size") // heads


def _is_same(value: Any, wanted: Any) -> bool:
    if isinstance(value, str):
        return bool(_SYNONYMS.get(value, value) == _SYNONYMS.get(str(wanted), wanted))
    if isinstance(wanted, tuple):
        wanted = list(wanted)
    return bool(value == wanted or not (value or wanted))
