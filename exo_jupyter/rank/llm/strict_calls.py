"""Holds a reply's outputs back, in order, while the text worker checks a call of a `strict` tool."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from exo_jupyter.protocol.llm.requests import CalledTool, Emitted, Output
from exo_jupyter.rank.runtime.futures import Future, Request
from exo_jupyter.rank.text_worker.messages import CheckCall
from exo_jupyter.rank.text_worker.supervisor import TextWorker

_UNCHECKED = "The arguments could not be checked against the tool's schema"


class StrictCalls:
    """Passes outputs on to the client. No call of a strict tool passes without an error unless it is valid.

    The reply's steps go on during a check.
    """

    def __init__(self, request: Request, worker: TextWorker, schemas: Mapping[str, str]) -> None:
        self._request, self._worker, self._schemas = request, worker, schemas
        self._held: deque[Sequence[Output]] = deque()  # each is sent as one
        self._checks: dict[str, Future[msgspec.Raw]] = {}  # by the call's id

    def check(self, outputs: Sequence[Output]) -> None:
        """Begin to check the calls in outputs that `finish` will get."""
        for call in self._strict(outputs):
            job = partial(CheckCall, call.arguments, self._schemas[call.name])
            self._checks[call.id] = self._worker.submit(self._request, job)
            self._checks[call.id].wake = self._send_checked

    def send(self, outputs: Sequence[Output]) -> None:
        self.check(outputs)
        self._held.append(outputs)
        self._send_checked()

    async def wait(self) -> None:
        """Return when every check has ended."""
        for check in list(self._checks.values()):
            if check.outcome is None:
                ended: Future[None] = Future()
                check.wake = partial(ended.settle, None)
                await self._request.wait(ended)
                self._send_checked()

    def finish(self, last: Sequence[Output]) -> None:
        """Send all that is held, and then `last`."""
        self._held.append(last)
        while self._held:
            self._request.send(*map(self._judged, self._held.popleft()))

    def _send_checked(self) -> None:
        while self._held and all(self._checks[c.id].outcome is not None for c in self._strict(self._held[0])):
            self._request.send(*map(self._judged, self._held.popleft()))

    def _strict(self, outputs: Sequence[Output]) -> Iterator[CalledTool]:
        calls = (call for output in outputs if isinstance(output, Emitted) for call in output.calls)
        return (call for call in calls if call.name in self._schemas)

    def _judged(self, output: Output) -> Output:
        if not (isinstance(output, Emitted) and output.calls):
            return output
        return replace(output, calls=tuple(map(self._verdict, output.calls)))

    def _verdict(self, call: CalledTool) -> CalledTool:
        if call.name not in self._schemas:
            return call
        check = self._checks.pop(call.id, None)
        match check.outcome if check else None:
            case msgspec.Raw() as answer:
                error = msgspec.msgpack.decode(answer, type=str)
            case None:
                error = f"{_UNCHECKED}, since the reply was ended first."
            case _:
                error = f"{_UNCHECKED}, which may be too complex."
        return replace(call, arguments="{}", error=error) if error else call
