"""Rank 0's event loop: it takes the Manager's messages and the ranks' results, and issues commands."""

import math
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq

from exo_jupyter.protocol.llm.requests import Finished, Output
from exo_jupyter.protocol.messages.rank import (
    Adopt,
    Cancel,
    ManagerCommand,
    OutputBatch,
    Pause,
    Produced,
    Rebudget,
    Shutdown,
    Start,
)
from exo_jupyter.protocol.messages.step import Exit, Step, StepResult
from exo_jupyter.rank.distributed.executor import Executor
from exo_jupyter.rank.llm.command_stream import CommandStream
from exo_jupyter.rank.llm.handlers import RequestHandlers
from exo_jupyter.rank.runtime.futures import Request, ending_for
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals
from exo_jupyter.rank.text_worker.supervisor import TextWorker

_MESSAGE_SECONDS = 0.01  # for messages between two steps; or as long as a step takes, if that is more
_MASK_SECONDS = 0.002  # that a step waits for masks; or a tenth of a step, if that is more


@dataclass
class EventLoop:
    """Runs each request as a coroutine, and keeps the executor supplied with the commands that they cause."""

    link: ManagerLink
    executor: Executor
    commands: CommandStream
    handlers: RequestHandlers
    vitals: Vitals
    text: TextWorker
    _ready: deque[Coroutine[Any, None, None]] = field(default_factory=deque)
    _requests: dict[int, Request] = field(default_factory=dict)
    _gathered: list[Produced] | None = None  # while a step's result is being delivered
    _step_seconds: float = 0.0  # of the last one
    _issued: float = 0.0  # when the last step was
    _spent: float = 0.0  # on messages, since then or since the loop had to wait
    _active: float = 0.0  # when there was last something to do

    def run(self) -> None:
        while self._take_messages():
            self._work()
        self.executor.issue(Exit())

    def _take_messages(self) -> bool:
        """Handle the Manager's messages, but not for so long that a stream stalls. False at Shutdown."""
        allowance = max(_MESSAGE_SECONDS, self._step_seconds)
        while self._spent < allowance:
            began = time.monotonic()
            if (message := self.link.poll()) is None:
                break
            if isinstance(message, Shutdown):
                return False
            self._handle(message)
            self._active = time.monotonic()
            self._spent += self._active - began
        return True

    def _handle(self, message: ManagerCommand) -> None:
        match message:
            case Start():
                self._ready.append(self._serve(message))
            case Adopt(cache, history, revision, adapter):
                self.handlers.handles.adopt(cache, history, revision, adapter)
            case Rebudget(rooms):
                self.commands.memory.set_rooms(rooms)
            case Pause(request, paused) if request in self._requests:
                self._requests[request].paused = paused
            case Cancel(request) if request in self._requests:
                self._requests[request].cancel()
        self.commands.review()
        self._run_ready()

    def _work(self) -> None:
        """Deliver the results that have come, and issue what can be issued. With neither, wait."""
        while result := self.executor.poll():
            self._deliver(result)
        if not self.text.is_idle:
            self._await_masks()
        has_issued = self._issue()
        self.vitals.expecting = self.commands.expecting
        if has_issued:
            return
        if not (self.commands.expecting or self.executor.sending()):
            self.link.wait(self.text.sockets, self.text.patience)
            self.text.advance()  # even an idle worker may have ended
            self._run_ready()
        elif result := self.executor.wait(time.monotonic() - self._active):
            self._deliver(result)
            return
        self._spent = 0.0

    def _issue(self) -> bool:
        """Issue commands, with at most one step. Returns whether there may be more to do at once."""
        commands = self.commands.next_commands()
        for command in commands:
            if isinstance(command, Step):
                self._issued, self._spent = time.monotonic(), 0.0
            self.executor.issue(command)
        if not (commands or self._ready):  # choosing a step may have woken a request, by admitting it
            return False
        self._run_ready()
        self._active = time.monotonic()
        return True

    def _await_masks(self) -> None:
        """Give the text worker a moment, so that streams with a schema stay in the batch."""
        until = time.monotonic() + max(_MASK_SECONDS, self._step_seconds / 10)
        while True:
            self.text.advance()
            self._run_ready()
            left = until - time.monotonic()
            if left <= 0 or not self.text.is_urgent(since=self._issued):
                return
            zmq.zmq_poll(self.text.sockets, math.ceil(left * 1000))

    def _deliver(self, result: StepResult) -> None:
        self._active, self._step_seconds = time.monotonic(), result.seconds or self._step_seconds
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
            start.request,
            partial(self._send, start.request),
            start.client,
            paused=start.paused,
            suspect=start.suspect,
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
