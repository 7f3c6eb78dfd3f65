"""What a handler awaits on rank 0's event loop, which polls the transport and so cannot be asyncio's."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from exo_jupyter.protocol.errors import Failure, request_failure
from exo_jupyter.protocol.llm.requests import Ending, Finished, Output

Value = TypeVar("Value")


class Cancelled(Exception):
    """The client has cancelled the request."""


class Failed(Exception):
    """Some rank has met an error, and has already put it into words."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def ending_for(error: Exception) -> Finished | Failure:
    if isinstance(error, Cancelled):
        return Finished("cancelled")
    return error.failure if isinstance(error, Failed) else request_failure(error, 0)


class Future(Generic[Value]):
    """A value that one coroutine may await. Only the first attempt to settle it counts."""

    def __init__(self) -> None:
        self._settled: list[Value | Exception] = []
        self.wake: Callable[[], None] = lambda: None

    @property
    def outcome(self) -> Value | Exception | None:
        """What it was settled with, if it was."""
        return self._settled[0] if self._settled else None

    def settle(self, value: Value | Exception) -> None:
        if not self._settled:
            self._settled.append(value)
            self.wake()

    def __await__(self) -> Generator["Future[Value]", None, Value]:
        if not self._settled:
            yield self
        if isinstance(value := self._settled[0], Exception):
            raise value
        return value


class Request:
    """A client's request, as its handler sees it: where outputs go, and whether it was cancelled.

    Attributes:
        client: Who sent it. Clients take turns.
        suspect: Ranks were lost while they had it.
        ended: Its last output has been sent.
    """

    def __init__(
        self,
        number: int,
        send: Callable[[Sequence[Output]], None],
        client: int = 0,
        *,
        paused: bool = False,
        suspect: bool = False,
    ) -> None:
        self.number, self.client = number, client
        self._send = send
        self._interrupt: Callable[[], None] | None = None
        self.paused, self.suspect = paused, suspect
        self.cancelled = self.ended = self._is_shielded = self._must_go_on = False

    @property
    def is_halted(self) -> bool:
        """Whether a pause holds its steps back."""
        return self.paused and not self.is_urgent

    @property
    def is_urgent(self) -> bool:
        """Whether its steps must run at once, even if it is paused: to end it, or because others wait."""
        return self.cancelled or self._must_go_on

    def send(self, *outputs: Output) -> None:
        if outputs and not self.ended:
            self.ended = isinstance(outputs[-1], Ending)
            self._send(outputs)

    def cancel(self) -> None:
        self.cancelled = True
        if self._interrupt:
            self._interrupt()

    @contextmanager
    def shielded(self, is_shielded: bool = True) -> Iterator[None]:
        """Within this, a cancel ends no wait."""
        self._is_shielded = is_shielded
        try:
            yield
        finally:
            self._is_shielded = False

    @contextmanager
    def urgent(self) -> Iterator[None]:
        self._must_go_on = True
        try:
            yield
        finally:
            self._must_go_on = False

    async def wait(self, future: Future[Value]) -> Value:
        """Await `future`, but raise Cancelled if the request is cancelled first."""
        if self._is_shielded:
            return await future
        self._interrupt = lambda: future.settle(Cancelled())
        if self.cancelled:
            self._interrupt()
        try:
            return await future
        finally:
            self._interrupt = None
