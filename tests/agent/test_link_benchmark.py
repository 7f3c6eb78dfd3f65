"""The link timer's port on loopback, and what the planner makes of its delays."""

import contextlib
import socket

import pytest

from exo_jupyter import LoadError
from exo_jupyter.agent import link_benchmark
from exo_jupyter.planning.slots import latencies_of
from exo_jupyter.protocol.messages.agent import Listen, TimeLink

HERE = "127.0.0.1"


def heard_by(stranger):
    with contextlib.suppress(ConnectionResetError):
        return stranger.recv(1)
    return b""


@pytest.mark.parametrize("quick", [False, True])
def test_strangers_who_come_first_are_turned_away_and_the_link_is_still_timed(quick):
    port = link_benchmark.listen(Listen(HERE))
    with contextlib.ExitStack() as stack:
        strangers = []
        for said in [b"x" * 16 + b"f", port.token[:-1], b"GET /", *[b""] * 70]:
            strangers.append(stack.enter_context(socket.create_connection((HERE, port.port), 30)))
            strangers[-1].sendall(said)
        socket.create_connection((HERE, port.port)).close()

        speed = link_benchmark.time_link(TimeLink(HERE, port, quick))

        assert (speed.round_trip > 0, speed.bytes_per_second > 0) == (True, not quick)
        assert {heard_by(stranger) for stranger in strangers} == {b""}
    with pytest.raises(LoadError, match="refused"):  # a token serves once
        link_benchmark.time_link(TimeLink(HERE, port, quick))


def test_a_host_on_a_slow_link_is_charged_for_it_and_its_peers_are_not():
    delays = {("a", "b"): 0.1, ("a", "wifi"): 3.0, ("b", "wifi"): 3.0}
    found = latencies_of(delays)
    assert {pair: sum(map(found.get, pair)) / 2 for pair in delays} == pytest.approx(delays)
