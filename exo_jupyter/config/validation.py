"""Checks a caller's arguments, and turns them into requests."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from exo_jupyter.config.chat_messages import MAX_CHARACTERS, checked_tools, conversation_of, schema_text
from exo_jupyter.protocol.arrays import Floats, array_of, from_framework
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import ENDLESS, PositionSlice, Selection
from exo_jupyter.protocol.llm.requests import AdapterChoice, Generate, Prompt, Text, TokenIds
from exo_jupyter.protocol.llm.sampling_params import SAMPLING_OPTIONS, Sampling

_MAX_TOKENS = 2**21
_MAX_STOPS, _LONGEST_STOP = 64, 1024
_LARGEST = 2**63 - 1
GENERATE_OPTIONS = (
    "max_tokens",
    *SAMPLING_OPTIONS,
    "stop",
    "ignore_eos",
    "thinking",
    "tools",
    "schema",
    "reuse",
    "speculate",
    "adapter",
)

_check = Checks(RequestError)


def prompt_of(value: object, tools: object = None, thinking: object = None) -> Prompt:
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return conversation_of(value, tools, thinking)
    prompt = _raw_prompt(value)
    if thinking is not None or checked_tools(tools):
        raise RequestError(
            f"{'tools' if thinking is None else 'thinking'} works through the chat template, and a string "
            'or token ids bypass it. Pass messages, such as [{"role": "user", "content": "Hello"}].'
        )
    return prompt


def _raw_prompt(value: object) -> Prompt:
    if isinstance(value, str):
        return Text(_check.text("The prompt", value, MAX_CHARACTERS))
    value = _unbatched(value)
    wanted = "a string, a list of token ids or a list of messages"
    items = _check.items("The prompt", value, wanted, _MAX_TOKENS)
    if items and isinstance(items[0], str):
        raise RequestError("The prompt is a list of strings. Pass one string, or make one call for each.")
    return TokenIds(integers("The prompt", items))


def adapter_choice(value: object, name: str = "adapter") -> AdapterChoice:
    """An adapter's name, False for the base model, or None for the default. Rank 0 knows the names."""
    if value is None or value is False:
        return None if value is None else ""
    if not (isinstance(value, str) and value):
        _check.refuse(name, "one of the names in model.adapters, or False for the base model", value)
    return _check.label(name, value, 255)


def integers(name: str, value: object) -> tuple[int, ...]:
    items = _check.items(name, _unbatched(value), "a list of whole numbers", _MAX_TOKENS)
    for index, item in enumerate(items):
        if not _is_whole(item) or abs(int(item)) > _LARGEST:
            _check.refuse(f"{name}'s entry {index}", "a whole number", item)
    return tuple(map(int, items))


def _unbatched(value: object) -> object:
    """Whole numbers from any array library. Tokenizers give one text's ids as a batch, [1, tokens]."""
    if isinstance(value := from_framework(value), np.ndarray):
        return value[0] if value.ndim == 2 and len(value) == 1 else value[()]
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [each[()] if isinstance(each, np.ndarray) else each for each in value]
    return value


def integer(name: str, value: object) -> int:
    if not _is_whole(value := _unbatched(value)):
        _check.refuse(name, "a whole number", value)
    return _check.whole(name, value, -_LARGEST, _LARGEST)


def indices(name: str, value: object) -> tuple[int, ...] | None:
    """Layers, heads or positions: several, one, or None."""
    value = _unbatched(value)
    return None if value is None else integers(name, [value] if _is_whole(value) else value)


def selection(name: str, value: object) -> Selection:
    """Positions: several, one, a slice, "prompt", "reply", or None for all."""
    if isinstance(value, str):
        word: Selection = _check.choice(f"{name}, as a word,", value, ("prompt", "reply"))
        return word
    if not isinstance(value, slice):
        return indices(name, value)
    start, stop, step = (
        None if end is None else max(-ENDLESS, min(integer(f"Each part of {name}", end), ENDLESS))
        for end in (value.start, value.stop, value.step)
    )
    if step is not None and step < 1:
        _check.refuse(name, "a slice that goes forward", value)
    return PositionSlice(start, ENDLESS if stop is None else stop, step or 1)


def floats_of(name: str, value: object) -> Floats:
    """A float32 copy of an array of numbers."""
    if (array := array_of(value)) is None:
        _check.refuse(name, "an array of numbers", value)
    with np.errstate(over="ignore"):  # callers say what they make of an infinity
        return array.astype(np.float32)


def addition_of(value: object) -> str | tuple[int, ...]:
    """What is appended to a cache."""
    if isinstance(value, str):
        return _check.text("The text", value, MAX_CHARACTERS)
    value = _unbatched(value)
    return integers("tokens", [value] if _is_whole(value) else value)


def _is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def checked_generate(prompt: object, /, **given: Any) -> Generate:
    """Checks the options of `Model.generate`, of which `tools` and `schema` are given as JSON data."""
    _check.known_options(given, GENERATE_OPTIONS)
    given = {name: value for name, value in given.items() if value is not None}
    given.setdefault("seed", secrets.randbits(32))
    sampling: dict[str, Any] = {
        name: option.checked(_check, name, given[name])
        for name, option in SAMPLING_OPTIONS.items()
        if name in given
    }
    return Generate(
        prompt_of(prompt, given.get("tools"), given.get("thinking")),
        Sampling(**sampling),
        _check.whole("max_tokens", given["max_tokens"], 1, 10**12) if "max_tokens" in given else None,
        _stop_strings(given.get("stop", ())),
        _check.flag("ignore_eos", given.get("ignore_eos", False)),
        schema_text(given["schema"]) if "schema" in given else "",
        reuse=_check.flag("reuse", given.get("reuse", True)),
        speculate=_check.flag("speculate", given.get("speculate", True)),
        adapter=adapter_choice(given.get("adapter")),
    )


def _stop_strings(stop: object) -> tuple[str, ...]:
    listed = [stop] if isinstance(stop, str) else stop
    items = _check.items("stop", listed, "a string or a list of them", _MAX_STOPS)
    stops = tuple(_check.text("A stop string", item, _LONGEST_STOP) for item in items)
    if "" in stops:
        raise RequestError("A stop string is empty, and would end the reply before it began. Remove it.")
    return stops
