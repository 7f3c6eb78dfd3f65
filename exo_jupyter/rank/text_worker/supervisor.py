"""Rank 0's side of the text worker: it hands out jobs, and replaces a worker that crashes or hangs."""

import itertools
import math
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import zmq

from exo_jupyter.protocol.errors import LoadError, RequestError, cause_of
from exo_jupyter.rank.runtime.futures import Failed, Future, Request
from exo_jupyter.rank.runtime.vitals import resident_bytes
from exo_jupyter.rank.text_worker.messages import Answer, Forget, Job, Load, Loaded, Mask, Match, Submit
from exo_jupyter.rank.text_worker.process import Spawn, WorkerProcess

Value = TypeVar("Value")

JOB_SECONDS = 60.0
JOB_BYTES = 2**31  # that all jobs together may add to a worker
JOBS_PER_CLIENT = 4
_RELOAD_SECONDS = 120.0
_ALONE_SECONDS = 1.0  # that a suspect has the worker to itself; after a second loss, all that it takes
_CHECK_SECONDS = 0.05  # between looks at the limits
_AWAY_SECONDS = 1.0  # the most that counts against a job of the time between two looks


@dataclass(eq=False)
class _Pending:
    request: Request
    job: Callable[[], Job]  # made anew for each worker
    is_mask: bool  # a stream waits for it, so it is not counted against its client
    answer: Future[msgspec.Raw] = field(default_factory=Future)
    losses: int = 0  # of workers that had it
    sent: float = 0.0

    @property
    def is_wanted(self) -> bool:
        return self.answer.outcome is None and not self.request.ended  # a cancel settles the answer


class TextWorker:
    """Runs requests' jobs in the worker. The event loop calls `advance`, and nothing else here does any work.

    When a worker is lost, its jobs are tried again one at a time, so only the culprit fails.

    Attributes:
        generation: Counts the workers. A matcher is lost with the worker that made it.
    """

    def __init__(self, load: Load, spawn: Spawn, seconds: float = JOB_SECONDS) -> None:
        self.load, self._spawn, self._seconds = load, spawn, min(seconds, JOB_SECONDS)
        self._numbers = itertools.count(1)
        self._queues: dict[int, deque[_Pending]] = {}  # by client
        self._masks: deque[_Pending] = deque()
        self._suspects: deque[_Pending] = deque()
        self._running: dict[int, _Pending] = {}
        self._forgotten: deque[int] = deque()  # matchers
        self._turns: list[Future[None]] = []
        self._process: WorkerProcess | None = None
        self._first: Answer | None = None
        self._is_ready = False
        self._has_news = False  # jobs have come since `advance`
        self._base_bytes = 0
        self._started = self._checked = 0.0
        self.generation = 0
        self._start()

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.child.pid if process else None

    def check_load(self) -> None:
        """Raise LoadError if the first worker has failed to load the tokenizer."""
        assert self._process
        try:
            self._first = self._first or next(self._process.exchange(), None)
        except EOFError:
            raise LoadError(
                f"The process that loads the tokenizer in {self.load.folder} has crashed. The model's log "
                "may say why. Copy the model's tokenizer files there again, or free some memory."
            ) from None
        if self._first and self._first.failure:
            raise LoadError(self._first.failure.message)

    def wait_until_loaded(self) -> Loaded:
        while not self._first:
            zmq.zmq_poll(self.sockets, 1000)
            self.check_load()
        first, self._first = self._first, None
        self._note_ready()
        return msgspec.msgpack.decode(first.value, type=Loaded)

    async def run(self, request: Request, job: Job, kind: type[Value]) -> Value:
        return msgspec.msgpack.decode(await request.wait(self.submit(request, lambda: job)), type=kind)

    def submit(
        self, request: Request, job: Callable[[], Job], *, is_mask: bool = False
    ) -> Future[msgspec.Raw]:
        """Queue a job, which is made when it is sent: it may depend on which worker gets it."""
        pending = _Pending(request, job, is_mask)
        (self._masks if is_mask else self._queues.setdefault(request.client, deque())).append(pending)
        self._has_news = True
        return pending.answer

    async def give_way(self, request: Request) -> None:
        """Let the event loop go round once, for long work that has to be done on rank 0."""
        self._turns.append(Future())
        await request.wait(self._turns[-1])

    def name_matcher(self, owner: object) -> int:
        """A number for a matcher, which the worker forgets once nothing refers to `owner`."""
        number = next(self._numbers)
        weakref.finalize(owner, self._forgotten.append, number)
        return number

    @property
    def sockets(self) -> list[tuple[Any, int]]:
        """What to wait for, as ZeroMQ's poll takes it."""
        if not (process := self._process):
            return []
        return [(process.socket.fileno(), zmq.POLLIN | (zmq.POLLOUT if process.is_sending else 0))]

    @property
    def patience(self) -> float:
        """The seconds for which the event loop may wait on `sockets`."""
        if self._turns or self._has_news:
            return 0.0
        return _CHECK_SECONDS if self._running or (self._process and not self._is_ready) else math.inf

    @property
    def is_idle(self) -> bool:
        """Whether `advance` has nothing to do, unless the worker has ended."""
        return self._is_ready and not (self._running or self._turns or self._has_news or self._forgotten)

    def is_urgent(self, since: float) -> bool:
        """Whether a stream waits for a mask that was asked for after `since`, or a message is half way."""
        process = self._process
        if process and self._is_ready and (process.is_sending or process.is_receiving):
            return True
        return any(each.is_mask and each.sent >= since for each in self._running.values())

    def advance(self) -> None:
        """Take the answers that have come, hold the worker to its limits, and send it the next jobs."""
        turns, self._turns, self._has_news = self._turns, [], False
        for turn in turns:
            turn.settle(None)
        if self._process:
            try:
                for answer in self._process.exchange():
                    self._receive(answer)
                    if not self._process:
                        break
            except EOFError:
                self._replace("crashed the process that does that")
            self._hold_to_limits()
        if self._is_ready:
            self._dispatch()
        elif not self._process and (self._queues or self._masks):
            self._start()

    def close(self) -> None:
        if self._process:
            self._process.end()
        self._process, self._is_ready = None, False

    def _start(self) -> None:
        self.generation += 1
        self._started = time.monotonic()
        try:
            self._process = WorkerProcess(self._spawn)
        except OSError as error:
            if self.generation == 1:
                raise
            self._give_up(cause_of(error))
        else:
            self._process.send(self.load)

    def _note_ready(self) -> None:
        self._is_ready, self._base_bytes = True, resident_bytes(self.pid)

    def _receive(self, answer: Answer) -> None:
        if answer.number:
            pending = self._running.pop(answer.number)
            pending.answer.settle(Failed(answer.failure) if answer.failure else answer.value)
        elif answer.failure:
            self._give_up(answer.failure.message)
        else:
            self._note_ready()

    def _hold_to_limits(self) -> None:
        if not self._process or (now := time.monotonic()) - self._checked < _CHECK_SECONDS:
            return
        for each in self._running.values():  # during a long step, a large job or answer cannot move
            each.sent += max(0.0, now - max(self._checked, each.sent) - _AWAY_SECONDS)
        self._checked, oldest = now, min(self._running.values(), key=lambda each: each.sent, default=None)
        if not self._is_ready:
            if now - self._started > _RELOAD_SECONDS:
                self._replace("took too long")
        elif oldest and now - oldest.sent > self._seconds:
            self._replace(f"took over {self._seconds:g} s", culprit=oldest)
        elif oldest and resident_bytes(self.pid) - self._base_bytes > JOB_BYTES:
            self._replace(f"took over {JOB_BYTES / 2**30:g} GiB of memory")

    def _replace(self, what: str, culprit: _Pending | None = None) -> None:
        if not self._is_ready:
            self._give_up("its process crashed or hung")
            return
        self.close()
        lost, self._running = list(self._running.values()), {}
        for pending in lost:
            if pending is culprit or (pending.losses and len(lost) == 1):
                pending.answer.settle(
                    RequestError(
                        f"Applying the chat template, the tokenizer or the schema to this request {what}. "
                        "The model is still running. Shorten the prompt, or simplify the schema or the tools."
                    )
                )
            else:
                pending.losses += 1
                self._suspects.append(pending)
        self._start()

    def _give_up(self, why: str) -> None:
        """Fail all that waits for a worker that did not start. The next job starts another."""
        self.close()
        for queue in (self._suspects, self._masks, *self._queues.values()):
            while queue:
                queue.popleft().answer.settle(
                    RequestError(
                        f"The tokenizer had to be loaded again, and that failed: {why.rstrip('.')}. "
                        "Try again, or load the model again."
                    )
                )
        self._queues.clear()

    def _dispatch(self) -> None:
        assert self._process
        while self._forgotten:
            self._process.send(Forget(self._forgotten.popleft()))
        while self._suspects and not any(each.losses for each in self._running.values()):
            self._send(self._suspects.popleft())
        if not (self._masks or self._queues):
            return
        recently = time.monotonic() - _ALONE_SECONDS
        if any(each.losses > 1 or (each.losses and each.sent > recently) for each in self._running.values()):
            return
        while self._masks:
            self._send(self._masks.popleft())
        counts = Counter(each.request.client for each in self._running.values() if not each.is_mask)
        for client, queue in list(self._queues.items()):
            while queue and counts[client] < JOBS_PER_CLIENT:
                counts[client] += self._send(queue.popleft())
            if not queue:
                del self._queues[client]

    def _send(self, pending: _Pending) -> bool:
        assert self._process
        if pending.is_wanted:
            number, pending.sent = next(self._numbers), time.monotonic()
            self._running[number] = pending
            self._process.send(Submit(number, pending.job()))
        return pending.is_wanted


class RemoteMatcher:
    """One reply's progress through its grammar. It keeps the tokens, so that a new worker can catch up."""

    def __init__(self, worker: TextWorker, grammar: str, end_tokens: frozenset[int]) -> None:
        self._worker, self._grammar, self._end_tokens = worker, grammar, end_tokens
        self._number = worker.name_matcher(self)
        self._tokens: list[int] = []
        self._generation = 0  # of the worker that has it
        self.mask = Mask(b"", is_complete=False)

    async def consume(self, request: Request, tokens: Sequence[int]) -> None:
        """Go past `tokens`, and learn what may follow. The first call compiles the grammar."""
        self._tokens += tokens

        def job() -> Match:
            if self._generation == self._worker.generation:
                return Match(self._number, list(tokens))
            self._generation = self._worker.generation
            return Match(self._number, self._tokens, self._grammar, self._end_tokens)

        answer = self._worker.submit(request, job, is_mask=self._generation > 0)
        self.mask = msgspec.msgpack.decode(await request.wait(answer), type=Mask)
