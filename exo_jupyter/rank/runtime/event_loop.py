"""Rank 0's event loop: it takes the Manager's messages and the ranks' results, and issues commands."""

import time
from collections.abc import Sequence
from functools import partial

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
from exo_jupyter.rank.llm.handlers import RequestHandlers
from exo_jupyter.rank.runtime.command_stream import CommandStream
from exo_jupyter.rank.runtime.futures import CoroutineRunner, Request, ending_for
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals


class EventLoop:
    """Runs each request as a coroutine, and keeps the executor supplied with the commands that they cause."""

    def __init__(
        self,
        link: ManagerLink,
        executor: Executor,
        commands: CommandStream,
        handlers: RequestHandlers,
        vitals: Vitals,
    ) -> None:
        self._link = link
        self._executor = executor
        self._commands = commands
        self._handlers = handlers
        self._vitals = vitals
        self._coroutines = CoroutineRunner()
        self._requests: dict[int, Request] = {}
        self._gathered: list[Produced] | None = None  # while a step's result is being delivered

    def run(self) -> None:
        while not isinstance(order := self._work_until_order(), Shutdown):
            match order:
                case Start(request):
                    self._coroutines.spawn(self._serve(order))
                    with self._vitals.working((request,)):  # a template or a tokenizer may hang
                        self._coroutines.run()
                case Adopt(cache, history, revision):
                    self._handlers.handles.adopt(cache, history, revision)
                case Rebudget(rooms):
                    self._handlers.kv_cache.set_rooms(rooms)
                case Cancel(request) if request in self._requests:
                    self._requests[request].cancel()
            self._coroutines.run()
        self._executor.issue(Exit())

    def _work_until_order(self) -> ManagerCommand:
        active = time.perf_counter()
        while (order := self._link.poll()) is None:
            if result := self._executor.poll():
                self._deliver(result)
            elif commands := self._commands.next_commands():
                for command in commands:
                    self._executor.issue(command)
            else:
                self._vitals.expecting = self._commands.expecting
                if not (self._commands.expecting or self._executor.sending()):
                    return self._link.receive()
                if not (result := self._executor.wait(time.perf_counter() - active)):
                    continue
                self._deliver(result)
            active = time.perf_counter()
        return order

    def _deliver(self, result: StepResult) -> None:
        gathered = self._gathered = []
        self._commands.deliver(result)
        self._gathered = None
        if gathered:
            self._link.send(OutputBatch(tuple(gathered)))
        self._coroutines.run()

    async def _serve(self, start: Start) -> None:
        """Serve one request. Whatever happens, it ends, and only once."""
        request = self._requests[start.request] = Request(start.request, partial(self._send, start.request))
        try:
            await self._handlers.serve(request, start.work, start.resumed)
            request.send(Finished("stop"))
        except Exception as error:
            request.send(ending_for(error))
        finally:
            del self._requests[start.request]

    def _send(self, request: int, outputs: Sequence[Output]) -> None:
        produced = Produced(request, tuple(outputs))
        if self._gathered is None:
            self._link.send(OutputBatch((produced,)))
        else:
            self._gathered.append(produced)
