import json

import pytest

from exo_jupyter.config.validation import checked_generate
from exo_jupyter.protocol.errors import RequestError

HELLO = [{"role": "user", "content": "Hello"}]


def nested(depth):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def doubled(times):
    schema = {}
    for _ in range(times):
        schema = {"anyOf": [schema, schema]}
    return schema


def test_flat_and_nested_tools_travel_in_one_complete_form():
    request = checked_generate(HELLO, tools=[{"name": "a"}, {"type": "function", "function": {"name": "b"}}])
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    assert json.loads(request.prompt.tools) == [
        {"type": "function", "function": {"name": name, **empty}} for name in "ab"
    ]


def test_a_history_keeps_its_calls_and_results_and_drops_empty_fields():
    call = {"id": "1", "type": "function", "function": {"name": "a", "arguments": '{"x": 1}'}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "2"}]},
        {"role": "assistant", "content": "2", "tool_calls": [], "reasoning_content": "Hm."},
    ]
    assert json.loads(checked_generate(history).prompt.messages) == [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        {"role": "assistant", "content": "2", "reasoning_content": "Hm."},
    ]


def test_a_schema_needs_no_messages_and_an_empty_one_still_counts():
    assert json.loads(checked_generate("A list:", schema=nested(30), tools=[]).schema) == nested(30)
    assert checked_generate("Any JSON:", schema={}).schema == "{}"


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        ("Hello", {"tools": [{"name": "a"}]}, "tools works through the chat template"),
        ([1, 2], {"thinking": False}, "thinking works through the chat template"),
        (HELLO, {"thinking": "yes"}, "thinking must be True or False"),
        (HELLO, {"tools": {"name": "a"}}, "tools must be a list"),
        (HELLO, {"tools": [{"type": "web_search", "name": "a"}]}, "Tool 0 must be like"),
        (HELLO, {"tools": [{"name": "a"}, {"name": "a"}]}, "Two tools are named 'a'"),
        (HELLO, {"tools": [{"name": "a\n"}]}, "name of tool 0"),
        (HELLO, {"tools": [{"name": "a", "parameters": {"type": "array"}}]}, "Schema of an object"),
        (HELLO, {"schema": '{"type": "object"}'}, "schema must be a JSON Schema"),
        (HELLO, {"schema": {"const": float("nan")}}, "only what JSON can"),
        (HELLO, {"schema": nested(10_000)}, "too deeply nested"),
        (HELLO, {"schema": doubled(30)}, "more than the limit"),
        ([{"role": "assistant", "tool_calls": [{"name": "a"}]}], {}, "Each tool call of message 0"),
        ([{"role": "tool", "content": "", "tool_call_id": 1}], {}, "tool_call_id of message 0"),
    ],
)
def test_bad_tools_schemas_and_histories_are_refused(prompt, options, complaint):
    with pytest.raises(RequestError, match=complaint):
        checked_generate(prompt, **options)
