"""Schemas that are costly to compile."""


def chain_of(count):
    """`count` definitions, each referring to the next."""
    links = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(count - 1)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count - 1}": {"type": "null"}}}


def optional(count):
    properties = {f"p{n}": {"type": "null"} for n in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}
