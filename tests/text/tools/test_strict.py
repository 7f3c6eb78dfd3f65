import json
import socket

import pytest

from exo_jupyter.config.chat_messages import checked_tools
from tests.text.chat_formats import ARGUMENTS, PROPERTIES, SAMPLES, read, turn_in


def call_with(parameters, name="Hermes"):
    tools = checked_tools([{"name": "weather", "parameters": parameters, "strict": True}])
    [call] = read(turn_in(name, tools=tools).reply_format().reader(), SAMPLES[name].raw)[2]
    return json.loads(call.arguments), call.error


@pytest.mark.parametrize("name", SAMPLES)
def test_arguments_are_held_to_the_schema_in_every_format(name):
    assert call_with({"properties": PROPERTIES}, name) == (ARGUMENTS, "")
    short = {"properties": PROPERTIES | {"days": {"$ref": "#/$defs/few"}}, "$defs": {"few": {"maximum": 2}}}
    arguments, error = call_with(short, name)
    assert (arguments, error) == (
        {},
        "The arguments are wrong at $.days: 3 is greater than the maximum of 2.",
    )


def test_a_schema_that_cannot_be_used_lets_no_call_through_and_nothing_is_fetched():
    assert "no usable JSON Schema" in call_with({"properties": {"days": {"type": "nonsense"}}})[1]
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        assert "no usable JSON Schema" in call_with(remote)[1]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
