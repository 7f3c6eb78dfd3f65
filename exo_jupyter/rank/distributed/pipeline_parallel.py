"""Pipeline parallelism: every rank holds some of the layers, and passes each command on to the next."""

import time

import msgspec

from exo_jupyter.protocol.messages.step import Command, Exit, PipelineMessage, Step, StepResult
from exo_jupyter.protocol.wire import encode
from exo_jupyter.rank.distributed.executor import Executor
from exo_jupyter.rank.distributed.transports.base import Transport
from exo_jupyter.rank.llm.model_runner import ModelRunner

_MESSAGE, _RESULT = msgspec.msgpack.Decoder(PipelineMessage), msgspec.msgpack.Decoder(StepResult)


class PipelineParallelExecutor(Executor):
    """Executes commands on one rank of a ring. Each sends to the next, and the last its results to rank 0."""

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

    def wait(self, waited: float) -> StepResult | None:
        data = self._transport.wait(self._previous, waited)
        return None if data is None else _RESULT.decode(data)

    def follow(self) -> None:
        """The whole life of a rank other than 0."""
        while True:
            began, data = time.perf_counter(), None
            while data is None:
                data = self._transport.wait(self._previous, time.perf_counter() - began)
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
