"""Takes a question to its answer, through rounds of replies and tool calls.

Whoever waits for a turn moves it on, so tools run where their caller does.
"""

import asyncio
import contextlib
import contextvars
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace

import msgspec

from exo_jupyter.client.arguments import TurnOptions
from exo_jupyter.client.chat import truncation
from exo_jupyter.client.chat.branching import grafted
from exo_jupyter.client.chat.history import CutReason, History, Origin, answer_entry
from exo_jupyter.client.ipython import note_iteration
from exo_jupyter.client.reply import Chunk, Reply
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.stream import Chunks, Interruptible, PendingReply
from exo_jupyter.client.tools import execute
from exo_jupyter.client.tools.calls import ToolCall, ToolResult
from exo_jupyter.client.tools.execute import not_run
from exo_jupyter.client.tools.functions import Toolbox
from exo_jupyter.protocol.errors import (
    CONTEXT_LENGTH_EXCEEDED,
    ChatWarning,
    ExoError,
    RankError,
    RequestError,
)

_ENDINGS: dict[str | None, CutReason] = {"length": "length", "cancelled": "cancelled", None: "failed"}
_REASONS = {
    "length": "the reply was cut off at the token limit.",
    "cancelled": "the turn was cancelled.",
    "failed": "the reply failed.",
}
_OUT_OF_ROUNDS = (
    "The model asked for another tool after max_rounds rounds, so the turn has ended without an answer. "
    "chat.send() lets it go on."
)
_UNFINISHED = "The turn was cancelled while this tool was running."
_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 0.05  # that an event loop waits for rank 0, before it asks whether the ranks are away
_BUSY = (
    "This chat is waiting for a tool that cannot end while this call blocks it. "
    "In a tool, use another chat; in a coroutine, let the earlier turn finish first."
)
_calling: contextvars.ContextVar[tuple["Turn", ...]] = contextvars.ContextVar("calling", default=())


@dataclass(eq=False)
class Round:
    """One reply within a turn, and the results of its tool calls.

    Only facts are stored. What follows from them is worked out when it is read, on any thread.
    """

    before: History
    origin: Origin
    pending: PendingReply
    toolbox: Toolbox
    is_last: bool  # the turn has used up its rounds
    stem: Reply | None = None  # the beginning of the answer, which the ranks continue
    notices: list[str] = field(default_factory=list)
    is_cancelled: bool = False
    interrupted: Reply | None = None  # the ranks may add a token before they hear of an interrupt
    begun: int = 0  # calls
    results: list[ToolResult] = field(default_factory=list)

    @property
    def reply(self) -> Reply:
        if self.interrupted:
            return self.interrupted
        written = self.pending.so_far("cancelled" if self.is_cancelled else None)
        return grafted(self.stem, written) if self.stem else written

    @property
    def has_ended(self) -> bool:
        return self.is_cancelled or self.pending.has_ended

    @property
    def ending(self) -> CutReason | None:
        return _ENDINGS.get(self.reply.finish_reason) if self.has_ended else None

    @property
    def due(self) -> list[ToolCall]:
        """The calls that the chat must answer and has not."""
        return self._own[len(self.results) :]

    @property
    def is_unfinished(self) -> bool:
        """Whether a round that has ended leaves work: a call to run, or another reply to ask for."""
        calls = self.reply.tool_calls
        if self.ending or self.is_last or not calls:
            return False
        return bool(self.due) or not any(map(self._is_callers, calls))

    @property
    def warnings(self) -> list[str]:
        is_out_of_rounds = self.is_last and not self.ending and self.has_ended and self.due
        return [*self.notices, _OUT_OF_ROUNDS] if is_out_of_rounds else list(self.notices)

    def outcomes(self) -> list[ToolResult]:
        """The results so far, and one for each call that will never have any."""
        known = list(self.results)
        if not self.has_ended or not (reason := self._why_not()):
            return known
        calls = self._own
        known += [ToolResult(call, _UNFINISHED, True) for call in calls[len(known) : self.begun]]
        return known + [not_run(call, reason) for call in calls[len(known) :]]

    def history(self) -> History:
        outcomes = self.outcomes()  # first: the reply then has every call that they answer
        return self.before.plus(answer_entry(self.reply, self.ending, self.origin)).with_results(outcomes)

    def cut_short(self) -> History:
        """What `history` would be if it were cancelled now. It goes on."""
        cut = replace(self, is_cancelled=True, results=list(self.results))
        cut.interrupted = cut.reply  # or it might end between a look at its text and one at its ending
        return cut.history()

    def cancel(self) -> None:
        self.is_cancelled = True
        self.pending.cancel()

    @property
    def _own(self) -> list[ToolCall]:
        return [call for call in self.reply.tool_calls if self.ending or not self._is_callers(call)]

    def _why_not(self) -> str | None:
        if ending := self.ending or ("cancelled" if self.is_cancelled and not self.is_last else None):
            return _REASONS[ending]
        return "this turn has used up its rounds of tool calls." if self.is_last else None

    def _is_callers(self, call: ToolCall) -> bool:
        """Whether the tool came as a schema, so that only the caller can give its result."""
        return not call.error and call.name in self.toolbox.names and call.name not in self.toolbox.functions


class Turn(Interruptible):
    """A question's rounds, each a reply and its tool calls, up to the answer. It is behind a `ChatStream`."""

    def __init__(self, model: ModelProxy, settings: TurnOptions) -> None:
        self.model = model
        self.settings = settings
        self.rounds: list[Round] = []
        self.mover: int | None = None  # the thread that holds the lock
        self.told: set[str] = set()  # the warnings that its stream has given or shown
        self._error: ExoError | None = None  # why a later round could not start
        self._wants_pause = False
        self._lock = threading.Lock()  # held while it is moved on

    def begin(self, history: History, stem: Reply | None = None) -> None:
        """Start a round that answers `history`. If that is refused, it raises, and adds no round."""
        settings, (request, hooks) = self.settings, self.settings.request()
        if stem:  # it follows the very prompt that it was written after
            prompt = settings.prompt(history.prompt)
            rest = request.max_tokens and request.max_tokens - len(stem.tokens)
            request = msgspec.structs.replace(
                request, prompt=prompt, begun=tuple(stem.tokens), max_tokens=rest
            )
        pending = PendingReply(self.model, request, hooks, settings.generation.get("schema"))
        origin, is_last = origin_of(self.model, history, settings), len(self.rounds) == settings.max_rounds
        begun = Round(history, origin, pending, settings.toolbox, is_last, stem)
        pending.set_paused(was_paused := self._wants_pause)
        try:
            if stem:
                pending.send()
            elif _is_in_event_loop():
                self._submit_in_background(begun)
            else:
                self._submit(begun)
            self.rounds.append(begun)
            if self._wants_pause != was_paused:  # meanwhile
                pending.set_paused(self._wants_pause)
        except BaseException:  # a traceback would keep it running
            pending.cancel()
            raise

    @property
    def is_void(self) -> bool:
        """Whether it failed before the model wrote anything, and so is no part of the conversation."""
        first = self.rounds[0]
        return first.ending == "failed" and not first.pending.so_far().tokens

    @property
    def is_over(self) -> bool:
        last = self.rounds[-1]
        return last.has_ended and (last.is_cancelled or bool(self._error) or not last.is_unfinished)

    @property
    def is_paused(self) -> bool:
        return self._wants_pause and not self.is_over

    def set_paused(self, paused: bool) -> None:
        """Pause or resume the last round, and all that follow."""
        self._wants_pause = paused
        self.rounds[-1].pending.set_paused(paused)

    def reply(self) -> Reply:
        """The last round's reply, with the preemptions and guesses of all rounds."""
        *earlier, last = self.rounds
        reply = last.reply
        for name in ("preemptions", "drafted", "accepted"):
            if more := sum(getattr(each.reply.stats, name) for each in earlier):
                reply = replace(
                    reply, stats=replace(reply.stats, **{name: getattr(reply.stats, name) + more})
                )
        return (
            replace(reply, finish_reason="cancelled") if last.is_cancelled and last.is_unfinished else reply
        )

    def cancel(self) -> None:
        """Stop the last round, and so the turn. It takes no lock, since the garbage collector may call it."""
        while self.rounds and not self.rounds[-1].is_cancelled:
            self.rounds[-1].cancel()

    def step(self) -> None:
        """Run one call or ask for the next reply, if the last one has ended."""
        if self.mover == threading.get_ident() or self in _calling.get():
            raise RequestError(_BUSY)
        with self._lock, self._moving():
            if last := self._ready():
                last.results.append(execute.run(last.toolbox, last.due[0]))

    async def step_async(self) -> None:
        if self in _calling.get():
            raise RequestError(_BUSY)
        while not self._lock.acquire(blocking=False):  # noqa: ASYNC110 (its holder may be another thread)
            await asyncio.sleep(_POLL_SECONDS)
        try:
            with self._moving():
                if last := self._ready():
                    last.results.append(await execute.run_async(last.toolbox, last.due[0]))
        finally:
            self._lock.release()

    def finish(self) -> None:
        """Move it to its end. A failure is for whoever holds its stream."""
        with self.cancelled_by_interrupt():
            while not self.rounds[-1].interrupted:
                (last := self.rounds[-1]).pending.inbox.wait()
                if self.is_over and last is self.rounds[-1]:
                    return
                self.step()

    def untold(self) -> list[str]:
        """The warnings that are not in `told`, which they then join."""
        untold = [text for each in self.rounds for text in each.warnings if text not in self.told]
        self.told.update(untold)
        return untold

    def raise_failure(self) -> None:
        if self._error:
            raise self._error

    def interrupted(self, interrupt: BaseException) -> None:
        last = self.rounds[-1]
        self.cancel()
        last.interrupted = last.reply
        interrupt.partial = self.reply()  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        outer = _calling.set((*_calling.get(), self))
        try:
            self.mover = threading.get_ident()
            yield
        finally:
            self.mover = None
            _calling.reset(outer)

    def _ready(self) -> Round | None:
        """The round whose next call is to be run now. If none is due, this asks for the next reply."""
        last = self.rounds[-1]
        if not last.has_ended or self.is_over:
            return None
        if last.due:
            last.begun += 1
            return last
        try:
            self.begin(last.history())
        except ExoError as error:
            if isinstance(error, RankError):
                error.partial = last.reply
            self._error = error
        if last.is_cancelled:  # meanwhile
            self.cancel()
        return None

    def _submit(self, begun: Round) -> None:
        """Have rank 0 accept the round's prompt. That takes one request, unless further turns must go."""
        history = begun.before
        fitted = begun.before = truncation.unchanged(self.model, history, self.settings)
        can_drop = self.settings.may_drop and fitted.left_out < len(fitted.starts) - 1
        try:
            begun.pending.offer(self.settings.prompt(fitted.prompt), leave_room=can_drop)
            is_too_long = False
        except RequestError as error:
            is_too_long = error.code == CONTEXT_LENGTH_EXCEEDED or not truncation.can_travel(fitted.prompt)
            if not is_too_long:
                raise
        if is_too_long:  # outside the handler, so that no traceback shows the first refusal
            fitted = begun.before = truncation.fitted(self.model, history, self.settings)
            if fitted.left_out > history.left_out:
                begun.notices.append(truncation.left_out_note(fitted))
            begun.pending.offer(self.settings.prompt(fitted.prompt))
        begun.origin = origin_of(self.model, fitted, self.settings)

    def _submit_in_background(self, begun: Round) -> None:
        """Like `_submit`, but while the ranks are away it returns, so that the loop's other tasks go on.

        A refusal then ends the round's reply instead.
        """
        submitted: Future[None] = Future()

        def submit() -> None:
            try:
                self._submit(begun)
                submitted.set_result(None)
            except Exception as error:  # whatever it is, the reply must end
                submitted.set_exception(error)
                begun.pending.refuse(error if isinstance(error, ExoError) else RequestError(repr(error)))

        # In a copy of this context, a warning of the restart stays with this cell.
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(submit,), name="exo-submit", daemon=True).start()
        while not wait([submitted], _PATIENCE_SECONDS).done:
            if (info := self.model.info()).paused or info.status in ("loading", "restarting"):
                return
        submitted.result()


def _is_in_event_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def origin_of(model: ModelProxy, history: History, settings: TurnOptions) -> Origin:
    """The origin that an answer to `history` has."""
    info = model.settled()
    digest = adapter.digest if (adapter := info.adapter(settings.adapter)) else ""
    return Origin(
        info.identity, history.system, settings, history.left_out, info.source, info.revision, digest
    )


class ChatStream(Chunks[Turn]):
    """Like a Stream, and paused and cancelled alike, but it goes on through the rounds of tool calls.

    The first reply is generated whether or not it is read. Tools run, and later replies start, while the
    stream is iterated, displayed or asked for its result, and on the thread that does so.
    """

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._round = 0  # that iteration has reached
        self._results = 0  # of that round, which it has passed

    def result(self) -> Reply:
        """Wait for the end, also through a pause, and return the last reply. `chat.replies` has them all."""
        self._warn()
        self._inner.finish()
        self._warn()
        for each in self._inner.rounds:
            if not each.interrupted:
                each.pending.result()  # tells of a restart, and raises a failure
        self._inner.raise_failure()
        return self._inner.reply()

    def __next__(self) -> Chunk:
        note_iteration(self)
        with self._inner.cancelled_by_interrupt():
            while True:
                self._warn()
                pending = self._inner.rounds[self._round].pending
                if chunk := next(pending, None) or self._between(StopIteration):
                    return chunk
                if self._needs_step:
                    self._inner.step()

    async def __anext__(self) -> Chunk:
        note_iteration(self, asyncio.current_task())
        with self._inner.cancelled_by_interrupt():
            while True:
                self._warn()
                pending = self._inner.rounds[self._round].pending
                if chunk := await anext(pending, None) or self._between(StopAsyncIteration):
                    return chunk
                if self._needs_step:
                    await self._inner.step_async()

    def __repr__(self) -> str:
        turn, reply = self._inner, self._inner.reply()
        going = "paused" if self.paused else "running"
        state = (reply.finish_reason or "failed") if turn.is_over else going
        return f"<ChatStream {state}, round {len(turn.rounds)}: {reply.text!r}>"

    @property
    def _needs_step(self) -> bool:
        """Whether to move the turn on. Chunks go first, so that a caller can cancel a call before it runs."""
        return self._inner.rounds[-1].pending.is_read and not self._inner.is_over

    def _between(self, end: type[Exception]) -> Chunk | None:
        """After a reply's chunks: its next result, if it has one. Otherwise this moves on, or ends."""
        is_over = self._inner.is_over  # first, since another thread may be moving the turn on
        has_next = self._round + 1 < len(self._inner.rounds)
        if results := self._inner.rounds[self._round].outcomes()[self._results :]:
            self._results += 1
            return Chunk("", [], tool_results=results[:1])
        if has_next:
            self._round, self._results = self._round + 1, 0
        elif is_over:
            self._warn()
            self._inner.raise_failure()
            raise end
        return None

    def _warn(self) -> None:
        for text in self._inner.untold():
            warnings.warn_explicit(text, ChatWarning, "exo_jupyter", 0)
