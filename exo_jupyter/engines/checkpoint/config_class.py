"""A config as an object of transformers' own class, also where that class has become too strict for it."""

import copy
import re
from typing import Any

from exo_jupyter.engines.checkpoint.config_reader import Unsupported, first_count, is_inert
from exo_jupyter.engines.torchless import import_transformers

Config = dict[str, Any]

LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
BOUNDED = (*LAYER_KEYS, "num_attention_heads")  # the caller has checked those that are integers
_TOWERS = ("vision_config", "audio_config")
_LING3 = ("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM")
_MISTYPED = re.compile(r"Field '(\w+)' expected (\w+), got")


def parse(written: Config) -> Any:
    """transformers' config object; None if it has none for this model, or the model brings its own code."""
    import_transformers()
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    kind = written["model_type"]
    if kind == "pixtral" and "text_config" in written:  # mlx-vlm's name for a LLaVA
        kind = "llava"
    elif kind == "mistral" and "layer_types" in written:  # as AutoConfig has it
        kind = "ministral"
    elif kind == "minimax" and "rotary_dim" in written and "layer_types" not in written:
        kind = "minimax_m2"  # as it was first published
    elif kind == "nanochat" and "rms_norm_eps" not in written:  # converted for mlx-lm from the authors' files
        return None
    elif kind in ("qwen3_5", "qwen3_5_moe") and "text_config" not in written:  # the decoder alone
        kind += "_text"
    elif kind == "bailing_hybrid" and not any(name in str(written.get("architectures")) for name in _LING3):
        return None  # Ling 2.5 has that type too, and transformers only the design of Ling 3
    if kind not in CONFIG_MAPPING or written.get("model_file"):
        return None
    try:
        # transformers has no public way to decode its spelling of infinity, other than from a file.
        values = _updated(PreTrainedConfig._decode_special_floats(copy.deepcopy(written)))
        return _leniently(CONFIG_MAPPING[kind], values | {"model_type": kind})
    except Exception as error:  # its checks raise every kind
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise Unsupported(f"transformers does not accept its config ({cause})") from None


def _leniently(config_class: Any, values: Config) -> Any:
    """transformers refuses 1 for 1.0. Only its error tells which class a nested setting belongs to."""
    tried: set[tuple[str, str]] = set()  # two levels may want different types under one name
    while True:
        try:
            return _from_dict(config_class, copy.deepcopy(values))
        except Exception as error:
            faults = [fault for fault in _MISTYPED.findall(str(error)) if fault not in tried]
            tried.update(faults)
            if any(_retype(values, *fault) for fault in faults):
                continue
            if values.keys().isdisjoint(_TOWERS):
                raise
            # The fault may be in a tower, which is never run.
            values = {name: value for name, value in values.items() if name not in _TOWERS}


def _retype(values: Config, name: str, wanted: str) -> bool:
    """In place, at every level, and only where the meaning stays. Returns whether anything changed."""
    changed = [_retype(each, name, wanted) for each in values.values() if isinstance(each, dict)]
    value = values.get(name)
    if wanted == "float" and type(value) is int:
        values[name] = float(value)
    elif wanted == "int" and type(value) is float and value.is_integer() and name not in BOUNDED:
        values[name] = int(value)
    elif name in values and value is None and is_inert(name):
        del values[name]
    else:
        return any(changed)
    return True


def _from_dict(config_class: Any, values: Config) -> Any:
    """Llama's class wants the heads to divide the hidden size, which its code needs only without head_dim."""
    hidden, heads = first_count(values, "hidden_size"), first_count(values, "num_attention_heads")
    if values["model_type"] != "llama" or not (hidden and heads and values.get("head_dim")):
        return config_class.from_dict(values)
    parsed = config_class.from_dict(values | {"hidden_size": heads})
    parsed.hidden_size = hidden
    return parsed


def _updated(values: Config) -> Config:
    """Mends, in place, what published configs hold and transformers has ceased to accept."""
    decoder = values.get("text_config") or values
    if type(tuning := decoder.get("attn_temperature_tuning")) is int:  # Llama 4 had 4 for true
        decoder["attn_temperature_tuning"] = bool(tuning)
    kinds, n_layers = decoder.get("layer_types") or [], first_count(decoder, "num_hidden_layers")
    if decoder.get("model_type") == "step3p5" and 0 < n_layers < len(kinds):  # it lists those that predict
        decoder.setdefault("num_nextn_predict_layers", len(kinds) - n_layers)
    elif 0 < n_layers < len(kinds) == kinds.count(kinds[0]):  # layers were pruned, and no matter which
        decoder["layer_types"] = kinds[:n_layers]
    if decoder.get("rope_scaling", True) is None:  # some families would take it for their rope_parameters
        del decoder["rope_scaling"]
    attention = values.get("attn_config")
    if isinstance(attention, dict) and "rope_theta" in attention:  # DBRX's, for which it would take 10,000
        values.setdefault("rope_theta", attention["rope_theta"])
    return values
