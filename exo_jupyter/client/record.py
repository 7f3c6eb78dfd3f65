"""Writes down how a reply or a trace was made, as data that JSON can hold.

docs/reproducing.md describes the format, and client/replay.py reads it.
"""

import base64
import copy
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.llm.interventions import (
    ENDLESS,
    CaptureSpec,
    EditSpec,
    HookCode,
    MetricSpec,
    PositionSlice,
    Selection,
    unit_of,
)
from exo_jupyter.protocol.llm.kv_cache import Compression
from exo_jupyter.protocol.llm.provenance import Provenance
from exo_jupyter.protocol.llm.requests import Conversation, Generate, Prompt, Resolved, Text, TraceRequest

Json = dict[str, Any]

FORMAT, VERSION = "exo-jupyter-record", 1
ARRAY_NAMES = {"Steer": "vector", "Patch": "values", "Project": "direction", "Clamp": "direction"}
# The fields of requests that are no options. Every other field is recorded under the name of its option.
NO_OPTIONS = {
    *("text", "ids", "messages", "prompt_ids", "edits"),  # each has a key of its own
    "reply_from",  # only a lens or an attribution sets it, and hands out no trace
    *("cache", "revision", "begun"),  # `cache_length` and `unreplayable` tell of these
    *("confirm", "leave_room"),  # they decide only whether it is refused
    *("may_call", "reports_end"),  # only a route sets them
}
# What a sampler takes None for. Recorded, they keep another load's defaults from applying.
_OFF = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_CODE_DIGEST_BYTES = 32  # a seed of the function's own follows them


class Recording:
    """Makes a record when it is asked for one, from what was at hand anyway. It needs no model."""

    def __init__(self, make: Callable[[], Json]) -> None:
        self.record = make

    @classmethod
    def of(cls, record: Json) -> "Recording":
        return cls(lambda: copy.deepcopy(record))

    def __reduce__(self) -> tuple[Any, ...]:
        return Recording.of, (self.record(),)


def unreplayable(kind: str, seed: int | None, why: str) -> Json:
    """The record of a result that no request has made. `why` is a clause."""
    return {"format": FORMAT, "version": VERSION, "kind": kind, "seed": seed, "unreplayable": why}


def recording(
    kind: str,
    work: Generate | TraceRequest,
    hooks: Sequence[HookCode],
    resolved: Resolved | None,
    more: Callable[[], Json] = dict,
) -> Recording:
    """The recording of `work`, which rank 0 has `resolved` unless it never began. `more` gives other keys."""
    seeds = [hook.seed for hook in hooks]  # their code may be large, and is not kept
    if resolved:
        resolved = msgspec.structs.replace(resolved, provenance=_shared(resolved.provenance))

    def make() -> Json:
        ran = _as_run(work, resolved) if resolved else work
        options = options_of(ran)
        options |= {name: off for name, off in _OFF.items() if resolved and options.get(name, 0) is None}
        record = unreplayable(kind, options.pop("seed", None), "it ended before its prompt was read")
        record |= {"prompt": _prompt(work.prompt) if work.cache is None else None, "prompt_ids": None}
        record |= {"options": options, "edits": edits_of(work.edits, seeds)}
        if resolved:
            record |= _provenance(resolved) | {
                "prompt_ids": resolved.ids.raw().tolist(),
                "cache_length": resolved.cache_length,
                "unreplayable": resolved.cache_flaw,
            }
        others = more()
        why = record["unreplayable"] or others.get("unreplayable") or None
        return record | others | {"unreplayable": why}

    return Recording(make)


def options_of(request: msgspec.Struct) -> Json:
    """The public options that would make this request again, but for its edits."""
    options: Json = {}
    for name, value in msgspec.structs.asdict(request).items():
        if name in ("prompt", "sampling"):
            options |= options_of(value) if isinstance(request, Generate) else {}  # only it has such options
        elif name == "capture":
            options |= _capture(value)
        elif name not in NO_OPTIONS:
            options[name] = _SPELLINGS[name](value) if name in _SPELLINGS else _plain(value)
    return options


def edits_of(edits: Sequence[EditSpec], hook_seeds: Sequence[int]) -> list[Json]:
    """Each edit's class, and the arguments that make it. A digest stands for a function."""
    return [_edit(edit, hook_seeds) for edit in edits]


def array_data(tensor: Tensor) -> Json:
    """An array of little-endian float32. As a list of numbers it would be four times as long."""
    return {"shape": list(tensor.shape), "base64": base64.b64encode(tensor.data).decode()}


@functools.lru_cache(16)
def _shared(provenance: Provenance) -> Provenance:
    """One copy for all the replies of a map."""
    return provenance


def _as_run(work: Generate | TraceRequest, resolved: Resolved) -> Generate | TraceRequest:
    names = ("adapter", "sampling", "max_tokens", "stop", "budget") if resolved.sampling else ("adapter",)
    return msgspec.structs.replace(work, **{name: getattr(resolved, name) for name in names})


def _provenance(resolved: Resolved) -> Json:
    launch = resolved.provenance
    adapter = next((each for each in launch.adapters if each.name == resolved.adapter), None)
    return {
        "model": {
            "source": launch.source,
            "revision": launch.revision,
            "digest": launch.weights,
            "config_digest": launch.config,
            "tokenizer_digest": launch.tokenizer,
            "generation_digest": launch.generation,
        },
        "adapter": adapter and {name: getattr(adapter, name) for name in ("source", "revision", "digest")},
        "setup": {
            "engine": "+".join(sorted(set(launch.engines))),
            **{
                name: getattr(launch, name) for name in ("dtype", "bits", "cache_bits", "strategy", "context")
            },
            "ranks": len(launch.engines),
        },
        "versions": dict(launch.versions),
    }


def _prompt(prompt: Prompt) -> object:
    if isinstance(prompt, Conversation):
        return json.loads(prompt.messages)
    return prompt.text if isinstance(prompt, Text) else None


def _edit(edit: EditSpec, hook_seeds: Sequence[int]) -> Json:
    data = {"kind": edit.kind, "layer": edit.layer if edit.layers is None else _plain(edit.layers)}
    if edit.kind == "Mask":
        data |= {"queries": _selection(edit.positions), "keys": _selection(edit.keys)}
    else:
        data |= {"site": edit.site, "positions": _selection(edit.positions)}
    if edit.units is not None:
        data[f"{unit_of(edit.site)}s"] = list(edit.units)
    if edit.values:
        data[ARRAY_NAMES[edit.kind]] = array_data(edit.values) | {"by_layer": edit.is_stacked}
    if edit.has_function:
        data |= {"digest": edit.digest[:_CODE_DIGEST_BYTES].hex(), "seed": hook_seeds[edit.hook]}
    own: Mapping[str, Json] = {
        "Clamp": {"value": edit.amount},
        "Noise": {"std": edit.amount, "seed": edit.seed},
        "Read": {"name": edit.name},
    }
    return data | own.get(edit.kind, {})


def _plain(value: object) -> Any:
    return json.loads(msgspec.json.encode(value))


def _selection(chosen: Selection) -> object:
    if isinstance(chosen, PositionSlice):
        stop = None if chosen.stop == ENDLESS else chosen.stop
        return {"start": chosen.start, "stop": stop, "step": chosen.step}
    return _plain(chosen)


def _capture(spec: CaptureSpec | None) -> Json:
    sites, layers, positions = (spec.sites, spec.layers, spec.positions) if spec else (None, None, None)
    return {"capture": _plain(sites), "layers": _plain(layers), "positions": _selection(positions)}


def _budget(budget: Compression | None) -> Json | None:
    if budget is None:
        return None
    return {
        "policy": budget.policy,
        "keep": list(budget.keep),
        "sinks": budget.sinks,
        "recent": None if budget.policy in ("recent", "sinks") else budget.recent,
        "window": budget.window or None,
        "every": budget.every,
    }


def _metric(metric: MetricSpec | None) -> Json | None:
    if metric is None:
        return None
    position = _selection(metric.positions)
    data: Json = {"kind": metric.kind, **dict(zip(("token", "minus"), metric.tokens, strict=False))}
    if metric.vector:
        data |= {"layer": metric.layer, "vector": array_data(metric.vector)}
    return data | {"position": position[0] if isinstance(position, list) and not position[1:] else position}


def _json(text: str) -> object:
    return json.loads(text) if text else None


# For the fields whose form on the wire is not that of their option.
_SPELLINGS: Mapping[str, Callable[[Any], object]] = {
    "adapter": lambda name: False if name == "" else name,
    "budget": _budget,
    "choices": lambda choices: list(choices) or None,
    "gradient": _metric,
    "regex": lambda pattern: pattern or None,
    "schema": _json,
    "template_options": _json,
    "tools": _json,
}
