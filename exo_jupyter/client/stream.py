"""Follows a reply while the ranks generate it: sends its request, and hands out what comes back."""

import abc
import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

from msgspec.structs import replace

from exo_jupyter.client.facade import Facade, inner
from exo_jupyter.client.ipython import note_iteration
from exo_jupyter.client.presenter import presenter
from exo_jupyter.client.reply import Chunk, Reply, assemble, with_parsed
from exo_jupyter.client.reply_record import with_record
from exo_jupyter.client.reply_trace import with_captures
from exo_jupyter.client.rpc.connection import Call, Receiver, warn_of
from exo_jupyter.client.rpc.inbox import Inbox
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.tools.calls import tool_call
from exo_jupyter.protocol.errors import ExoError, Failure, RankError
from exo_jupyter.protocol.llm.held_text import HeldText
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.requests import (
    Accepted,
    Conversation,
    Emitted,
    Finished,
    FinishReason,
    Generate,
    Prompt,
)
from exo_jupyter.protocol.messages.client import Response, Submit
from exo_jupyter.protocol.status import new_ticket

_NOTICE_SECONDS = 0.1  # how soon a caller who waits for the whole reply is warned of a restart


class Interruptible(abc.ABC):
    """Work that can be paused, and that an interrupt cancels, leaving the reply so far in its `partial`."""

    @property
    @abc.abstractmethod
    def is_paused(self) -> bool: ...

    @abc.abstractmethod
    def set_paused(self, paused: bool) -> None: ...

    @abc.abstractmethod
    def cancel(self) -> None: ...

    @abc.abstractmethod
    def interrupted(self, interrupt: BaseException) -> None: ...

    @contextlib.contextmanager
    def cancelled_by_interrupt(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, asyncio.CancelledError) as interrupt:
            self.interrupted(interrupt)
            raise


class PendingReply(Interruptible):
    """One request to generate, and its outputs so far. It is behind a `Stream`, and each round of a chat.

    It can be paused or cancelled before it is sent. It takes no lock, since finalisers cancel it.
    """

    def __init__(
        self,
        model: ModelProxy,
        request: Generate,
        hooks: tuple[HookCode, ...],
        schema: object,
    ) -> None:
        self.schema = schema
        self.is_raw = not isinstance(request.prompt, Conversation)
        # It lets a widget stop it through the server, while the kernel is busy.
        self.ticket = new_ticket()
        self.inbox: Inbox[Response] = Inbox()
        self._model, self._request, self._hooks = model, request, hooks
        self._unclaimed = [True]  # whoever pops it must see to it that the inbox closes
        self._is_cancelled = False
        self._wants_pause = False
        self._calls: list[Call] = []
        self._reply: Reply | None = None  # once it has ended
        self._read = 0  # items of the inbox that iteration has passed
        self._checked = 0  # for notices

    @property
    def has_ended(self) -> bool:
        return self.inbox.closed

    @property
    def is_read(self) -> bool:
        return self.has_ended and self._read >= len(self.inbox.items)

    @property
    def is_paused(self) -> bool:
        """Whether it will not end until it is resumed or cancelled."""
        return self._wants_pause and not (self._is_cancelled or self.has_ended)

    def set_paused(self, paused: bool) -> None:
        self._wants_pause = paused
        self._tell_of_pause(told=None)

    def send(self) -> None:
        self._start(self._request, self._receive)

    def offer(self, prompt: Prompt, *, leave_room: bool = False) -> None:
        """Send the request with this prompt, and wait until rank 0 has accepted it or it is cancelled.

        A refusal is raised, and leaves it unsent, so that another prompt can be offered.
        """
        verdict: Inbox[Response] = Inbox()

        def receive(response: Response, last: bool) -> None:
            if verdict.closed or isinstance(response, Finished):
                self._receive(response, last)
            elif isinstance(response, Failure):
                self._unclaimed.append(True)
            if not verdict.closed:
                verdict.put(response, last or isinstance(response, Accepted))

        self._request = replace(self._request, prompt=prompt)
        if self._start(replace(self._request, confirm=True, leave_room=leave_room), receive):
            for response in verdict.follow():
                warn_of(response)
                if isinstance(response, Failure):
                    raise response.error()

    def refuse(self, error: ExoError) -> None:
        """End it with `error`, unless it has been sent."""
        if self._claim():
            self.inbox.put(Failure.of(error), True)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._claim():
            self.inbox.put(Finished("cancelled"), True)
        for call in self._calls:
            call.cancel()

    def result(self) -> Reply:
        with self.cancelled_by_interrupt():
            while not self.has_ended:
                self.inbox.wait(timeout=_NOTICE_SECONDS)
                self._warn()
            self._warn()
        self.raise_failure()
        return self.so_far()

    def __next__(self) -> Chunk:
        while True:
            with self.cancelled_by_interrupt():
                self.inbox.wait(self._read + 1)
            if chunk := self._take(StopIteration):
                return chunk

    async def __anext__(self) -> Chunk:
        while True:
            with self.cancelled_by_interrupt():
                await self.inbox.wait_async(self._read + 1)
            if chunk := self._take(StopAsyncIteration):
                return chunk

    def mute_notices(self) -> None:
        """Give no warning of the restarts so far, which a display has told of."""
        self._checked = len(self.inbox.items)

    def so_far(self, unfinished: FinishReason | None = None) -> Reply:
        """The reply as it stands. `unfinished` is its reason if it has not ended."""
        if self._reply:
            return self._reply
        has_ended = self.has_ended
        outputs, request = list(self.inbox.items), self._request
        reply = assemble(outputs, request.sampling.seed, None if has_ended else unfinished)
        reply = with_record(reply, outputs, request, self._hooks, self.schema)
        if (request.capture or request.edits) and (has_ended or unfinished):
            reply = with_captures(reply, outputs, self._model, request, self._hooks)
        if self.schema is not None and (has_ended or unfinished):
            reply = with_parsed(reply, self.schema)
        if has_ended:
            self._reply = reply
        return reply

    def raise_failure(self) -> None:
        if isinstance(failure := self.inbox.items[-1], Failure):
            error = failure.error()
            if isinstance(error, RankError):
                error.partial = self.so_far()
            raise error

    def interrupted(self, interrupt: BaseException) -> None:
        self.cancel()
        partial = self.so_far(unfinished="cancelled")
        interrupt.partial = partial  # type: ignore[attr-defined]
        if partial.text:
            interrupt.add_note(f"The reply so far, which is also this exception's .partial: {partial.text!r}")

    def _warn(self) -> None:
        for item in self.inbox.items[self._checked :]:
            self._checked += 1
            warn_of(item)

    def _take(self, end: type[Exception]) -> Chunk | None:
        """Pass the next item, and return its chunk if it has one."""
        self._warn()
        items, index = self.inbox.items, self._read
        if index >= len(items):
            self.raise_failure()
            raise end
        self._read += 1
        match items[index]:
            case Emitted(text, _, token, _, reasoning, calls) if text or token or reasoning or calls:
                return Chunk(text, [token.id] if token else [], reasoning, list(map(tool_call, calls)))
        return None

    def _start(self, request: Generate, receiver: Receiver) -> bool:
        if is_ours := self._claim():
            submit = Submit(self._model.target, request, self._hooks, self.ticket, self._wants_pause)
            self._calls.append(self._model.connection.start(submit, receiver))
            self._tell_of_pause(told=submit.paused)
            if self._is_cancelled:  # meanwhile
                self.cancel()
        return is_ours

    def _tell_of_pause(self, told: bool | None) -> None:
        while told != self._wants_pause:  # another thread may change it meanwhile
            told = self._wants_pause
            for call in self._calls:
                call.set_paused(told)

    def _receive(self, response: Response, last: bool) -> None:
        if isinstance(response, Failure):  # a Manager that is gone could not release the held text
            for rest in HeldText(self.inbox.items).release():
                self.inbox.put(rest, False)
        self.inbox.put(response, last)

    def _claim(self) -> bool:
        with contextlib.suppress(IndexError):
            return self._unclaimed.pop()
        return False


Source = TypeVar("Source", bound=Interruptible)


class Chunks(Facade[Source], abc.ABC):
    """What the streams of a model and of a chat have in common."""

    def __init__(self, source: Source) -> None:
        self._inner = source
        weakref.finalize(self, source.cancel).atexit = False

    def cancel(self) -> None:
        """Stop within one step. `result` then gives the text so far; a chat keeps it, and starts no tool."""
        self._inner.cancel()

    def pause(self) -> None:
        """Stop generating until `resume`, which goes on to the same reply. Tokens under way still arrive.

        Meanwhile `result`, iteration and a display wait, until another thread or task resumes or cancels it.
        """
        self._inner.set_paused(True)

    def resume(self) -> None:
        """Go on after `pause`."""
        self._inner.set_paused(False)

    @property
    def paused(self) -> bool:
        """Whether `pause` holds it. False once it has ended or is cancelled."""
        return self._inner.is_paused

    @abc.abstractmethod
    def result(self) -> Reply: ...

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

    def _ipython_display_(self) -> None:
        presenter().show_stream(self)


class Stream(Chunks[PendingReply]):
    """Yields chunks to `for` or `async for`. It runs whether or not it is read, unless it is paused.

    Leaving a `with` block, an interrupt while waiting, or dropping the last reference cancels it. So does an
    interrupt anywhere in an IPython cell that iterates it.
    Displaying it in a notebook shows the reply as it comes, and waits for its end.
    """

    def __init__(
        self,
        model: ModelProxy,
        request: Generate,
        hooks: tuple[HookCode, ...],
        schema: object,
        cache: object = None,
    ) -> None:
        super().__init__(PendingReply(model, request, hooks, schema))
        self._cache = cache  # it would be freed with its last reference
        try:
            self._inner.send()
        except BaseException:  # a traceback would keep it running
            self.cancel()
            raise

    def result(self) -> Reply:
        """Wait for the end, also through a pause, and return the whole reply."""
        return self._inner.result()

    def __next__(self) -> Chunk:
        note_iteration(self)
        return next(self._inner)

    async def __anext__(self) -> Chunk:
        note_iteration(self, asyncio.current_task())
        return await anext(self._inner)

    def __repr__(self) -> str:
        reply = self._inner.so_far()
        going = "paused" if self.paused else "running"
        state = reply.finish_reason or ("failed" if self._inner.has_ended else going)
        return f"<Stream {state}, {len(reply.tokens)} tokens: {reply.text!r}>"


def awaited(start: Callable[[], Chunks[Source]], seed: int | None) -> Reply:
    """The result of the stream that `start` gives. Wherever an interrupt lands, it has a `partial`."""
    stream = None
    try:
        stream = start()
        return stream.result()
    except KeyboardInterrupt as interrupt:
        if stream is None:
            interrupt.partial = assemble([], seed or 0, "cancelled")  # type: ignore[attr-defined]
        elif not hasattr(interrupt, "partial"):
            inner(stream).interrupted(interrupt)
        raise
