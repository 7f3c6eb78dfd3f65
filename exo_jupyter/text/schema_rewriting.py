"""Restates the parts of a JSON Schema that llguidance refuses or gets wrong, in terms that it can follow.

Whatever follows the new schema also follows the old one. A part that cannot be restated stays, to be refused.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from exo_jupyter.config import string_formats
from exo_jupyter.config.schema_limits import Schema, parts_of, referred

_ANNOTATIONS = {"type", "title", "description", "default", "examples"}


def followable(text: str) -> Schema:
    """The schema that the JSON in `text` has, restated."""
    schema: Schema = json.loads(text)
    parts = list(parts_of(schema))
    names = _spelt(name for part, _ in parts for name in _named(part))
    for part, root in parts:
        _require_tag(part, root)
        _names_as_pattern(part, root)
        _spell_out_patterns(part, names)
    for part, _ in parts:
        _restate_format(part)
    return schema


def _restate_format(part: Schema) -> None:
    if isinstance(name := part.get("format"), str) and name in string_formats.PYDANTIC:
        del part["format"]
        if same := string_formats.PYDANTIC[name]:
            _add(part, "allOf", same)


def _add(part: Schema, keyword: str, item: object) -> None:
    if isinstance(items := part.get(keyword, []), list) and item not in items:
        part[keyword] = [*items, item]


def _require_tag(part: Schema, root: Schema) -> None:
    """A tag with a default may be left out, but then nothing tells the members of its union apart."""
    match part:
        case {"oneOf": [*members], "discriminator": {"propertyName": str(tag)}} if "anyOf" not in part:
            objects = [list(_objects(member, root)) for member in members]
        case _:
            return
    values = [[_values(_properties(each).get(tag), root) for each in member] for member in objects]
    owned = [value for member in values for value in {each for some in member for each in some}]
    if all(member and all(member) for member in values) and len(owned) == len(set(owned)):
        for each in (each for member in objects for each in member):
            _add(each, "required", tag)
            each.setdefault("type", "object")
        part["anyOf"] = part.pop("oneOf")
        del part["discriminator"]


def _objects(member: Any, root: Schema) -> Iterator[Schema]:
    """What a member of a union stands for: it may be a reference, or a union itself."""
    waiting, seen = [member], set()
    while waiting:
        part = _resolved(waiting.pop(), root)
        if id(part) not in seen:
            seen.add(id(part))
            union = part.get("oneOf", part.get("anyOf"))
            if isinstance(union, list):
                waiting += union
            else:
                yield part


def _values(part: Any, root: Schema) -> list[str]:
    """The strings and whole numbers that `part` lists, as JSON. Empty if it allows anything else."""
    part = _resolved(part, root)
    values = [part["const"]] if "const" in part else part.get("enum")
    is_plain = isinstance(values, list) and all(isinstance(value, str | int) for value in values)
    return list(map(json.dumps, values or ())) if is_plain else []


def _names_as_pattern(part: Schema, root: Schema) -> None:
    """llguidance has no `propertyNames`, with which pydantic describes the keys of a dict."""
    given = part.get("propertyNames")
    if not isinstance(given, dict) or part.keys() & {"properties", "patternProperties"}:
        return
    if part.get("minProperties") not in (None, 0, 1):  # llguidance would count a key that comes twice
        return
    names = _resolved(given, root) if given.keys() - _ANNOTATIONS == {"$ref"} else given
    limits = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
    if names.get("type", "string") != "string" or (pattern := _pattern_of(limits)) is None:
        return
    del part["propertyNames"]
    if pattern:
        part["patternProperties"] = {pattern: part.get("additionalProperties", True)}
        part["additionalProperties"] = False
    if (listed := _values(names, root)) and not part.keys() & {"maxProperties", "required"}:
        part["maxProperties"] = len(listed)  # llguidance lets a key come again, and a model may never stop


def _pattern_of(limits: Schema) -> str | None:
    """A pattern for the strings within `limits`: empty for all, and None if there is none."""
    match limits:
        case {"format": str(name), **rest} if not rest and name in string_formats.OF_NAMES:
            return _pattern_of(string_formats.OF_NAMES[name])
        case {"pattern": str(pattern), **rest} if not rest:
            return pattern
        case {"const": str(name), **rest} if not rest:
            return f"^{re.escape(name)}$"
        case {"enum": [*names], **rest} if not rest and names and all(isinstance(n, str) for n in names):
            return f"^({'|'.join(map(re.escape, names))})$"
    if limits.keys() <= {"minLength", "maxLength"}:
        return f"^(?s:.){{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$" if limits else ""
    return None


def _spell_out_patterns(part: Schema, names: Mapping[bytes, str]) -> None:
    """Turns a pattern that matches only names of properties into those properties.

    llguidance would allow a comma for one more key, and only then find that the pattern has none left.
    """
    if not isinstance(patterns := part.get("patternProperties"), dict):
        return
    if part.keys() & {"minProperties", "maxProperties"}:  # these cannot go with more optional properties
        names = _spelt(_named(part))
    for pattern in list(patterns) if names and isinstance(part.get("properties", {}), dict) else ():
        if (matched := _only_matches(pattern, names)) is not None:
            value, properties = patterns.pop(pattern), part.setdefault("properties", {})
            for name in matched:
                properties[name] = {"allOf": [properties[name], value]} if name in properties else value


def _only_matches(pattern: str, names: Mapping[bytes, str]) -> list[str] | None:
    """All strings that `pattern` matches, or None if one is not in `names`. `re` could take for ever."""
    from llguidance import LLMatcher, LLTokenizer

    grammar = f"start: %json {json.dumps({'type': 'string', 'pattern': pattern})}"
    matched, waiting = [], [(b"", list(names), LLMatcher(LLTokenizer("byte"), grammar, log_level=0))]
    while waiting:
        start, candidates, matcher = waiting.pop()
        if start in names:
            matched.append(names[start])
            continue
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error():
            return None
        for byte in (byte for byte in range(256) if allowed >> byte & 1):
            if not (longer := [each for each in candidates if each[len(start)] == byte]):
                return None
            (further := matcher.deep_copy()).consume_token(byte)
            waiting.append((start + bytes([byte]), longer, further))
    return sorted(matched)


def _spelt(names: Iterable[str]) -> dict[bytes, str]:
    return {json.dumps(name, ensure_ascii=False).encode(errors="replace"): name for name in names}


def _named(part: Schema) -> list[str]:
    required = names if isinstance(names := part.get("required"), list) else []
    return [*_properties(part), *(name for name in required if isinstance(name, str))]


def _properties(part: Schema) -> Schema:
    return properties if isinstance(properties := part.get("properties"), dict) else {}


def _resolved(part: Any, root: Schema) -> Schema:
    if not isinstance(part, dict):
        return {}
    return target if isinstance(target := referred(part.get("$ref"), root), dict) else part
