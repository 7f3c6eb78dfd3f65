"""A sidebar that is out of view listens for failures, and that must not cost a log-in to any host."""

import contextlib
import json

import pytest
import websocket

from tests.support.jupyter import Server

pytestmark = pytest.mark.slow


def test_hosts_are_looked_at_only_for_a_listener_that_shows_them(tmp_path):
    with Server(tmp_path) as server, contextlib.ExitStack() as stack:

        def connect(query):
            url = f"{server.url.replace('http', 'ws', 1)}exo/api/events?{query}"
            events = websocket.create_connection(url, header=server.headers, timeout=60)
            return stack.enter_context(contextlib.closing(events))

        hidden = connect("heartbeat=1&hosts=0")
        assert json.loads(hidden.recv())["hosts"][0]["health"] == "checking"
        assert hidden.recv() == "{}"
        assert any(json.loads(snapshot)["hosts"][0]["health"] == "up" for snapshot in connect(""))
