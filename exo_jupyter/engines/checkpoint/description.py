"""Reads a config as transformers does: with its defaults, its checks, and the old and the new spellings."""

import contextlib
import copy
import dataclasses
import hashlib
import json
import re
import sys
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import msgspec
from msgspec.structs import replace

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported, first_count, is_inert
from exo_jupyter.engines.checkpoint.rope import read_rope
from exo_jupyter.engines.torchless import import_transformers
from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.description import Description, Rope, YarnScaling
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import own_cache
from exo_jupyter.protocol.wire import encode

_MOST_LAYERS_OR_HEADS = 4096  # so that a mistyped config cannot exhaust the memory
_CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"),
    "max_target_positions",
)
# These number positions from the padding token on, and so never reach the end of their table.
_AFTER_PADDING = (
    "roberta",
    "xlm-roberta",
    "xlm-roberta-xl",
    "roberta-prelayernorm",
    "camembert",
    "data2vec-text",
    "xmod",
)
_LABELS = ("id2label", "label2id")  # a classifier's
Config = dict[str, Any]
_LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_BOUNDED = (*_LAYER_KEYS, "num_attention_heads")  # `_describe` checks those that are integers
_TOWERS = ("vision_config", "audio_config")
_LING3 = ("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM")
_MISTYPED = re.compile(r"Field '(\w+)' expected (\w+), got")


def describe(written: Config) -> Description:
    """Read a config into a Description. Raises Unsupported if it is not valid.

    Importing transformers takes longer than the rest of a small model's load, so the result is kept.
    """
    if "transformers" in sys.modules:
        return _describe(written)
    key = json.dumps([written, version("transformers"), build()], sort_keys=True)
    kept = own_cache() / "descriptions" / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(kept.read_bytes(), type=Description)
    description = _describe(written)
    with contextlib.suppress(OSError):  # a read-only cache
        write_whole(kept, encode(description))
    return description


def _describe(written: Config) -> Description:
    inner = written.get("text_config")
    if inner is not None and not isinstance(inner, dict):
        raise ConfigReader(written).refusal("text_config")
    decoder = inner or written
    # transformers would divide by 0 or index a string, with an error that names no setting.
    for name in _BOUNDED:
        if type(decoder.get(name)) is int:
            ConfigReader(decoder).count(name, most=_MOST_LAYERS_OR_HEADS)
    if not isinstance(decoder.get("rope_scaling") or {}, dict):
        raise ConfigReader(decoder).refusal("rope_scaling")
    scaling, parameters = decoder.get("rope_scaling"), decoder.get("rope_parameters")
    has_base = isinstance(parameters, dict) and "rope_theta" in parameters
    if scaling and has_base and "rope_theta" not in {*scaling, *decoder}:
        raise Unsupported(
            "transformers would take its rope_scaling in the place of its rope_parameters, and lose "
            "rope_theta. The entries of rope_scaling belong in rope_parameters"
        )
    parsed = parse(written)
    description = _as_written(written) if parsed is None else _as_parsed(written, parsed)
    try:
        return msgspec.msgpack.decode(encode(description), type=Description)  # as the ranks will have it
    except (OverflowError, UnicodeError) as error:
        raise Unsupported(f"its config holds a value that is out of range ({error})") from None


def _as_written(written: Config) -> Description:
    inner = written.get("text_config")
    wrapper = {name: value for name, value in written.items() if name != "text_config"} if inner else {}
    context = first_count(wrapper | (inner or written), *_CONTEXT_KEYS)
    rope = (inner or written).get("rope_scaling")
    if isinstance(rope, dict) and "yarn" in (rope.get("rope_type"), rope.get("type")):
        original = first_count(rope, "original_max_position_embeddings")
        context = max(context, int(original * ConfigReader(rope).positive("factor", 1)))
    tied = (wrapper | (inner or written)).get("tie_word_embeddings") is True
    return Description(written["model_type"], inner or written, wrapper, context=context or None, tied=tied)


def _as_parsed(written: Config, parsed: Any) -> Description:
    try:
        decoder = parsed.get_text_config()
    except ValueError:  # MusicGen has a text encoder and a decoder of sound
        raise LoadError(
            "This is several models, and none is a text decoder. Load a causal language model."
        ) from None
    settings, defaults = _values(decoder), _defaults(type(decoder))
    as_written = written.get("text_config") or written
    aliases = {alias: name for alias, name in decoder.attribute_map.items() if name in settings}
    wrapper = {} if decoder is parsed else _values(parsed) | {"model_type": written["model_type"]}
    wrapper.pop("text_config", None)
    description = Description(
        written["model_type"],
        settings,
        wrapper,
        defaults,
        aliases,
        legacy={
            name: value for name, value in as_written.items() if name not in {*settings, *aliases, *_LABELS}
        },
        tied=any(each.get("tie_word_embeddings") for each in (settings, wrapper)),
    )
    config = description.config
    n_layers, context = first_count(config, *_LAYER_KEYS), first_count(config, *_CONTEXT_KEYS) or None
    if context and description.model_type in _AFTER_PADDING:
        context -= first_count(config, "pad_token_id") + 1
    kinds = settings.get("layer_types") or [None] * n_layers
    ropes = _ropes(settings, kinds, context)
    description = replace(description, windows=_windows(description, kinds), ropes=ropes)
    return _with_context(description, context, set(filter(None, ropes)))


def _values(config: Any) -> Config:
    values = {name: value for name, value in config.to_dict().items() if name not in _LABELS}
    return dict(json.loads(json.dumps(values)))  # with strings for keys, and lists for tuples


def _defaults(kind: type) -> Config:
    return {
        field.name: None if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(kind)
    }


def _windows(description: Description, kinds: list[str | None]) -> tuple[int, ...]:
    """Each layer's window. Without `layer_types`, it holds for all layers of a family that has one."""
    config = description.config
    declared = description.aliases.get("sliding_window", "sliding_window") in description.defaults
    everywhere = declared and config.get("sliding_window") is not None
    sliding = [kind == "sliding_attention" if kind else everywhere for kind in kinds]
    return tuple(ConfigReader(config).count("sliding_window") if slides else 0 for slides in sliding)


def _ropes(settings: Config, kinds: list[str | None], context: int | None) -> tuple[Rope | None, ...]:
    parameters = settings.get("rope_parameters") or {}
    nested = any(isinstance(each, Mapping) for each in parameters.values())
    by_kind = {kind: parameters.get(kind) if nested else parameters for kind in kinds}
    shared = {"truncate": parameters.get("truncate")}  # transformers does not look for it among a kind's own
    read = {
        kind: read_rope(each | shared, settings["model_type"], context)
        if each and each.get("rope_theta")
        else None
        for kind, each in by_kind.items()
    }
    return tuple(read[kind] for kind in kinds)


def _with_context(description: Description, stated: int | None, ropes: set[Rope]) -> Description:
    # Users add YaRN to a config to lengthen its context, and leave the stated length as it was.
    yarns = (rope.scaling for rope in ropes if isinstance(rope.scaling, YarnScaling))
    longest = max([stated or 0, *(int(each.original_context * each.factor) for each in yarns)])
    limit = min((rope.limit for rope in ropes if rope.limit), default=0)
    if not 0 < limit < longest:
        return replace(description, context=longest or None)
    reason = (
        f"Beyond {limit:,} its LongRoPE turns all positions by other factors, which no cache can follow. "
        "To use those at every length, load a copy whose config.json has the long_factor as its "
        "short_factor too."
    )
    return replace(description, context=limit, context_reason=reason)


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
        values = _updated(PreTrainedConfig._decode_special_floats(copy.deepcopy(written)))  # noqa: SLF001
        return _leniently(CONFIG_MAPPING[kind], values | {"model_type": kind})
    except Exception as error:  # its checks raise every kind
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise Unsupported(f"transformers does not accept its config ({cause})") from None


def _leniently(config_class: Any, values: Config) -> Any:
    """Parse a config for which its class has become too strict: transformers refuses 1 for 1.0.

    Only its error tells which class a nested setting belongs to.
    """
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
    elif wanted == "int" and type(value) is float and value.is_integer() and name not in _BOUNDED:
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
