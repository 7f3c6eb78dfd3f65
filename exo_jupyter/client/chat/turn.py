"""A question's way to its answer, through rounds of tool calls.

Whoever waits for a turn moves it on, so tools run where their caller does.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING

from exo_jupyter.client.arguments import generate_request
from exo_jupyter.client.chat import truncation
from exo_jupyter.client.chat.history import History, Origin
from exo_jupyter.client.chat.round import Round
from exo_jupyter.client.chat.turn_options import TurnOptions
from exo_jupyter.client.interventions.edits import Edit
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.stream import Stream
from exo_jupyter.client.tools import execute
from exo_jupyter.protocol.errors import ExoError, RankError, RequestError

if TYPE_CHECKING:
    from exo_jupyter.client.model import Model

_POLL_SECONDS = 0.02
_BUSY = (
    "This chat is waiting for a tool that cannot end while this call blocks it. "
    "In a tool, use another chat; in a coroutine, let the earlier turn finish first."
)

_calling: contextvars.ContextVar[tuple["Turn", ...]] = contextvars.ContextVar("calling", default=())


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
