"""Serves one client's connection. When it closes, all that the client had asked for is cancelled.

A client that stops reading, as a stopped kernel does, has its requests paused and its new calls left unread
until it catches up. So what waits here for it is bounded.
"""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

import msgspec

from exo_jupyter.cluster import helper_process
from exo_jupyter.cluster.deployment.request_log import OWN_CLIENT
from exo_jupyter.cluster.doctor import diagnose
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.discovery import discover
from exo_jupyter.cluster.hosts.errors import update_advice
from exo_jupyter.cluster.hosts.provision import ProvisionRequest
from exo_jupyter.cluster.hosts.saved_hosts import add_saved, canonical, read_saved, remove_saved, resolve
from exo_jupyter.cluster.manager import Manager
from exo_jupyter.cluster.model_log import ModelLog
from exo_jupyter.cluster.owners import Owner
from exo_jupyter.cluster.storage import list_storage, remove_storage
from exo_jupyter.cluster.succession import watch
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.errors import ExoError, Failure, LoadError
from exo_jupyter.protocol.hosts import Host, is_local
from exo_jupyter.protocol.llm.requests import Ending, Finished, Output
from exo_jupyter.protocol.messages import client
from exo_jupyter.protocol.messages.agent import Done
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.wire import frame, receive_frame

_MOST_UNREAD_BYTES = 4 * 2**20

_clients = itertools.count(OWN_CLIENT + 1)
_logger = logging.getLogger(__name__)
_decoder = msgspec.msgpack.Decoder(client.ManagerCall)


class Session:
    """Turns one client's calls into work for the Manager, and sends the answers back."""

    def __init__(self, manager: Manager, writer: asyncio.StreamWriter) -> None:
        self._manager = manager
        self._writer = writer
        self._cancels: dict[int, Callable[[], object]] = {}  # for each call that has not had its last answer
        self._client = next(_clients)
        self._owner = Owner()
        self._pauses: dict[int, Callable[[bool], None]] = {}  # for each of those that is a request
        self._user_paused: set[int] = set()  # the calls that stay paused when the client catches up
        self._catching_up: asyncio.Task[None] | None = None
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        writer.transport.set_write_buffer_limits(high=_MOST_UNREAD_BYTES)

    async def serve(self, reader: asyncio.StreamReader) -> None:
        try:
            self._writer.write(frame(build()))
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    call = _decoder.decode(await receive_frame(reader))
                    if self._catching_up:
                        await self._catching_up
                    try:
                        self._dispatch(call)
                    except Exception as error:
                        self._answer(call.id, _failure(error))
                    await asyncio.sleep(0)  # reading what is buffered never gives the other clients a turn
        finally:
            self._flush()
            self._writer.close()
            if self._catching_up:
                self._catching_up.cancel()
            self._manager.forget(self._owner)
            for cancel in list(self._cancels.values()):
                cancel()

    def _dispatch(self, call: client.ManagerCall) -> None:
        manager, report = self._manager, partial(self._answer, call.id, last=False)
        match call.body:
            case client.Submit(target, work, hooks, ticket, paused):
                deployment = manager.succession(target).require()
                deliver = partial(self._deliver, call.id)
                starts_paused = paused or self._catching_up is not None
                submission = deployment.submit(
                    work, deliver, hooks, self._owner, ticket, self._client, starts_paused
                )
                self._cancels[call.id], self._pauses[call.id] = submission
                self._set_user_paused(call.id, paused)
                deployment.users.add(self._owner)
            case client.BeginMap(target, ticket, total):
                end = manager.succession(target).require().begin_map(ticket, self._owner, total)
                self._cancels[call.id] = partial(self._end_map, call.id, end)
            case client.Introduce(name, kernel):
                self._owner.name, self._owner.kernel = name, kernel
                self._answer(call.id, Finished("stop"))
            case client.SetPaused(paused):
                if call.id in self._pauses:
                    self._set_user_paused(call.id, paused)
            case client.Abandon():
                if cancel := self._cancels.get(call.id):
                    cancel()
            case client.Load() as load:
                self._spawn(
                    call.id, manager.load(load, self._owner, lambda info: report(client.Described(info)))
                )
            case client.MakePlan() as request:
                self._spawn(call.id, manager.plan(request))
            case client.FitCards() as cards:
                self._spawn(call.id, manager.catalog(cards))
            case client.Unload(target=target, if_unshared=if_unshared):
                target = manager.succession(target).to_unload()
                self._spawn(call.id, manager.unload(target, self._owner, if_unshared=if_unshared))
            case client.Describe(target):
                self._answer(call.id, client.Described(manager.follow(target).info()))
            case client.Watch(target):
                self._spawn(call.id, watch(partial(manager.succession, target), report))
            case client.ListModels():
                self._answer(call.id, client.Listing(tuple(manager.models())))
            case client.ReadLogs(target):
                self._answer(call.id, client.Logs(tuple(manager.logs(target))))
            case question:
                self._spawn(call.id, _about_hosts(question, report))

    def _end_map(self, call: int, end: Callable[[], None]) -> None:
        end()
        self._answer(call, Finished("stop"))

    def _set_user_paused(self, call: int, paused: bool) -> None:
        (self._user_paused.add if paused else self._user_paused.discard)(call)
        self._update_pauses([call])

    def _update_pauses(self, calls: Iterable[int]) -> None:
        for call in calls:
            self._pauses[call](call in self._user_paused or self._catching_up is not None)

    def _spawn(self, call: int, coroutine: Coroutine[Any, Any, client.Response]) -> None:
        def conclude(task: asyncio.Task[client.Response]) -> None:
            if task.cancelled():
                self._answer(call, Failure("other", "The call was cancelled."))
            else:
                self._answer(call, _failure(error) if (error := task.exception()) else task.result())

        task = asyncio.create_task(coroutine)
        task.add_done_callback(conclude)
        self._cancels[call] = task.cancel

    def _deliver(self, call: int, output: Output) -> None:
        self._answer(call, output, last=isinstance(output, Ending))

    def _answer(self, call: int, body: client.Response, *, last: bool = True) -> None:
        if last:
            self._cancels.pop(call, None)
            self._pauses.pop(call, None)
            self._user_paused.discard(call)
        self._unsent.append(frame(client.ManagerReply(call, body, last)))
        self._unsent_bytes += len(self._unsent[-1])
        if self._unsent_bytes > _MOST_UNREAD_BYTES:
            self._flush()
        elif len(self._unsent) == 1:  # the tokens of one step wake the client once
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        frames, self._unsent, self._unsent_bytes = self._unsent, [], 0
        if self._writer.is_closing():
            return
        self._writer.write(b"".join(frames))
        if self._writer.transport.get_write_buffer_size() > _MOST_UNREAD_BYTES and not self._catching_up:
            self._catching_up = asyncio.create_task(self._catch_up())
            self._update_pauses(self._pauses)

    async def _catch_up(self) -> None:
        with contextlib.suppress(OSError):  # `serve` meets it too
            await self._writer.drain()
        self._catching_up = None
        self._update_pauses(self._pauses)


def _failure(error: BaseException) -> Failure:
    if isinstance(error, ExoError):
        return Failure.of(error)
    _logger.error("The Manager failed to serve a call", exc_info=error)
    return Failure("other", f"The Manager met an internal error: {type(error).__name__}: {error}")


async def _about_hosts(
    question: client.HostQuestion, on_progress: Callable[[Progress], None]
) -> client.HostResponse:
    # The saved list is used from a thread: another process may hold its lock, and a home may be on NFS.
    match question:
        case client.ListHosts():
            return client.SavedHosts(tuple(await asyncio.to_thread(read_saved)))
        case client.AddHost(host):
            return client.SavedHosts(tuple(await asyncio.to_thread(add_saved, host)))
        case client.RemoveHost(address):
            return client.SavedHosts(tuple(await asyncio.to_thread(remove_saved, address)))
        case client.Discover():
            return client.Discovered(tuple(await discover()))
        case client.Diagnose(hosts):
            return await diagnose(await asyncio.to_thread(resolve, hosts), question, on_progress)
        case client.ListStorage():
            return await list_storage(question)
        case client.RemoveStorage():
            return await remove_storage(question)
        case client.SetUp(host, engines):
            return client.Installed(await _set_up(host, engines, on_progress))


async def _set_up(
    given: Host, engines: tuple[str, ...] | None, on_progress: Callable[[Progress], None]
) -> str:
    (given,) = await asyncio.to_thread(canonical, [given])
    if is_local(given):
        raise LoadError("localhost uses Jupyter's own Python, and needs no setup. Name another machine.")
    if given.slurm_job:
        raise LoadError(f"Setup does not work through Slurm. {update_advice(given)}")
    host, as_saved = [(await asyncio.to_thread(resolve, [each]))[0] for each in (given, Host(given.address))]
    request = ProvisionRequest(
        host, build(), tuple({each.python for each in (host, as_saved) if each.python}), engines
    )
    on_progress(Progress(f"contacting {host.address}"))
    module = "exo_jupyter.cluster.hosts.provision"
    await helper_process.run_helper(
        module, Done, request, environment=os.environ, log=ModelLog(), on_progress=on_progress
    )
    on_progress(Progress("connecting as a load would"))
    pool = AgentPool({})
    try:
        return (await pool.require(host)).report.python
    finally:
        await pool.close(patience=1)
