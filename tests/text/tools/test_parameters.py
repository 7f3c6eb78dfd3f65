"""The type of an argument in a format that quotes nothing, however its schema states it."""

import json

import pytest

from exo_jupyter.config.chat_messages import checked_tools
from tests.text.chat_formats import read, turn_in

STRING = {"type": "string"}
DEFINITIONS = {
    "Code": STRING,
    "Alias": {"$ref": "#/$defs/Code"},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, STRING]},
    "a/b": STRING | {"$anchor": "slash"},
    "Base": {"properties": {"code": STRING}},
}


def argument(text, parameters):
    tools = checked_tools([{"name": "send", "parameters": parameters | {"$defs": DEFINITIONS}}])
    raw = f"<tool_call><function=send><parameter=code>{text}</parameter></function></tool_call>"
    (call,) = read(turn_in("Qwen3-Coder", tools=tools).reply_format().reader(), [raw])[2]
    return json.loads(call.arguments)["code"]


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/Alias"},
        {"$ref": "#/$defs/Loop"},
        {"$ref": "#/$defs/a~1b"},
        {"$ref": "#slash"},
        {"allOf": [{"$ref": "#/$defs/Code"}], "description": "A code."},
        {"allOf": [{"type": ["number", "string"]}, STRING]},
        {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]},
        {"const": "3.10"},
        {"enum": ["10115", "3.10", None]},
        {"pattern": "^[0-9.]+$"},
    ],
    ids=json.dumps,
)
def test_a_string_stays_a_string(schema):
    for text in ("10115", "3.10"):
        assert argument(text, {"properties": {"code": schema}}) == text


@pytest.mark.parametrize(
    "parameters",
    [{"$ref": "#/$defs/Base"}, {"allOf": [{"$ref": "#/$defs/Base"}]}, {"additionalProperties": STRING}],
    ids=json.dumps,
)
def test_the_parameter_itself_may_be_declared_elsewhere(parameters):
    assert argument("3.10", parameters) == "3.10"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"allOf": [{"type": ["number", "string"]}, {"type": "integer"}]}, "7", 7),
        ({"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]}, "null", None),
        ({"$ref": "#/$defs/Missing"}, "7", 7),
        ({"$ref": "other.json"}, "7", 7),
        ({"$ref": 1, "allOf": 2, "type": {}, "$id": 3}, "7", 7),
    ],
)
def test_other_values_are_read_as_json(schema, text, value):
    assert argument(text, {"properties": {"code": schema}}) == value
