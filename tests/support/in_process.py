"""A plugin for quick loads: in a test marked `ranks_in_threads`, ranks use the in-memory transport.

The client, the Manager, the control socket, the scheduler and the engines are the real ones. A load then
takes a fraction of a second, since nothing imports transformers again. What a process gives is missing:
a rank has no pid of its own to signal, cannot crash or be stopped in a step, and shares this interpreter.

With either kind of rank, a Manager in this process surveys checkpoints on a thread, unless the test is marked
`real_survey`. Those in servers, kernels and the lab always start processes.
"""

import asyncio
import itertools
import os
import shutil
import signal
import threading
from functools import partial
from importlib import import_module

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
from exo_jupyter.protocol.messages.rank import Hello, Ticket
from exo_jupyter.protocol.transports import Endpoint
from exo_jupyter.protocol.version import VERSION
from exo_jupyter.protocol.wire import encode
from exo_jupyter.rank import worker
from exo_jupyter.rank.distributed.transports.in_memory import MemoryTransport
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals
from tests.support.processes import alive

_HELPERS = {
    "exo_jupyter.engines.survey": "survey",
    "exo_jupyter.rank.preflight": "check",
}
_pids = itertools.count(2**30)  # beyond any system's, so that a stray signal reaches nothing
_ranks = {}  # by pid
_markers = set()  # of the test that is running
_mlx = threading.Lock()  # the mlx engine patches MLX and mlx-lm while it builds or runs a model


def kill(rank):
    """End one of `model.ranks` abruptly, be it a thread or a process."""
    if rank.pid in _ranks:
        _ranks[rank.pid].kill()
    else:
        os.kill(rank.pid, signal.SIGKILL)


def running(pids):
    """Those of the ranks' `pids` that still run, as threads or as processes."""
    return [pid for pid in pids if pid in _ranks or alive([pid])]


class _Killed(BaseException):
    pass


class _Transport(MemoryTransport):
    killed = False

    def poll(self, *arguments):
        if self.killed:
            raise _Killed
        return super().poll(*arguments)

    def _close(self):
        """Nothing is under way between threads, and a peer that was killed would never close."""


class _Rank:
    def __init__(self, number, ticket, join):
        self.pid, self.killed = next(_pids), False
        self._number, self._size, self._join = number, len(ticket.places), join
        self._link, self._vitals, self._transport = ManagerLink(ticket, number), Vitals(), None
        self.thread = threading.Thread(target=self._live, name=f"rank-{number}", daemon=True)
        beating = self._vitals, lambda: self.thread.is_alive()
        _ranks[self.pid] = self
        self.thread.start()
        threading.Thread(target=self._link.send_heartbeats, args=beating, daemon=True).start()

    def kill(self):
        """The thread ends when it next touches its link or its transport."""
        self.killed = True
        if self._transport:
            self._transport.killed = True
        threading.Thread(target=self._link._context.term, daemon=True).start()

    def _live(self):
        link = self._link
        try:
            link.send(Hello(self._size, self.pid, VERSION, Endpoint()))
            assign = link.receive()
            if self._size > 1:
                self._transport = self._join(assign.limits.strategy)[self._number]
                self._vitals.longest_silence = self._transport.longest_silence
            if not self.killed:
                worker.serve(assign, link, self._transport, self._vitals)
        except (_Killed, zmq.ContextTerminated):
            pass
        except Exception as error:
            if not self.killed:
                link.send(worker.last_word(error))
        finally:
            if self._transport:
                self._transport.close()
            link._socket.close(linger=0 if self.killed else 2000)
            del _ranks[self.pid]


class _ThreadLauncher:
    name = "The launcher"

    def __init__(self):
        self.scratch = private_directory()
        self._ranks, self._group, self._lock = [], None, threading.Lock()

    def start(self, ticket):
        ticket = msgspec.msgpack.decode(ticket, type=Ticket)
        self._size = len(ticket.places)
        self._ranks = [_Rank(number, ticket, self._join) for number in range(self._size)]

    async def end_within(self, seconds):
        for _ in range(int(seconds / 0.02)):
            if self._ended():
                break
            await asyncio.sleep(0.02)
        return bool(self._ended())

    async def postmortem(self, first_lost):
        await self.end_within(2)
        number = self._ended()[0]
        return exit_verdict(number, -9 if self._ranks[number].killed else 1)

    async def stop(self, *, gently):
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            await asyncio.to_thread(rank.thread.join, 30)
            assert not rank.thread.is_alive(), "a rank that hangs in a step needs a process"
        shutil.rmtree(self.scratch)

    def _ended(self):
        return [number for number, rank in enumerate(self._ranks) if not rank.thread.is_alive()]

    def _join(self, strategy):
        with self._lock:
            self._group = self._group or _Transport.group(self._size, strategy)
            return self._group


async def _run_helper(module, result_type, request, **settings):
    if "real_survey" in _markers or module not in _HELPERS:
        return await run_helper(module, result_type, request, **settings)
    try:
        result = await asyncio.to_thread(_alone, getattr(import_module(module), _HELPERS[module]), request)
    except ExoError as error:
        raise Failure.of(error).error() from None
    return msgspec.msgpack.decode(encode(result), type=result_type)


def _make_engine(name, checkpoint, shard, report):
    assert not (name == "mlx" and shard.share), "slices of mlx wait for each other, and so need processes"
    with _mlx:
        engine = make_engine(name, checkpoint, shard, report)
    if name == "mlx":
        for method in ("forward", "unembed", "layer_facts"):
            setattr(engine, method, partial(_alone, getattr(engine, method)))
    return engine


def _alone(function, *arguments):
    with _mlx:
        return function(*arguments)


def _make_launcher(*arguments):
    in_threads = "ranks_in_threads" in _markers and "ranks_in_processes" not in _markers
    return _ThreadLauncher() if in_threads else make_launcher(*arguments)


def pytest_configure():
    helper_process.run_helper, worker.make_engine = _run_helper, _make_engine
    launchers.make_launcher = _make_launcher


@pytest.hookimpl(tryfirst=True)  # before fixtures of any scope
def pytest_runtest_setup(item):
    global _markers
    _markers = {marker.name for marker in item.iter_markers()}
