"""Makes a value of a Python type from the JSON data that a model has written."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import TypeAdapter

JSON_TYPES = {str: "string", int: "integer", bool: "boolean", float: "number", type(None): "null"}
_CLOCK = r"\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?$"
TIME, DATETIME = f"^{_CLOCK}", rf"^\d{{4}}-\d\d-\d\dT{_CLOCK}"
_QUOTED = re.compile(r"null|true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?")
_MOST_COMPLAINTS = 5

Schema = Mapping[str, Any]


def convert(adapter: "TypeAdapter[Any]", schema: Schema, data: Any) -> Any:
    """Validate `data` as the type of `adapter`, whose JSON Schema is `schema`."""
    from pydantic import ValidationError

    mended = _mended(data, [schema], schema, "$")
    try:
        return adapter.validate_json(json.dumps(mended, allow_nan=False))
    except ValidationError as error:
        if any(each["type"] == "enum" and each["loc"][-1:] == ("[key]",) for each in error.errors()):
            with contextlib.suppress(ValidationError):  # in JSON, pydantic finds no Enum's number in a key
                return adapter.validate_python(mended)
        raise ValueError("; ".join(map(_complaint, error.errors()[:_MOST_COMPLAINTS]))) from None


def _mended(data: Any, schemas: Iterable[Any], root: Schema, path: str) -> Any:
    """`data` with each plain value checked against the `schemas` that may apply at its place."""
    branches = list({id(each): each for each in _branches(schemas, root)}.values())
    if isinstance(data, dict):
        names = _branches((each["propertyNames"] for each in branches if "propertyNames" in each), root)
        listed = {str(each["const"]): each["const"] for each in names if "const" in each}
        return {
            listed.get(k, k): _mended(v, _inside(branches, k), root, f"{path}.{k}") for k, v in data.items()
        }
    if isinstance(data, list | tuple):
        return [_mended(v, _inside(branches, i), root, f"{path}[{i}]") for i, v in enumerate(data)]
    return _scalar(data, branches, "" if path == "$" else f" - at `{path}`")


def _branches(schemas: Iterable[Any], root: Schema) -> Iterator[Schema]:
    for schema in (each if isinstance(each, dict) else {} for each in schemas):
        if target := root.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/")):
            yield from _branches([target], root)
        elif union := schema.get("anyOf") or schema.get("oneOf"):
            yield from _branches(union, root)
        elif "enum" in schema:
            yield from ({"const": each, "type": JSON_TYPES.get(type(each))} for each in schema["enum"])
        else:
            yield schema


def _inside(branches: list[Schema], step: str | int) -> Iterator[Any]:
    for each in branches:
        if isinstance(step, int) and each.get("type", "array") == "array":
            yield next(iter(each.get("prefixItems", [])[step:]), each.get("items"))
        elif each.get("type", "object") == "object" and step in each.get("properties", [step]):
            yield each["properties"][step] if "properties" in each else each.get("additionalProperties")


def _scalar(value: Any, branches: list[Schema], where: str) -> Any:
    """Drop the quotes that small models put around numbers, and refuse what pydantic would misread.

    It takes true for 1, "yes" for true, and 7 for seven seconds past midnight.
    """
    kinds = {_kind(each) for each in branches}
    fitting = {_kind(each) for each in branches if each.get("const", value) == value}
    if not kinds or None in kinds or JSON_TYPES.get(type(value)) in fitting:
        return value
    if isinstance(value, str) and _QUOTED.fullmatch(value.lower()):
        value = json.loads(value.lower())
    takes_numbers = kinds & {"integer", "number"}
    if isinstance(value, bool) and takes_numbers and "boolean" not in kinds:
        raise ValueError(f"Expected `{'int' if 'integer' in kinds else 'float'}`, got `bool`{where}")
    if isinstance(value, str) and kinds - {"null"} == {"boolean"}:
        raise ValueError(f"Expected `bool`, got `str`{where}")
    if "time" in kinds and not takes_numbers and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", str(value)):
        raise ValueError(f"Expected a valid date or time in ISO 8601, got a number{where}")
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole and "number" not in kinds else value


def _kind(schema: Schema) -> Any:
    """Its JSON type, "time" for a date or a time, or None if it allows any."""
    is_time = schema.get("format") in ("date", "date-time") or schema.get("pattern") in (TIME, DATETIME)
    return "time" if is_time else schema["type"] if isinstance(schema.get("type"), str) else None


def _complaint(problem: Mapping[str, Any]) -> str:
    """One line for a model to read, where pydantic's own text has several, and a web address."""
    wrong = re.fullmatch(r"(int|float|bool|string|list|dict)_(type|parsing|from_float)", problem["type"])
    what = f"Expected `{wrong[1]}`, got `{type(problem['input']).__name__}`" if wrong else problem["msg"]
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    return f"{what} - at `${where}`" if where else what
