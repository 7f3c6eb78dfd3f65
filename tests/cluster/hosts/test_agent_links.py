"""The links to a real agent on this machine: strangers at its liveness port, and its death."""

import asyncio
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import exo_jupyter as exo
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.errors import HostError
from exo_jupyter.protocol.messages.agent import LABEL_BYTES, Done, Ping, Tether
from tests.support.processes import descendants, eventually


def agents():
    found = set()
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            if "exo_jupyter.agent" in process.cmdline():
                found.add(process)
    return found


def is_turned_away(stranger):
    with stranger, stranger.makefile("rb") as incoming, contextlib.suppress(ConnectionResetError):
        return len(incoming.read()) <= LABEL_BYTES  # times out while the connection is kept
    return True


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize(
    "words", [b"", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"], ids=["silent", "talking"]
)
def test_strangers_that_come_first_to_the_liveness_port_are_turned_away(count, words):
    async def scene(pool):
        await pool.gather([])
        (agent,), link, strangers = agents(), pool.members["localhost"].link, []
        ask = link.ask

        async def ask_after_strangers(request, expected):
            if isinstance(request, Tether):
                for _ in range(count):
                    strangers.append(socket.create_connection((request.address, request.port), 30))
                    strangers[-1].sendall(words)
            return await ask(request, expected)

        link.ask = ask_after_strangers
        await pool._tether(["localhost"], "127.0.0.1")
        assert [is_turned_away(stranger) for stranger in strangers] == [True] * count
        (theirs,) = agent.net_connections("tcp")
        assert theirs.status == psutil.CONN_ESTABLISHED
        assert [tether.getpeername() for tether in pool._tethers] == [theirs.laddr]
        await link.ask(Ping(), Done)

    async def run():
        pool = AgentPool({})
        try:
            await scene(pool)
        finally:
            await pool.close()

    asyncio.run(run())


def test_a_local_agent_that_is_killed_during_a_load_is_not_blamed_on_ssh(tiny_folder):
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(exo.load, tiny_folder)
        eventually(agents).pop().kill()
        with pytest.raises(exo.LoadError, match=r"agent process was killed by signal 9.*Try again") as caught:
            loading.result()
    assert "ssh" not in str(caught.value)


def test_a_local_agent_that_cannot_start_is_not_blamed_on_ssh(tmp_path):
    (tmp_path / "psutil.py").write_text("raise ImportError('psutil is damaged')")

    async def run():
        pool = AgentPool({"PYTHONPATH": str(tmp_path)})
        try:
            await pool.gather([])
        finally:
            await pool.close()

    with pytest.raises(HostError, match=r"psutil is damaged\)\. Install exo-jupyter again"):
        asyncio.run(run())
