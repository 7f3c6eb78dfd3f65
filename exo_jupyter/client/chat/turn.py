"""Takes a question to its answer, through rounds of replies and tool calls.

Whoever waits for a turn moves it on, so tools run where their caller does.
"""

import asyncio
import contextlib
import contextvars
import threading
import warnings
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from exo_jupyter.client.arguments import TurnOptions, generate_request
from exo_jupyter.client.chat import truncation
from exo_jupyter.client.chat.branching import grafted
from exo_jupyter.client.chat.history import Ending, History, Origin, answer_entry
from exo_jupyter.client.interventions.edits import Edit
from exo_jupyter.client.ipython import note_iteration
from exo_jupyter.client.reply import Chunk, Reply
from exo_jupyter.client.stream import Chunks, Stream
from exo_jupyter.client.tools import execute
from exo_jupyter.client.tools.calls import ToolCall, ToolResult
from exo_jupyter.client.tools.execute import not_run
from exo_jupyter.client.tools.functions import Toolbox
from exo_jupyter.display.live.streaming import show_aside
from exo_jupyter.display.markup.elements import alert, stacked
from exo_jupyter.display.views.answer import result_view
from exo_jupyter.protocol.errors import ChatWarning, ExoError, RankError, RequestError

_ENDINGS: dict[str | None, Ending] = {"length": "length", "cancelled": "cancelled", None: "failed"}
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
_BUSY = (
    "This chat is waiting for a tool that cannot end while this call blocks it. "
    "In a tool, use another chat; in a coroutine, let the earlier turn finish first."
)
_calling: contextvars.ContextVar[tuple["Turn", ...]] = contextvars.ContextVar("calling", default=())


@dataclass(eq=False)
class Round:
    """Only facts are stored. What follows from them is worked out when it is read, on any thread."""

    before: History
    origin: Origin
    stream: Stream
    toolbox: Toolbox
    is_last: bool  # the turn has used up its rounds
    notices: list[str]
    stem: Reply | None = None  # the beginning of the answer, which the stream continues
    is_cancelled: bool = False
    interrupted: Reply | None = None  # the ranks may add a token before they hear of an interrupt
    begun: int = 0  # calls
    results: list[ToolResult] = field(default_factory=list)

    @property
    def reply(self) -> Reply:
        if self.interrupted:
            return self.interrupted
        written = self.stream._so_far("cancelled" if self.is_cancelled else None)
        return grafted(self.stem, written) if self.stem else written

    @property
    def has_ended(self) -> bool:
        return self.is_cancelled or self.stream._has_ended

    @property
    def ending(self) -> Ending | None:
        return _ENDINGS.get(self.reply.finish_reason) if self.has_ended else None

    @property
    def due(self) -> list[ToolCall]:
        """The calls that the chat must answer and has not."""
        return self._own[len(self.results) :]

    @property
    def is_unfinished(self) -> bool:
        """Of a round that has ended: whether it leaves work, a call to run or another reply to ask for."""
        calls = self.reply.tool_calls
        if self.ending or self.is_last or not calls:
            return False
        return bool(self.due) or not any(map(self._is_callers, calls))

    @property
    def warnings(self) -> list[str]:
        return self.notices + [_OUT_OF_ROUNDS] * (
            self.is_last and not self.ending and self.has_ended and bool(self.due)
        )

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
        cut.interrupted = (
            cut.reply
        )  # or the stream might end between a look at its text and one at its ending
        return cut.history()

    def cancel(self) -> None:
        self.is_cancelled = True
        self.stream.cancel()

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


if TYPE_CHECKING:
    from exo_jupyter.client.model import Model


class Turn:
    def __init__(
        self, model: "Model", history: History, settings: TurnOptions, stem: Reply | None = None
    ) -> None:
        self.model = model
        self.settings = settings
        self.rounds: list[Round] = []
        self._error: ExoError | None = None  # why a later round could not start
        self._lock = threading.Lock()  # held while it is moved on
        self._mover: int | None = None  # the thread that holds it
        self._begin(history, stem)

    @property
    def is_void(self) -> bool:
        """It failed before the model wrote anything, and so is no part of the conversation."""
        first = self.rounds[0]
        return first.ending == "failed" and not first.stream._so_far().tokens

    @property
    def is_over(self) -> bool:
        last = self.rounds[-1]
        return last.has_ended and (last.is_cancelled or bool(self._error) or not last.is_unfinished)

    def reply(self) -> Reply:
        last = self.rounds[-1]
        if last.is_cancelled and last.is_unfinished:
            return replace(last.reply, finish_reason="cancelled")
        return last.reply

    def cancel(self) -> None:
        """Takes no lock, since the garbage collector may call it."""
        while not self.rounds[-1].is_cancelled:
            self.rounds[-1].cancel()

    def step(self) -> None:
        """Run one call or ask for the next reply, if the last one has ended."""
        if self._mover == threading.get_ident() or self in _calling.get():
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
                (last := self.rounds[-1]).stream._inbox.wait()
                if self.is_over and last is self.rounds[-1]:
                    return
                self.step()

    def raise_failure(self) -> None:
        if self._error:
            raise self._error

    @contextlib.contextmanager
    def cancelled_by_interrupt(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, asyncio.CancelledError) as interrupt:
            self.interrupted(interrupt)
            raise

    def interrupted(self, interrupt: BaseException) -> None:
        last = self.rounds[-1]
        self.cancel()
        last.interrupted = last.reply
        interrupt.partial = self.reply()  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        outer = _calling.set((*_calling.get(), self))
        try:
            self._mover = threading.get_ident()
            yield
        finally:
            self._mover = None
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
            self._begin(last.history())
        except ExoError as error:
            if isinstance(error, RankError):
                error.partial = last.reply
            self._error = error
        if last.is_cancelled:  # meanwhile
            self.cancel()
        return None

    def _begin(self, history: History, stem: Reply | None = None) -> None:
        fitted = history  # a stem follows the very prompt that it was written after
        if not stem and _is_in_event_loop():
            # Counting tokens takes the ranks. While they are away, the loop's other tasks must go on.
            fitting = self._fit_in_background(history)
            while not wait([fitting], _POLL_SECONDS).done:
                if (info := self.model._info()).paused or info.status in ("loading", "restarting"):
                    return self._begin_later(history, fitting)
            fitted = fitting.result()
        elif not stem:
            fitted = truncation.fitted(self.model, history, self.settings)
        stream = self.model._stream(fitted.prompt, self.settings.generation, stem.tokens if stem else ())
        return self._add_round(fitted, stream, _notices(history, fitted), stem)

    def _add_round(self, before: History, stream: Stream, notices: list[str], stem: Reply | None) -> None:
        is_last = len(self.rounds) == self.settings.max_rounds
        origin = origin_of(self.model, before, self.settings)
        self.rounds.append(Round(before, origin, stream, self.settings.toolbox, is_last, notices, stem))

    def _fit_in_background(self, history: History) -> Future[History]:
        fitting: Future[History] = Future()

        def fit() -> None:
            try:
                fitting.set_result(truncation.fitted(self.model, history, self.settings))
            except Exception as error:
                fitting.set_exception(error)

        # In a copy of this context, a warning of the restart stays with this cell.
        threading.Thread(
            target=contextvars.copy_context().run, args=(fit,), name="exo-fit", daemon=True
        ).start()
        return fitting

    def _begin_later(self, history: History, fitting: Future[History]) -> None:
        """The round exists at once, and its request is sent when the prompt is known."""
        options = self.settings.generation
        shortest = replace(history, left_out=max(len(history.starts) - 1, 0))
        stand_in, hooks = generate_request(shortest.prompt, **options)
        stream = Stream(self.model._remote, stand_in, hooks, schema=options.get("schema"), deferred=True)
        self._add_round(history, stream, [], None)
        begun = self.rounds[-1]

        def send(_: object) -> None:
            try:
                fitted = fitting.result()
                request = generate_request(fitted.prompt, **{**options, "seed": stream._seed})
                begun.before, begun.origin = fitted, origin_of(self.model, fitted, self.settings)
                begun.notices += _notices(history, fitted)
                stream._submission.send(*request)
            except Exception as error:  # whatever it is, the stream must end
                stream._submission.refuse(error if isinstance(error, ExoError) else RequestError(repr(error)))

        fitting.add_done_callback(send)


def _is_in_event_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def _notices(history: History, fitted: History) -> list[str]:
    return [truncation.left_out_note(fitted)] if fitted.left_out > history.left_out else []


def origin_of(model: "Model", history: History, settings: TurnOptions) -> Origin:
    """Of an answer to `history`."""
    info, given = model._settled(), settings.generation.get("edits", ())
    edits = (given,) if isinstance(given, Edit) else tuple(given)
    return Origin((info.source, info.revision), history.system, settings.template, edits, history.left_out)


class ChatStream(Chunks):
    """Like a Stream, and cancelled in the same ways, but it goes on through the rounds of tool calls.

    The first reply is generated whether or not it is read. Tools run, and later replies start, while the
    stream is iterated, displayed or asked for its result, and on the thread that does so.
    """

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._round = 0  # that iteration has reached
        self._results = 0  # of that round, which it has passed
        self._told: set[str] = set()
        weakref.finalize(self, turn.cancel).atexit = False

    def cancel(self) -> None:
        """Stop within one step, and start no more tools. The chat keeps what was written."""
        self._turn.cancel()

    def result(self) -> Reply:
        """Wait for the end, and return the turn's last reply. Earlier ones are in `chat.replies`."""
        self._warn()
        self._turn.finish()
        self._warn()
        for each in self._turn.rounds:
            if not each.interrupted:
                each.stream.result()  # tells of a restart, and raises a failure
        self._turn.raise_failure()
        return self._turn.reply()

    def __next__(self) -> Chunk:
        note_iteration(self)
        with self._turn.cancelled_by_interrupt():
            while True:
                self._warn()
                if chunk := next(self._turn.rounds[self._round].stream, None) or self._between(StopIteration):
                    return chunk
                if self._needs_step:
                    self._turn.step()

    async def __anext__(self) -> Chunk:
        note_iteration(self, asyncio.current_task())
        with self._turn.cancelled_by_interrupt():
            while True:
                self._warn()
                stream = self._turn.rounds[self._round].stream
                if chunk := await anext(stream, None) or self._between(StopAsyncIteration):
                    return chunk
                if self._needs_step:
                    await self._turn.step_async()

    def __repr__(self) -> str:
        turn, reply = self._turn, self._turn.reply()
        state = (reply.finish_reason or "failed") if turn.is_over else "running"
        return f"<ChatStream {state}, round {len(turn.rounds)}: {reply.text!r}>"

    def _interrupted(self, interrupt: BaseException) -> None:
        self._turn.interrupted(interrupt)

    def _ipython_display_(self) -> None:
        self._show()

    def _show(self, caption: str = "") -> Reply:
        """Each reply and each result is an output of its own, so what a tool prints lands between them."""
        with self._turn.cancelled_by_interrupt():
            for each in self._turn.rounds:  # it grows
                self._told.update(each.notices)
                each.stream._show(caption, each.notices)
                shown = 0
                while True:
                    is_done = each is not self._turn.rounds[-1] or self._turn.is_over
                    for result in each.outcomes()[shown:]:
                        show_aside(result_view(result.content, result.failed))
                        shown += 1
                    if is_done:
                        break
                    self._turn.step()
        if late := self._untold():
            show_aside(stacked(map(alert, late)))
        return self.result()

    @property
    def _needs_step(self) -> bool:
        """Not while there are chunks to pass, so that a caller who sees a call can cancel before it runs."""
        return self._turn.rounds[-1].stream._is_read and not self._turn.is_over

    def _between(self, end: type[Exception]) -> Chunk | None:
        """After a reply's chunks: its next result, if it has one. Otherwise this moves on, or ends."""
        is_over = self._turn.is_over  # first, since another thread may be moving the turn on
        has_next = self._round + 1 < len(self._turn.rounds)
        if results := self._turn.rounds[self._round].outcomes()[self._results :]:
            self._results += 1
            return Chunk("", [], tool_results=results[:1])
        if has_next:
            self._round, self._results = self._round + 1, 0
        elif is_over:
            self._warn()
            self._turn.raise_failure()
            raise end
        return None

    def _untold(self) -> list[str]:
        untold = [text for each in self._turn.rounds for text in each.warnings if text not in self._told]
        self._told.update(untold)
        return untold

    def _warn(self) -> None:
        for text in self._untold():
            warnings.warn_explicit(text, ChatWarning, "exo_jupyter", 0)
