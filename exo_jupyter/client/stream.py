"""A reply that is being generated."""

import abc
import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self

from exo_jupyter.client.ipython import note_iteration
from exo_jupyter.client.reply import Chunk, Reply, assemble, with_parsed
from exo_jupyter.client.rpc.connection import warn_of
from exo_jupyter.client.rpc.inbox import Inbox
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.tools.calls import tool_call
from exo_jupyter.display.live.streaming import answer_display
from exo_jupyter.display.views.answer import Presentation
from exo_jupyter.protocol.errors import ExoError, Failure, RankError
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.requests import Conversation, Emitted, Finished, FinishReason, Generate, Notice
from exo_jupyter.protocol.messages.client import Response, Submit
from exo_jupyter.protocol.status import new_ticket

_REFRESH_SECONDS = 0.03
_NOTICE_SECONDS = 0.1  # how soon a caller who waits for the whole reply is warned of a restart


class Chunks(abc.ABC):
    """What the streams of a model and of a chat have in common."""

    @abc.abstractmethod
    def cancel(self) -> None: ...

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()


class _Submission:
    """A request that can be cancelled before it is sent. It takes no lock, since finalisers cancel it."""

    def __init__(self, remote: ModelProxy, inbox: Inbox[Response]) -> None:
        self.ticket = new_ticket()  # lets a widget stop it through the server, while the kernel is busy
        self._remote = remote
        self._unclaimed = [inbox]  # whoever pops it ends the stream
        self._is_cancelled = False
        self._cancel: Callable[[], None] = lambda: None

    def send(self, request: Generate, hooks: tuple[HookCode, ...]) -> None:
        if inbox := self._claim():
            submit = Submit(self._remote.target, request, hooks, self.ticket)
            self._cancel = self._remote.connection.start(submit, inbox.put)
            if self._is_cancelled:  # meanwhile
                self._cancel()

    def refuse(self, error: ExoError) -> None:
        if inbox := self._claim():
            inbox.put(Failure.of(error), True)

    def cancel(self) -> None:
        self._is_cancelled = True
        if inbox := self._claim():
            inbox.put(Finished("cancelled"), True)
        self._cancel()

    def _claim(self) -> Inbox[Response] | None:
        with contextlib.suppress(IndexError):
            return self._unclaimed.pop()
        return None


class Stream(Chunks):
    """Yields chunks to `for` or `async for`. It runs whether or not it is read.

    Leaving a `with` block, an interrupt while waiting, or dropping the last reference cancels it. So does an
    interrupt anywhere in an IPython cell that iterates it.
    Displaying it in a notebook shows the reply as it comes, and waits for its end.
    """

    def __init__(
        self,
        remote: ModelProxy,
        request: Generate,
        hooks: tuple[HookCode, ...],
        *,
        schema: object = None,
        source: object = None,
        deferred: bool = False,
    ) -> None:
        """If it is `deferred`, `request` only stands for the one that its `_submission` is given later."""
        self._source = source  # a cache, which would be freed with its last reference
        self._schema = schema
        self._reply: Reply | None = None  # once it has ended
        self._seed = request.sampling.seed
        self._raw = not isinstance(request.prompt, Conversation)
        self._inbox: Inbox[Response] = Inbox()
        self._read = 0  # items of the inbox that iteration has passed
        self._checked = 0  # for notices
        self._submission = _Submission(remote, self._inbox)
        self._ticket = self._submission.ticket
        weakref.finalize(self, self._submission.cancel).atexit = False
        try:
            if not deferred:
                self._submission.send(request, hooks)
        except BaseException:  # a traceback would keep it running
            self.cancel()
            raise

    def cancel(self) -> None:
        """Stop within one step. `result` then gives the text so far."""
        self._submission.cancel()

    def result(self) -> Reply:
        """Wait for the end, and return the whole reply."""
        with self._cancelled_by_interrupt():
            while not self._inbox.closed:
                self._inbox.wait(timeout=_NOTICE_SECONDS)
                self._warn()
            self._warn()
        self._raise_failure()
        return self._so_far()

    def __next__(self) -> Chunk:
        note_iteration(self)
        while True:
            with self._cancelled_by_interrupt():
                self._inbox.wait(self._read + 1)
            if chunk := self._take(StopIteration):
                return chunk

    async def __anext__(self) -> Chunk:
        note_iteration(self, asyncio.current_task())
        while True:
            with self._cancelled_by_interrupt():
                await self._inbox.wait_async(self._read + 1)
            if chunk := self._take(StopAsyncIteration):
                return chunk

    def __repr__(self) -> str:
        reply = self._so_far()
        state = reply.finish_reason or ("failed" if self._inbox.closed else "running")
        return f"<Stream {state}, {len(reply.tokens)} tokens: {reply.text!r}>"

    def _ipython_display_(self) -> None:
        self._show()

    def _show(self, caption: str = "", notices: Sequence[str] = ()) -> Reply:
        """Like `result`, but shows the reply as it comes. What came before an error stays on show.

        A restart is told of in the display, and not by a warning.
        """
        display = answer_display(Presentation(caption, self._raw, notices, self._schema is not None))
        shown = 0
        try:
            with self._cancelled_by_interrupt():
                while not self._inbox.closed:
                    outputs = self._inbox.items[shown:]
                    shown += len(outputs)
                    display.update(outputs)
                    self._inbox.wait(timeout=_REFRESH_SECONDS)
        except KeyboardInterrupt as interrupt:
            display.finish(interrupt.partial)  # type: ignore[attr-defined]
            raise
        finally:
            self.cancel()
        if late := [item for item in self._inbox.items[shown:] if isinstance(item, Notice)]:
            display.update(late)
        self._checked = len(self._inbox.items)
        display.finish(self._so_far())
        return self.result()

    def _warn(self) -> None:
        for item in self._inbox.items[self._checked :]:
            self._checked += 1
            warn_of(item)

    @property
    def _has_ended(self) -> bool:
        return self._inbox.closed

    @property
    def _is_read(self) -> bool:
        return self._has_ended and self._read >= len(self._inbox.items)

    def _so_far(self, unfinished: FinishReason | None = None) -> Reply:
        if self._reply:
            return self._reply
        has_ended = self._has_ended
        reply = assemble(list(self._inbox.items), self._seed, None if has_ended else unfinished)
        if self._schema is not None and (has_ended or unfinished):
            reply = with_parsed(reply, self._schema)
        if has_ended:
            self._reply = reply
        return reply

    def _take(self, end: type[Exception]) -> Chunk | None:
        """Pass the next item, and return its chunk if it has one."""
        self._warn()
        items, index = self._inbox.items, self._read
        if index >= len(items):
            self._raise_failure()
            raise end
        self._read += 1
        match items[index]:
            case Emitted(text, _, token, _, reasoning, calls) if text or token or reasoning or calls:
                return Chunk(text, [token.id] if token else [], reasoning, list(map(tool_call, calls)))
            case Failure() | Finished():
                last = next((item for item in reversed(items) if isinstance(item, Emitted)), None)
                if last and last.held:  # the ranks were lost before they could release it
                    return Chunk(last.held, [])
        return None

    def _raise_failure(self) -> None:
        if isinstance(failure := self._inbox.items[-1], Failure):
            error = failure.error()
            if isinstance(error, RankError):
                error.partial = self._so_far()
            raise error

    @contextlib.contextmanager
    def _cancelled_by_interrupt(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, asyncio.CancelledError) as interrupt:
            self._interrupted(interrupt)
            raise

    def _interrupted(self, interrupt: BaseException) -> None:
        self.cancel()
        partial = self._so_far(unfinished="cancelled")
        interrupt.partial = partial  # type: ignore[attr-defined]
        if partial.text:
            interrupt.add_note(f"The reply so far, which is also this exception's .partial: {partial.text!r}")


class _Replying(Protocol):
    def result(self) -> Reply: ...

    def _interrupted(self, interrupt: BaseException) -> None: ...


def awaited(start: Callable[[], _Replying], seed: int | None) -> Reply:
    """The result of the stream that `start` gives. Wherever an interrupt lands, it has a `partial`."""
    stream = None
    try:
        stream = start()
        return stream.result()
    except KeyboardInterrupt as interrupt:
        if stream is None:
            interrupt.partial = assemble([], seed or 0, "cancelled")  # type: ignore[attr-defined]
        elif not hasattr(interrupt, "partial"):
            stream._interrupted(interrupt)
        raise
