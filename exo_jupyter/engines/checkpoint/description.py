"""Reads a config as transformers does: with its defaults, its checks, and the old and the new spellings."""

import contextlib
import dataclasses
import hashlib
import json
import sys
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import msgspec
from msgspec.structs import replace

from exo_jupyter.engines.checkpoint.config_class import BOUNDED, LAYER_KEYS, Config, parse
from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported, first_count
from exo_jupyter.engines.rope import read_rope
from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.description import Description, Rope, YarnScaling
from exo_jupyter.protocol.files import own_cache
from exo_jupyter.protocol.wire import encode

_MOST_LAYERS_OR_HEADS = 4096  # so that a mistyped config cannot exhaust the memory
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_LABELS = ("id2label", "label2id")  # a classifier's


def describe(written: Config) -> Description:
    """Raises Unsupported for a config that is not valid.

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
    for name in BOUNDED:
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
    decoder = parsed.get_text_config()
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
    n_layers, context = first_count(config, *LAYER_KEYS), first_count(config, *_CONTEXT_KEYS) or None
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
    """Without `layer_types`, a window holds for every layer of a family that has one, and for no other."""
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
