"""Carries a completion's outputs from the Manager's loop to the server's."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from typing import Self

from exo_jupyter.cluster.deployment.deployment import Deployment, Submission
from exo_jupyter.cluster.owners import Owner
from exo_jupyter.cluster.service import Service
from exo_jupyter.protocol.errors import (
    CONTEXT_LENGTH_EXCEEDED,
    RANK_CRASHED,
    REPLY_TOO_LARGE,
    REQUEST_CANCELLED,
    ExoError,
    Failure,
)
from exo_jupyter.protocol.llm.requests import (
    MOST_IN_ONE_BODY,
    Echoed,
    Emitted,
    Finished,
    Notice,
    Output,
    Work,
)
from exo_jupyter.server.base import RouteError
from exo_jupyter.server.v1.completion_request import CompletionRequest
from exo_jupyter.server.v1.parameters import in_route_words

_MOST_UNSENT = 10_000  # tokens, where each of top_logprobs counts as one

Batch = list[tuple[int, Output]]  # with the index of the choice


class OutputQueue:
    """Runs a completion's choices and yields their outputs. Leaving its `with` block cancels them all.

    It raises RouteError if any choice fails. Nothing is yielded until rank 0 has accepted every choice and
    found memory for one, so that a refusal can still be an HTTP error. A stream's choices are paused while
    its reader is far behind.
    """

    def __init__(
        self,
        service: Service,
        deployment: Deployment,
        completion: CompletionRequest,
        address: str,
        owner: Owner,
    ) -> None:
        self._service = service
        self._client = hash((address, completion.user))  # no table, which would grow with every new `user`
        self._owner = owner
        self._deployment = deployment
        self._completion = completion
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._queue: deque[tuple[int, Output]] = deque()
        self._taken = 0
        # Only the Manager's loop writes these.
        self._given = 0
        self._submissions: dict[int, Submission] = {}  # each choice's latest
        self._paused: set[int] = set()  # choices
        self._unaccepted = set(range(len(completion.generations)))
        self._under_way = False
        self._unfinished = len(completion.generations)
        self._refusal: RouteError | None = None
        self._over = asyncio.Event()
        self._running = service.submit(self._run())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._running.cancel()

    async def __aiter__(self) -> AsyncIterator[Batch]:
        over = False
        while not over:
            await self._news.wait()
            self._news.clear()
            over = self._over.is_set()  # read first: nothing is queued after it is set
            ready = self._under_way and not self._unaccepted
            if ready and (batch := [self._queue.popleft() for _ in range(len(self._queue))]):
                self._taken += sum(_weight(output) for _, output in batch)
                if self._paused:
                    self._service.submit(self._resume())
                yield batch
        if self._refusal:
            raise self._refusal

    async def _run(self) -> None:
        try:
            for index, work in enumerate(self._completion.generations):
                self._submit(index, self._completion.echo_of(index) or work)
            await self._over.wait()
        finally:
            self._end(RouteError(500, "The request was dropped. The server's log may say why."))
            for submission in self._submissions.values():
                submission.cancel()

    def _submit(self, index: int, work: Work) -> None:
        if self._over.is_set():
            return
        deliver = partial(self._deliver, index)
        try:
            self._submissions[index] = self._deployment.submit(
                work, deliver, user=self._owner, client=self._client
            )
        except ExoError as error:
            self._end(
                _unavailable(error) if self._deployment.ending else RouteError(429, error, code=error.code)
            )

    async def _resume(self) -> None:
        while self._paused:
            self._submissions[self._paused.pop()].set_paused(False)

    def _deliver(self, index: int, output: Output) -> None:
        if self._over.is_set() or isinstance(output, Notice):
            return
        self._given += _weight(output)
        if refusal := self._objection(output):
            self._end(refusal)
            return
        if isinstance(output, Echoed):  # the choice is not accepted yet, since its reply may be refused
            self._queue.append((index, output))
            if self._completion.generates:
                self._submit(index, self._completion.generations[index])
                return
            output = Finished("length")
        if self._completion.stream and _weight(output) and self._given - self._taken > _MOST_UNSENT:
            self._paused.add(index)  # before the output is queued, so that whoever takes it sees this
            self._submissions[index].set_paused(True)
        self._queue.append((index, output))
        self._under_way |= index not in self._unaccepted or isinstance(output, Finished)
        self._unaccepted.discard(index)
        self._unfinished -= isinstance(output, Finished)
        if self._unfinished:
            self._loop.call_soon_threadsafe(self._news.set)
        else:
            self._end(None)

    def _objection(self, output: Output) -> RouteError | None:
        if isinstance(output, Failure):
            if output.code == CONTEXT_LENGTH_EXCEEDED:  # OpenAI's words, by which LiteLLM knows this error
                limit = f"This model's maximum context length is {self._deployment.info().context} tokens."
                return RouteError(400, f"{limit} {output.message}", code=output.code)
            return _unavailable(output.message) if self._deployment.ending else _failed(output)
        if output == Finished("cancelled"):
            message = "This request was cancelled from the Exo sidebar, or over HTTP."
            return RouteError(400, message, code=REQUEST_CANCELLED)  # clients would retry a 409 or a 5xx
        if isinstance(output, Echoed) and self._given > MOST_IN_ONE_BODY:
            message = f"The echoes outgrew {MOST_IN_ONE_BODY:,} tokens, counting n and logprobs."
            return RouteError(400, f"{message} Send fewer prompts at once.", code=REPLY_TOO_LARGE)
        if not self._completion.stream and self._given > MOST_IN_ONE_BODY:
            message = f"The reply outgrew {MOST_IN_ONE_BODY:,} tokens, counting n and top_logprobs."
            return RouteError(400, f"{message} Stream it, or set max_tokens.", code=REPLY_TOO_LARGE)
        return None

    def _end(self, refusal: RouteError | None) -> None:
        if not self._over.is_set():
            self._refusal = refusal
            self._over.set()
            self._loop.call_soon_threadsafe(self._news.set)


def _weight(output: Output) -> int:
    if isinstance(output, Echoed):
        return len(output.ids) * (output.logprobs.shape[1] if output.logprobs else 1)
    return 1 + len(output.token.alternatives) if isinstance(output, Emitted) and output.token else 0


def _unavailable(reason: object) -> RouteError:
    return RouteError(503, reason, code="model_unavailable")


def _failed(failure: Failure) -> RouteError:
    if failure.code == RANK_CRASHED:  # clients would retry a 5xx
        return RouteError(400, failure.message, code=failure.code)
    if failure.kind != "request":
        return _unavailable(failure.message)
    if failure.rank is not None:  # an exception on a rank, rather than a refusal
        return RouteError(500, failure.message)
    return RouteError(400, in_route_words(failure.message), code=failure.code)
