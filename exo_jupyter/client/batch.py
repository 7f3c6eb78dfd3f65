"""Runs many requests as one piece of work, with only as many submitted as keep the ranks busy."""

import contextlib
import itertools
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from exo_jupyter.client.presenter import presenter
from exo_jupyter.client.rpc.connection import Call, warn_of
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.config.validation import prompt_of
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import QUEUE_FULL, REQUEST_CANCELLED, ExoError, Failure, RequestError
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.requests import Notice, Prompt, Work
from exo_jupyter.protocol.messages.client import BeginMap, Response, Submit
from exo_jupyter.protocol.status import new_ticket

Result = TypeVar("Result", covariant=True)

_SUBMITTED = 64  # twice as many as run at once
_WAITING_BYTES = 2**28  # of results that wait for earlier ones
_POLL_SECONDS = 0.05


class BatchedCall(Protocol[Result]):
    """One request of a batch, which makes its result from the parts that come back.

    After the loss of a rank it may get some parts again. Without `work`, it has its result already.
    """

    @property
    def work(self) -> Work | None: ...

    @property
    def hooks(self) -> Sequence[HookCode]: ...

    def collect(self, part: Response) -> None: ...

    def result(self) -> Result: ...


def check_not_table(noun: str, given: object) -> None:
    """Iterating over a data frame gives its columns, or their names, and not its rows."""
    if hasattr(given, "columns"):
        raise RequestError(
            f'{noun} is a whole {type(given).__name__}. Pass the column that has them, such as table["text"].'
        )


def numbered_prompt(noun: str, number: int, given: object) -> Prompt:
    """One of many prompts, checked. A refusal says which it was."""
    try:
        return prompt_of(given)
    except RequestError as error:
        raise RequestError(f"{noun}[{number}] is refused. {error}") from None


class Batch:
    """Requests that have one progress bar and one row in the sidebar, and are cancelled together.

    Attributes:
        noun: The argument that holds their inputs, such as "prompts".
        total: How many inputs there are, if that is known.
        first: How many an earlier batch has done. Unless they are numbered, those that run follow these.
        done: How many of them all are finished.
        tokens: Of those that this batch has finished.
    """

    def __init__(self, model: ModelProxy, noun: str, total: int | None, first: int = 0) -> None:
        self.noun, self.total, self.first = noun, total, first
        self.done, self.tokens = first, 0
        self.redraw: Callable[[], None] = lambda: None
        self._model = model
        self._ticket = new_ticket()
        self._notices: set[Notice] = set()
        self._windows: list[_Window[Any]] = []

    @contextlib.contextmanager
    def running(self, progress: object) -> Iterator[None]:
        """Results are read within this block. However it ends, no request outlasts it."""
        is_shown = Checks(RequestError).flag("progress", progress)
        whole = BeginMap(self._model.target, self._ticket, max(0, (self.total or 0) - self.first))
        row = self._model.connection.start(whole, lambda *_: None)  # its requests would fail as it does
        try:
            with presenter().showing_batch(self) if is_shown else contextlib.nullcontext():
                yield
        finally:
            for window in self._windows:
                window.cancel()
            row.cancel()

    def as_finished(
        self, numbers: Iterable[int], calls: Iterable[BatchedCall[Result]]
    ) -> Iterator[tuple[int, Result | ExoError]]:
        """Each call's number and its result or error, as soon as it has one."""
        self._windows.append(window := _Window(self, numbers, calls, lambda _: 0, is_ordered=False))
        return iter(window)

    def in_order(
        self, calls: Iterable[BatchedCall[Result]], nbytes: Callable[[Any], int] = lambda _: 0
    ) -> Iterator[Result]:
        """The results, in bounded memory if `nbytes` tells the size of a call's.

        A failure is raised in its turn, and so is one of `calls` itself: all before it are delivered.
        """
        self._windows.append(
            window := _Window(self, itertools.count(self.first), calls, nbytes, is_ordered=True)
        )
        for _, result in window:
            if isinstance(result, ExoError):
                raise result
            yield result

    def count(self, tokens: int) -> None:
        """Note that one more input is finished."""
        self.done += 1
        self.tokens += tokens

    def warn(self, notice: Notice) -> None:
        """Every request is told of a restart, and one warning will do."""
        if notice not in self._notices:
            self._notices.add(notice)
            warn_of(notice)

    def submit(self, call: BatchedCall[Any], receive: Callable[[Response, bool], None]) -> Call:
        assert call.work
        question = Submit(self._model.target, call.work, tuple(call.hooks), self._ticket)
        return self._model.connection.start(question, receive)


class _Window(Generic[Result]):
    """The calls that have been taken from a source, and whose results have not been handed out yet."""

    def __init__(
        self,
        batch: Batch,
        numbers: Iterable[int],
        source: Iterable[BatchedCall[Result]],
        nbytes: Callable[[Any], int],
        *,
        is_ordered: bool,
    ) -> None:
        self._batch, self._nbytes, self._is_ordered = batch, nbytes, is_ordered
        self._source: Iterator[BatchedCall[Result]] | None = iter(source)  # None once it has ended
        self._numbers = iter(numbers)
        self._most = _SUBMITTED
        self._answers: queue.SimpleQueue[tuple[int, Response, bool]] = queue.SimpleQueue()
        # All by number. A call is refused, submitted or ended.
        self._calls: dict[int, BatchedCall[Result]] = {}
        self._refused: deque[int] = deque()
        self._submitted: dict[int, Call] = {}
        self._ended: dict[int, Exception | None] = {}

    def __iter__(self) -> Iterator[tuple[int, Result | ExoError]]:
        while self._source or self._calls or self._ended:
            # One at a time, so that a slow source holds up no result.
            has_added = self._add()
            self._receive(wait=not has_added and self._due() is None)
            if (number := self._due()) is not None:
                error, call = self._ended.pop(number), self._calls.pop(number, None)
                if call and not error:
                    yield number, call.result()
                elif call and isinstance(error, ExoError):
                    yield number, error
                elif error:  # of the source
                    raise error
                del call  # or its arrays would wait for the next result
            self._batch.redraw()

    def cancel(self) -> None:
        for call in self._submitted.values():
            call.cancel()
        self._calls.clear()  # or a traceback would keep their arrays

    def _due(self) -> int | None:
        """The number of a call whose result or failure can be handed out."""
        if self._is_ordered and self._calls:
            return oldest if (oldest := next(iter(self._calls))) in self._ended else None
        return next(iter(self._ended), None)

    def _add(self) -> bool:
        """Submit one more call, if there is one and room for it."""
        if len(self._submitted) >= self._most:
            return False
        if self._refused:
            self._submit(self._refused.popleft())
            return True
        is_full = (
            len(self._calls) >= _SUBMITTED or sum(map(self._nbytes, self._calls.values())) > _WAITING_BYTES
        )
        if is_full or not self._source:
            return False
        number = next(self._numbers, -1)  # they end with the source
        try:
            self._calls[number] = next(self._source)
        except StopIteration:
            self._source = None
        except Exception as error:
            self._source, self._ended[number] = None, error
        else:
            self._submit(number)
        return True

    def _submit(self, number: int) -> None:
        if (call := self._calls[number]).work is None:
            self._ended[number] = None
        else:
            self._submitted[number] = self._batch.submit(
                call, lambda answer, is_last: self._answers.put((number, answer, is_last))
            )

    def _receive(self, *, wait: bool) -> None:
        """Pass the answers that have come to their calls."""
        with contextlib.suppress(queue.Empty):
            for _ in range(self._answers.qsize() + wait):
                self._route(*self._answers.get(block=wait, timeout=_POLL_SECONDS))
                wait = False

    def _route(self, number: int, answer: Response, is_last: bool) -> None:
        if isinstance(answer, Notice):
            self._batch.warn(answer)
        elif isinstance(answer, Failure):
            del self._submitted[number]
            self._fail(number, answer)
        else:
            self._calls[number].collect(answer)
            if is_last:
                del self._submitted[number]
                self._ended[number] = None

    def _fail(self, number: int, failure: Failure) -> None:
        if failure.code == QUEUE_FULL and self._most > 1:  # each has large edits, say
            self._most = max(1, len(self._submitted))
            self._refused.append(number)
            return
        error = self._ended[number] = failure.error()
        if failure.code != REQUEST_CANCELLED:
            error.add_note(f"That was {self._batch.noun}[{number}].")
