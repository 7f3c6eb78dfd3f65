import json
import socket

import pytest

from exo_jupyter.config.chat_messages import checked_tools
from exo_jupyter.text.tools.strict import objection_to
from tests.text.chat_formats import ARGUMENTS, PROPERTIES, SAMPLES, read, turn_in


def call_with(parameters, name="Hermes"):
    tools = checked_tools([{"name": "weather", "parameters": parameters, "strict": True}])
    reader = turn_in(name, tools=tools).reply_format().reader()
    [call] = read(reader, SAMPLES[name].raw)[2]
    return json.loads(call.arguments), objection_to(call.arguments, reader.strict_tools[call.name])


@pytest.mark.parametrize("name", SAMPLES)
def test_arguments_are_held_to_the_schema_in_every_format(name):
    assert call_with({"properties": PROPERTIES}, name) == (ARGUMENTS, "")
    short = {"properties": PROPERTIES | {"days": {"$ref": "#/$defs/few"}}, "$defs": {"few": {"maximum": 2}}}
    assert (
        call_with(short, name)[1] == "The arguments are wrong at $.days: 3 is greater than the maximum of 2."
    )


@pytest.mark.exhaustive
def test_a_pattern_that_backtracks_for_ever_is_given_up_on():
    assert "took over 5 s" in objection_to(json.dumps("a" * 80 + "!"), '{"pattern": "^(a+)+$"}')


def test_a_schema_that_cannot_be_used_lets_no_call_through_and_nothing_is_fetched():
    assert "no usable JSON Schema" in call_with({"properties": {"days": {"type": "nonsense"}}})[1]
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        assert "no usable JSON Schema" in call_with(remote)[1]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
