"""Refuses a JSON Schema that would be too costly to compile or to follow, before it reaches a model."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from exo_jupyter.protocol.errors import RequestError

Schema = dict[str, Any]

MAX_REFERENCE_DEPTH = 1_000
MAX_OPTIONAL_PROPERTIES = 2_000  # of one object: compiling them takes quadratic time
MAX_PROPERTIES = 20_000
MAX_ALTERNATIVES = 10_000
_COMBINING = ("anyOf", "oneOf", "allOf")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_NESTING = (
    *_COMBINING,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "not", "if", "then", "else"),
)


def check_schema(name: str, schema: Schema, *, is_compiled: bool) -> None:
    """Checks the parts that can be reached from the top. Whether they are valid is for their reader to say.

    A tool's parameters are not compiled to a grammar, so they may have any number of properties.
    """
    properties = alternatives = 0
    for part, _ in parts_of(schema, name):
        alternatives += sum(len(_listed(part.get(keyword))) for keyword in _COMBINING)
        if is_compiled and isinstance(named := part.get("properties"), dict):
            properties += len(named)
            required = {each for each in _listed(part.get("required")) if isinstance(each, str)}
            if (optional := len(named.keys() - required)) > MAX_OPTIONAL_PROPERTIES:
                raise RequestError(
                    f"{name} has an object with {optional:,} optional properties, and the limit is "
                    f'{MAX_OPTIONAL_PROPERTIES:,}. List more of them under "required", group them in nested '
                    'objects, or describe them all at once with "additionalProperties".'
                )
    if properties > MAX_PROPERTIES:
        raise RequestError(
            f"{name} has {properties:,} properties, and the limit is {MAX_PROPERTIES:,}. Ask for the answer "
            'in parts, or define an object that recurs once, under "$defs".'
        )
    if alternatives > MAX_ALTERNATIVES:
        raise RequestError(
            f"{name} has {alternatives:,} entries in anyOf, oneOf and allOf, and the limit is "
            f'{MAX_ALTERNATIVES:,}. Remove some, or list plain values in an "enum".'
        )


def parts_of(schema: Schema, name: str = "The schema") -> Iterator[tuple[Schema, Schema]]:
    """Each part that can be reached, once, with the root of its references.

    It goes depth first and without recursion. A reference back to an open part adds no depth.
    """
    depths = {id(schema): 0}  # the most references that follow one another from each part on
    path = [(schema, _links(schema, schema), False)]  # with whether a reference led there
    yield schema, schema
    while path:
        part, links, is_referred = path[-1]
        if link := next(links, None):
            below, root, is_referred = link
            if id(below) not in depths:
                depths[id(below)] = 0
                path.append((below, _links(below, root), is_referred))
                yield below, below if "$id" in below else root
                continue
        else:
            below = path.pop()[0]
            part = path[-1][0] if path else part
        depths[id(part)] = max(depths[id(part)], depths[id(below)] + is_referred)
    if (depth := depths[id(schema)]) > MAX_REFERENCE_DEPTH:
        raise RequestError(
            f'{name} has a chain of {depth:,} "$ref"s, each leading to the next, and the limit is '
            f"{MAX_REFERENCE_DEPTH:,}. Flatten it, or let one definition refer to itself."
        )


def _links(part: Schema, root: Schema) -> Iterator[tuple[Schema, Schema, bool]]:
    """The parts below this one, each with the root of its references, and whether a reference leads to it."""
    root = part if "$id" in part else root
    for keyword, value in part.items():
        if keyword == "$ref":
            below = [referred(value, root)]
        elif keyword in _BY_NAME and isinstance(value, dict):
            below = list(value.values())
        else:
            below = (_listed(value) or [value]) if keyword in _NESTING else []
        yield from ((each, root, keyword == "$ref") for each in below if isinstance(each, dict))


def referred(reference: object, root: Schema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    found: Any = root
    for key in unquote(reference).split("/")[1:]:
        try:
            found = found[int(key) if isinstance(found, list) else key.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return found


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
