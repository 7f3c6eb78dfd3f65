"""Adapts the JSON Schemas that pydantic writes: for a model to read, and for an answer to be held to."""

import re
from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from exo_jupyter.client.tools.conversion import DATETIME, TIME
from exo_jupyter.config.string_formats import DATE

Schema = dict[str, Any]

_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?"
_ZONE = "(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])?"
_WHOLE = "(0|[1-9][0-9]*)"
_NUMBER = rf"-?{_WHOLE}(\.[0-9]+)?"


class ToolSchema(GenerateJsonSchema):
    """The formats date-time and time demand a time zone, which a model would have to make up."""

    def time_schema(self, schema: Any) -> Schema:
        return {"type": "string", "pattern": TIME}

    def datetime_schema(self, schema: Any) -> Schema:
        is_aware = schema.get("tz_constraint") == "aware"
        return super().datetime_schema(schema) if is_aware else {"type": "string", "pattern": DATETIME}


class AnswerSchema(GenerateJsonSchema):
    """No model reads this one, so it may be long. It allows little that the type would refuse."""

    def time_schema(self, schema: Any) -> Schema:
        return _timed("", schema) or super().time_schema(schema)

    def datetime_schema(self, schema: Any) -> Schema:
        return _timed(f"{DATE}T", schema) or super().datetime_schema(schema)

    def set_schema(self, schema: Any) -> Schema:
        return self.list_schema(schema)  # a grammar cannot forbid a repeated item, and a set drops it

    def frozenset_schema(self, schema: Any) -> Schema:
        return self.list_schema(schema)

    def decimal_schema(self, schema: Any) -> Schema:
        number = self.float_schema(schema | {key: float(schema[key]) for key in _limits(schema)})
        places, digits = schema.get("decimal_places"), schema.get("max_digits")
        if places is not None:
            number.setdefault("multipleOf", float(Decimal(10) ** -places))
        if digits is not None:
            most = 10 ** (digits - (places or 0))
            number["allOf"] = [{"exclusiveMinimum": -most, "exclusiveMaximum": most}]
        return number if len(number) > 1 else {"anyOf": [number, _string(_NUMBER)]}

    def complex_schema(self, schema: Any) -> Schema:
        return _string(rf"{_NUMBER}(j|[+-]{_WHOLE}(\.[0-9]+)?j)?")

    def url_schema(self, schema: Any) -> Schema:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ()))
        host = "" if "file" in schemes else "[^/?#:]"
        return super().url_schema(schema) | ({"pattern": f"^({schemes})://{host}"} if schemes else {})

    def tagged_union_schema(self, schema: Any) -> Schema:
        union = super().tagged_union_schema(schema)
        if "discriminator" not in union and "oneOf" in union:  # a function chooses, so members may overlap
            union["anyOf"] = union.pop("oneOf")
        return union

    def dict_schema(self, schema: Any) -> Schema:
        """pydantic describes only keys that are strings, though JSON spells every key as one."""
        described = super().dict_schema(schema | {"keys_schema": {"type": "str"}})
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        names = _as_names(self.resolve_ref_schema(keys))
        return described | ({"propertyNames": names} if names else {})


def _string(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _timed(before: str, schema: Any) -> Schema | None:
    """A time whose zone is optional, unless its type says otherwise."""
    zone = schema.get("tz_constraint")
    return None if zone == "aware" else _string(before + _CLOCK + ("" if zone == "naive" else _ZONE))


def _limits(schema: Any) -> list[str]:
    return [key for key in ("multiple_of", "le", "ge", "lt", "gt") if schema.get(key) is not None]


def _as_names(keys: Schema) -> Schema:
    """The strings that pydantic reads as a key that follows `keys`."""
    if "enum" in keys:
        return {"enum": [str(each) for each in keys["enum"]]}
    match keys.get("type"):
        case "integer" if keys.get("minimum", keys.get("exclusiveMinimum", -2) + 1) >= 0:
            return _string(_WHOLE if keys.get("minimum") == 0 else "[1-9][0-9]*")
        case "integer":
            return _string(f"-?{_WHOLE}")
        case "number":
            return _string(_NUMBER)
        case "boolean":
            return {"enum": ["true", "false"]}
    for keyword in ("const", "pattern", "format"):
        if keyword in keys:
            return {keyword: str(keys[keyword])}
    return {keyword: keys[keyword] for keyword in ("minLength", "maxLength") if keyword in keys}
