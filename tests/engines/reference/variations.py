"""Changes to one setting of a config at a time."""

import copy
import dataclasses

from transformers import CONFIG_MAPPING, PreTrainedConfig

from tests.engines.reference.configs.common import ORIGINAL_LENGTH

_EVERY_CONFIG = {field.name for field in dataclasses.fields(PreTrainedConfig)}
# Some models read these, though their configs do not declare them.
_UNDECLARED = {"head_dim": 16, "is_causal": False, "sliding_window": 5}
_ACTIVATIONS = ("relu", "gelu", "gelu_pytorch_tanh")
_ORIGINAL = {"original_max_position_embeddings": ORIGINAL_LENGTH}
_SCALINGS = {
    "default": {},
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "llama3": _ORIGINAL | {"factor": 4.0, "low_freq_factor": 0.3, "high_freq_factor": 2.0},
}
_YARN_CHANGES = [{"truncate": False}, {"attention_factor": 1.4}, {"mscale": 0.6, "mscale_all_dim": 1.5}]


def variations(model_type, settings, saved):
    """Pairs of a label and new settings. `saved` is the config that transformers made of `settings`."""
    if "text_config" in saved:
        inner = saved["text_config"]
        for label, changed in variations(inner["model_type"], settings["text_config"], inner):
            yield label, settings | {"text_config": changed}
        tied = not saved.get("tie_word_embeddings")
        both = {"tie_word_embeddings": tied}
        yield f"tie_word_embeddings={tied}", settings | both | {"text_config": settings["text_config"] | both}
        return
    fields = {field.name: field for field in dataclasses.fields(CONFIG_MAPPING[model_type])}
    for name in sorted({*fields, *_UNDECLARED} - _EVERY_CONFIG):
        if name == "rope_parameters":
            yield from _ropes(settings, saved)
        elif name not in fields:
            yield f"{name}={_UNDECLARED[name]}", settings | {name: _UNDECLARED[name]}
        else:
            for value in _others(name, saved.get(name, fields[name].default), str(fields[name].type)):
                yield f"{name}={value}", settings | {name: value}


def _others(name, value, annotation):
    optional = [None] * ("None" in annotation and value is not None and not name.endswith("token_id"))
    match value:
        case bool():
            return [not value]
        case int():
            return [
                {1: 2, 0: 1}.get(value, value // 2 if "head" in name and "dim" not in name else value * 2),
                *optional,
            ]
        case float():
            return [value * 0.6 if value else 0.4, *optional]
        case str() if "act" in name:
            return [each for each in _ACTIVATIONS if each != value]
        case str():
            return [each for each in _CHOICES.get(name, ()) if each != value]
        case [*_]:
            return _other_lists(value)
        case dict() if "__float__" not in value:
            inner = [(key, each) for key, each in value.items() if key not in _EVERY_CONFIG and key[0] != "_"]
            return [value | {key: other} for key, each in inner for other in _others(key, each, "")]
    guesses = {"bool": True, "float": 0.7, "list": [1], "int": 2}
    return [*_CHOICES.get(name, ()), *[guess for kind, guess in guesses.items() if kind in annotation][:1]]


_CHOICES = {
    "topk_method": ("greedy", "group_limited_greedy"),
    "position_embedding_type": ("rope", "nope"),
    "use_bidirectional_attention": ("all", "vision"),
    "gating": ("per-head", "per-element"),
}


def _other_lists(values):
    if not values:
        return [[1]]
    if any(isinstance(each, dict) for each in values):  # limits, of which one is infinite
        return [[0.3, 0.6]]
    others = [values[1:] + values[:1], [values[0]] * len(values), [values[-1]] * len(values)]
    if all(isinstance(each, float) for each in values):
        others = [[each * (0.5 + 0.1 * place) for place, each in enumerate(values)]]
    return [other for place, other in enumerate(others) if other != values and other not in others[:place]]


def _ropes(settings, saved):
    whole = saved.get("rope_parameters") or {}
    kinds = [kind for kind, each in whole.items() if isinstance(each, dict)] or [None] * bool(whole)
    for kind in kinds:
        rope = whole[kind] if kind else whole
        kept = {
            key: rope[key] for key in ("rope_theta", "partial_rotary_factor", "mrope_section") if key in rope
        }
        changes = {name: kept | {"rope_type": name} | each for name, each in _SCALINGS.items()}
        changes |= {str(each): rope | each for each in _YARN_CHANGES if rope["rope_type"] == "yarn"}
        fraction = 0.5 if rope.get("partial_rotary_factor", 1) == 1 else 1.0
        changes |= {"partial": changes["default"] | {"partial_rotary_factor": fraction}}
        for key, value in rope.items():
            if isinstance(value, float) and key != "partial_rotary_factor":
                changes[key] = rope | {key: value * 0.6}
        for pairs in (1, 2, 4, 8):  # transformers takes only the one that fits
            factors = {"short_factor": [1.5 + each for each in range(pairs)], "long_factor": [9.0] * pairs}
            changes[f"longrope of {pairs}"] = kept | _ORIGINAL | {"rope_type": "longrope"} | factors
        for label, changed in changes.items():
            parameters = copy.deepcopy(whole | {kind: changed} if kind else changed)
            yield f"rope_parameters {kind or ''} {label}", settings | {"rope_parameters": parameters}
