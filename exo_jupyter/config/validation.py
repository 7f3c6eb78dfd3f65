"""Checks a caller's arguments, and turns them into requests."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from exo_jupyter.config.chat_messages import (
    MAX_CHARACTERS,
    TEMPLATE_OPTIONS,
    checked_tools,
    conversation_of,
    schema_text,
)
from exo_jupyter.protocol.arrays import Floats, array_of, from_framework
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import ENDLESS, PositionSlice, Selection
from exo_jupyter.protocol.llm.requests import AdapterChoice, Generate, Prompt, Text, TokenIds
from exo_jupyter.protocol.llm.sampling_params import SAMPLING_OPTIONS, Sampling

_MAX_TOKENS = 2**21
_MAX_STOPS, _LONGEST_STOP = 64, 1024
_LARGEST = 2**63 - 1
_MAX_CHOICES, _LONGEST_CONSTRAINT = 10_000, 2**18  # characters
_MAX_BIASES, _MAX_BIASED_TEXTS, _LARGEST_BIAS = 2**19, 1024, 1000
_LONGEST_TOKEN = 1024  # characters
_REGEX_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
CONSTRAINTS = ("schema", "regex", "choices")
GENERATE_OPTIONS = (
    "max_tokens",
    *SAMPLING_OPTIONS,
    "stop",
    "ignore_eos",
    "logit_bias",
    *TEMPLATE_OPTIONS,
    *CONSTRAINTS,
    "reuse",
    "speculate",
    "adapter",
)

_check = Checks(RequestError)


def prompt_of(value: object, **template: object) -> Prompt:
    """`template` has any of the TEMPLATE_OPTIONS, which only messages can take."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return conversation_of(value, **template)
    prompt = _raw_prompt(value)
    if option := needing_template(template | {"tools": checked_tools(template.get("tools")) or None}):
        raise RequestError(
            f"{option} works through the chat template, and a string or token ids bypass it. Pass "
            'messages, such as [{"role": "user", "content": "Hello"}].'
        )
    return prompt


def needing_template(options: Mapping[str, object]) -> str | None:
    """The first of `options` that asks something of the chat template."""
    given = {name: options.get(name) for name in TEMPLATE_OPTIONS}
    given["continue_final_message"] = given["continue_final_message"] or None
    return next((name for name, value in given.items() if value is not None and value != {}), None)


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
    if hasattr(value := from_framework(value), "__array__"):  # as a pandas Series has too
        array = np.asarray(value)
        return array[0] if array.ndim == 2 and len(array) == 1 else array[()]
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


def addition_of(value: object, name: str = "tokens") -> str | tuple[int, ...]:
    """What is appended to a cache, or to a prompt."""
    if isinstance(value, str):
        return _check.text("The text", value, MAX_CHARACTERS)
    value = _unbatched(value)
    return integers(name, [value] if _is_whole(value) else value)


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
    if len(constraints := [name for name in CONSTRAINTS if name in given]) > 1:
        raise RequestError(f"{' and '.join(constraints)} each decide the answer. Keep one of them.")
    return Generate(
        prompt_of(prompt, **{name: given.get(name) for name in TEMPLATE_OPTIONS}),
        Sampling(**sampling),
        _check.whole("max_tokens", given["max_tokens"], 1, 10**12) if "max_tokens" in given else None,
        _stop_strings(given.get("stop", ())),
        _check.flag("ignore_eos", given.get("ignore_eos", False)),
        schema_text(given["schema"]) if "schema" in given else "",
        reuse=_check.flag("reuse", given.get("reuse", True)),
        speculate=_check.flag("speculate", given.get("speculate", True)),
        logit_bias=_logit_bias(given.get("logit_bias", ())),
        regex=_regex(given["regex"]) if "regex" in given else "",
        choices=_choices(given["choices"]) if "choices" in given else (),
        adapter=adapter_choice(given.get("adapter")),
    )


def checked_token(name: str, token: object) -> int | str:
    """A token's id or its text, as far as it can be checked without a model. `name` is for errors."""
    if not isinstance(token, str):
        try:
            return integer(name, token)
        except RequestError:
            _check.refuse(name, "a token's id, or a string that is one token", token)
    if not token:
        raise RequestError(f"{name} is an empty string. Give the text of one token, or its id.")
    return _check.text(name, token, _LONGEST_TOKEN)


def _logit_bias(given: object) -> tuple[tuple[int | str, float], ...]:
    """From a dict, or from its items: JSON would turn a dict's ids into strings."""
    wanted = "like {token: 5.0}"
    items = list(given.items()) if isinstance(given, Mapping) else given
    bias = []
    for pair in _check.items("logit_bias", items, wanted, _MAX_BIASES):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            _check.refuse("logit_bias", wanted, given)
        token = checked_token("Each key of logit_bias", pair[0])
        if isinstance(token, str) and token.isascii() and token.isdecimal():  # OpenAI's way to write an id
            raise RequestError(
                f"logit_bias has the key {token!r}, which could be an id or a text. Pass an id as an int: "
                f"{token} itself, or one of those that model.tokenize({token!r}) gives for the text."
            )
        bias.append((token, _check.real("Each value of logit_bias", pair[1], -_LARGEST_BIAS, _LARGEST_BIAS)))
    if sum(isinstance(token, str) for token, _ in bias) > _MAX_BIASED_TEXTS:
        raise RequestError(f"logit_bias has more than the limit of {_MAX_BIASED_TEXTS:,} strings. Pass ids.")
    return tuple(bias)


def _regex(given: object) -> str:
    if isinstance(given, re.Pattern):
        flags = "".join(letter for letter, flag in _REGEX_FLAGS.items() if given.flags & flag)
        if given.flags & re.ASCII:
            raise RequestError(r"regex cannot have the flag re.ASCII. Write [0-9] for \d, and so on.")
        given = f"(?{flags}){given.pattern}" if flags and isinstance(given.pattern, str) else given.pattern
    if not (pattern := _check.text("regex", given, _LONGEST_CONSTRAINT)):
        raise RequestError("regex is empty, and would end the reply before it began. Leave it out.")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise RequestError("regex ends with a backslash that escapes nothing. Double it, or remove it.")
    return pattern


def _choices(given: object) -> tuple[str, ...]:
    items = _check.items("choices", given, 'a list such as ["yes", "no"]', _MAX_CHOICES)
    choices = tuple(_check.text("Each of choices", item, _LONGEST_CONSTRAINT) for item in items)
    if not choices or "" in choices:
        _check.refuse("choices", "one or more strings, none of them empty", given)
    _check.text("The whole of choices", "".join(choices), _LONGEST_CONSTRAINT)
    return choices


def _stop_strings(stop: object) -> tuple[str, ...]:
    listed = [stop] if isinstance(stop, str) else stop
    items = _check.items("stop", listed, "a string or a list of them", _MAX_STOPS)
    stops = tuple(_check.text("A stop string", item, _LONGEST_STOP) for item in items)
    if "" in stops:
        raise RequestError("A stop string is empty, and would end the reply before it began. Remove it.")
    return stops
