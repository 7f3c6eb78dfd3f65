"""Rank 0's event loop: it takes the Manager's messages and the ranks' results, and issues commands."""

import time
from collections import deque
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from exo_jupyter.protocol.llm.requests import Finished, Output
from exo_jupyter.protocol.messages.rank import (
    Adopt,
    Cancel,
    ManagerCommand,
    OutputBatch,
    Produced,
    Rebudget,
    Shutdown,
    Start,
)
from exo_jupyter.protocol.messages.step import Exit, StepResult
from exo_jupyter.rank.distributed.executor import Executor
from exo_jupyter.rank.llm.command_stream import CommandStream
from exo_jupyter.rank.llm.handlers import RequestHandlers
from exo_jupyter.rank.runtime.futures import Request, ending_for
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals


@dataclass
class EventLoop:
    """Runs each request as a coroutine, and keeps the executor supplied with the commands that they cause."""

    link: ManagerLink
    executor: Executor
    commands: CommandStream
    handlers: RequestHandlers
    vitals: Vitals
    _ready: deque[Coroutine[Any, None, None]] = field(default_factory=deque)
    _requests: dict[int, Request] = field(default_factory=dict)
    _gathered: list[Produced] | None = None  # while a step's result is being delivered

    def run(self) -> None:
        while not isinstance(message := self._work_until_message(), Shutdown):
            match message:
                case Start(request):
                    self._ready.append(self._serve(message))
                    with self.vitals.working((request,)):  # a template or a tokenizer may hang
                        self._run_ready()
                case Adopt(cache, history, revision):
                    self.handlers.handles.adopt(cache, history, revision)
                case Rebudget(rooms):
                    self.handlers.kv_cache.set_rooms(rooms)
                case Cancel(request) if request in self._requests:
                    self._requests[request].cancel()
            self._run_ready()
        self.executor.issue(Exit())

    def _work_until_message(self) -> ManagerCommand:
        active = time.perf_counter()
        while (message := self.link.poll()) is None:
            if result := self.executor.poll():
                self._deliver(result)
            elif commands := self.commands.next_commands():
                for command in commands:
                    self.executor.issue(command)
            else:
                self.vitals.expecting = self.commands.expecting
                if not (self.commands.expecting or self.executor.sending()):
                    return self.link.receive()
                if not (result := self.executor.wait(time.perf_counter() - active)):
                    continue
                self._deliver(result)
            active = time.perf_counter()
        return message

    def _deliver(self, result: StepResult) -> None:
        gathered = self._gathered = []
        self.commands.deliver(result)
        self._gathered = None
        if gathered:
            self.link.send(OutputBatch(tuple(gathered)))
        self._run_ready()

    def _run_ready(self) -> None:
        """Resume coroutines until every one waits. Each yields the future that it waits for."""
        while self._ready:
            coroutine = self._ready.popleft()
            with suppress(StopIteration):
                coroutine.send(None).wake = partial(self._ready.append, coroutine)

    async def _serve(self, start: Start) -> None:
        """Serve one request. Whatever happens, it ends, and only once."""
        request = self._requests[start.request] = Request(
            start.request, partial(self._send, start.request), start.client
        )
        try:
            await self.handlers.serve(request, start.work, start.resumed)
            request.send(Finished("stop"))
        except Exception as error:
            request.send(ending_for(error))
        finally:
            del self._requests[start.request]

    def _send(self, request: int, outputs: Sequence[Output]) -> None:
        produced = Produced(request, tuple(outputs))
        if self._gathered is None:
            self.link.send(OutputBatch((produced,)))
        else:
            self._gathered.append(produced)
