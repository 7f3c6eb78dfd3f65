"""A plugin for quick loads: in a test marked `ranks_in_threads`, ranks use the in-memory transport.

The client, the Manager, the control socket, the scheduler and the engines are the real ones, here or in a
`Server` that such a test starts. A load then takes a fraction of a second, since nothing imports transformers
again. Each rank has an idle process to lend it a pid, and ends when that is killed. But it cannot crash or be
stopped within a step, and it shares its Manager's interpreter. Rank 0's text worker is a thread too.

With either kind of rank, a Manager in this process surveys checkpoints on a thread, unless the test is marked
`real_survey`.
"""

import asyncio
import dataclasses
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import msgspec
import pytest
import zmq

from exo_jupyter.agent.scratch import private_directory
from exo_jupyter.cluster import helper_process
from exo_jupyter.cluster.helper_process import run_helper
from exo_jupyter.cluster.ranks import launchers
from exo_jupyter.cluster.ranks.launchers import exit_verdict, make_launcher
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.errors import ExoError, Failure
from exo_jupyter.protocol.messages.rank import Hello, Rendezvous
from exo_jupyter.protocol.timeouts import Timeouts
from exo_jupyter.protocol.transports import Endpoint
from exo_jupyter.protocol.version import VERSION
from exo_jupyter.protocol.wire import encode
from exo_jupyter.rank import worker
from exo_jupyter.rank.llm import draft_model
from exo_jupyter.rank.runtime import manager_link
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals
from tests.support.memory_transport import MemoryTransport
from tests.support.text_worker import text_worker_in_thread

_HELPERS = {
    "exo_jupyter.engines.survey": "survey",
    "exo_jupyter.rank.preflight": "check",
    "exo_jupyter.rank.draft_survey": "survey_draft",
    "exo_jupyter.rank.adapter_survey": "survey_adapters",
}
_mlx = threading.Lock()  # the mlx engine patches MLX and mlx-lm while it builds or runs a model
_markers = set()  # of the test that is running


def startup_code():
    """For a server's Python to run first, so that its ranks are of the kind that this test wants."""
    root = str(Path(__file__).parents[2])
    return f"sys.path.append({root!r}); from {__name__} import use_threads; use_threads()" * _in_threads()


def use_threads():
    _markers.add("ranks_in_threads")
    pytest_configure()


def _in_threads():
    return "ranks_in_threads" in _markers and "ranks_in_processes" not in _markers


class _Killed(BaseException):
    pass


class _StandIn(subprocess.Popen):
    """The process that lends a rank its pid."""

    def __init__(self):
        self.line, far = socket.socketpair()
        with far:
            super().__init__(["cat"], stdin=far, stdout=far, start_new_session=True)

    def unless_killed(self, send):
        """A `send` that is silent from the moment that `kill` returns, as a real rank is.

        The exit comes some time later, and a rank could answer whole requests meanwhile. But a process that
        has been sent SIGKILL never echoes again.
        """

        def guarded(*message):
            if self._echoes():
                send(*message)

        return guarded

    def _echoes(self):
        try:
            self.line.send(b".")
            return self.line.recv(1) == b"."
        except OSError:
            return False


class _Transport(MemoryTransport):
    killed = False

    def poll(self, *arguments):
        if self.killed:
            raise _Killed
        return super().poll(*arguments)

    def wait(self, peer, waited):
        if (data := self.poll(peer)) is None:
            self.pause(waited)
        return data

    def pause(self, waited):
        """A message ends the sleep, and spinning would keep its sender from the interpreter."""
        self._sleep(max(waited / 100, 0.002))

    def _close(self):
        """Nothing is under way between threads, and a peer that was killed would never close."""


class _Rank:
    def __init__(self, number, rendezvous, join):
        self._number, self._size, self._join = number, len(rendezvous.places), join
        self._link, self._vitals, self._transport = ManagerLink(rendezvous, number), Vitals(), None
        self._ending = threading.Lock()
        self.process = _StandIn()
        self._link.send = self.process.unless_killed(self._link.send)
        self.thread = threading.Thread(target=self._live, name=f"rank-{number}", daemon=True)
        self.thread.start()
        for task in (
            self._end_with_process,
            lambda: self._link.send_heartbeats(self._vitals, self._is_alive),
        ):
            threading.Thread(target=task, daemon=True).start()

    def _is_alive(self):
        return self.process.returncode is None

    def _end_with_process(self):
        """The rank's thread raises when it next touches its link or its transport."""
        self.process.wait()
        if self._transport:
            self._transport.killed = True
        self._end_link()

    def _end_link(self):
        """Returns once its socket is closed, and what was sent has left."""
        with self._ending:
            self._link._context.term()

    def _live(self):
        link = self._link
        try:
            link.send(Hello(size=self._size, pid=self.process.pid, version=VERSION, endpoint=Endpoint()))
            assign = link.receive()
            if self._size > 1:
                self._transport = self._join(assign.limits.strategy)[self._number]
                self._transport._send = self.process.unless_killed(self._transport._send)
                self._vitals.longest_silence = self._transport.longest_silence
            if self._is_alive():
                worker.serve(assign, link, self._transport, self._vitals)
        except (_Killed, zmq.ContextTerminated):
            pass
        except Exception as error:
            if self._is_alive():
                link.send(worker.last_word(error))
        finally:
            if self._transport:
                self._transport.close()
            link._socket.close(linger=2000 if self._is_alive() else 0)
            self._end_link()  # or the Manager may see the process end before it hears the last word
            self.process.line.close()


class _ThreadLauncher:
    name = "The launcher"

    def __init__(self):
        self.scratch = private_directory()
        self._ranks, self._group, self._lock = [], None, threading.Lock()

    def start(self, rendezvous):
        rendezvous = msgspec.msgpack.decode(rendezvous, type=Rendezvous)
        self._size = len(rendezvous.places)
        self._ranks = [_Rank(number, rendezvous, self._join) for number in range(self._size)]

    async def end_within(self, seconds):
        for _ in range(int(seconds / 0.05)):
            if self._ends():
                break
            await asyncio.sleep(0.05)
        return bool(self._ends())

    async def postmortem(self, first_lost):
        await self.end_within(2)
        return self._ends()[0]

    async def stop(self, *, gently):
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            await asyncio.to_thread(rank.thread.join, 30)
            assert not rank.thread.is_alive(), "a rank that hangs in a step needs a process"
            rank.process.wait()
        shutil.rmtree(self.scratch)

    def _ends(self):
        codes = enumerate(rank.process.returncode for rank in self._ranks)
        return [exit_verdict(number, code) for number, code in codes if code is not None]

    def _join(self, strategy):
        with self._lock:
            self._group = self._group or _Transport.group(self._size, strategy)
            return self._group


async def _run_helper(module, result_type, request, **settings):
    if "real_survey" in _markers or module not in _HELPERS:
        return await run_helper(module, result_type, request, **settings)
    # Not the loop's own pool: a thread that has used MLX aborts the process if it ends as Python shuts down.
    pool = ThreadPoolExecutor(1)
    running = pool.submit(_alone, getattr(import_module(module), _HELPERS[module]), request)
    pool.shutdown(wait=False)
    try:
        result = await asyncio.wrap_future(running)
    except ExoError as error:
        raise Failure.of(error).error() from None
    return msgspec.msgpack.decode(encode(result), type=result_type)


def _make_engine(name, checkpoint, shard, report):
    assert not (name == "mlx" and shard.share), "slices of mlx wait for each other, and so need processes"
    # On a tiny model, further threads would only spin.
    engine = _alone(make_engine, name, checkpoint, dataclasses.replace(shard, threads=1), report)
    if name == "mlx":
        for method in (
            "forward",
            "unembed",
            "layer_facts",
            "matrix_slice",
            "matrix",
            "backward",
            "backward_head",
        ):
            setattr(engine, method, partial(_alone, getattr(engine, method)))
    return engine


def _alone(function, *arguments):
    with _mlx:
        return function(*arguments)


def pytest_configure():
    helper_process.run_helper, worker.make_engine = _run_helper, _make_engine
    draft_model.make_engine = _make_engine
    worker.spawn = text_worker_in_thread  # only ranks in this process see that
    manager_link.timeouts = lambda: Timeouts(heartbeat=0.05)  # many tests wait for a heartbeat's figures
    launchers.make_launcher = lambda *given: _ThreadLauncher() if _in_threads() else make_launcher(*given)


@pytest.hookimpl(tryfirst=True)  # before fixtures of any scope
def pytest_runtest_setup(item):
    _markers.clear()
    _markers.update(marker.name for marker in item.iter_markers())
