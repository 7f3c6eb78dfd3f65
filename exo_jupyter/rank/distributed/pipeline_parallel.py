"""How commands get executed everywhere: rank 0's view of the ranks, and the loop of the others."""

import time
from collections import deque
from typing import Protocol

import msgspec

from exo_jupyter.protocol.messages.step import Command, Exit, PipelineMessage, Step, StepResult
from exo_jupyter.protocol.wire import encode
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.distributed.transports.base import Transport
from exo_jupyter.rank.llm.model_runner import ModelRunner, PendingResult

_MESSAGE, _RESULT = msgspec.msgpack.Decoder(PipelineMessage), msgspec.msgpack.Decoder(StepResult)


class Executor(Protocol):
    def issue(self, command: Command) -> None:
        """Execute `command` here, and pass it on."""

    def poll(self) -> StepResult | None:
        """The oldest step's result, if it has come back."""

    def sending(self) -> bool:
        """Whether a command is still on its way out, and needs `poll` to be called."""

    def wait(self, waited: float) -> StepResult | None:
        """With nothing left to issue for `waited` seconds: wait a little, or for the oldest step."""


class SingleRankExecutor:
    """One rank alone. A result is fetched as late as possible, so that the device stays busy."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._pending: deque[PendingResult] = deque()

    def issue(self, command: Command) -> None:
        if callable(pending := self._runner.execute(PipelineMessage(command))):
            self._pending.append(pending)

    def poll(self) -> None:
        return None

    def sending(self) -> bool:
        return False

    def wait(self, waited: float) -> StepResult:
        return self._pending.popleft()()


class TensorParallelExecutor(SingleRankExecutor):
    """Rank 0 of a tensor split, whose engine takes the other ranks along."""

    def __init__(self, runner: ModelRunner, collectives: Collectives) -> None:
        super().__init__(runner)
        self._collectives = collectives

    def issue(self, command: Command) -> None:
        if isinstance(command, Exit):
            self._collectives.broadcast(command)
        super().issue(command)


class PipelineParallelExecutor:
    """Each rank sends only to the next, and the last one sends results to rank 0."""

    def __init__(self, runner: ModelRunner, transport: Transport) -> None:
        self._runner = runner
        self._transport = transport
        self._next, self._previous = ((transport.rank + step) % transport.size for step in (1, -1))

    def issue(self, command: Command) -> None:
        self._pass_on(PipelineMessage(command))

    def poll(self) -> StepResult | None:
        data = self._transport.poll(self._previous)
        return None if data is None else _RESULT.decode(data)

    def sending(self) -> bool:
        return self._transport.sending

    def wait(self, waited: float) -> None:
        self._transport.pause(waited)

    def follow(self) -> None:
        """The whole life of a rank other than 0."""
        while True:
            began = time.perf_counter()
            while (data := self._transport.poll(self._previous)) is None:
                self._transport.pause(time.perf_counter() - began)
            message = _MESSAGE.decode(data)
            self._pass_on(message)
            if isinstance(message.command, Exit):
                return

    def _pass_on(self, message: PipelineMessage) -> None:
        segments = message.command.segments if isinstance(message.command, Step) else ()
        with self._transport.moving(large=sum(len(segment.tokens or ()) for segment in segments) > 1):
            onward = self._runner.execute(message)
            outgoing = onward() if callable(onward) else onward
        if outgoing is not None:
            self._transport.send(self._next, encode(outgoing))
