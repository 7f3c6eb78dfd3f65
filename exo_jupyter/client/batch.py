"""Answers many prompts, with only as many submitted as keep the ranks busy."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from exo_jupyter.client.facade import inner
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.stream import Stream
from exo_jupyter.config.validation import prompt_of
from exo_jupyter.protocol.errors import QUEUE_FULL, REQUEST_CANCELLED, ExoError, RequestError
from exo_jupyter.protocol.messages.client import BeginMap
from exo_jupyter.protocol.status import new_ticket

_SUBMITTED = 64  # twice as many as run at once
_MAX_PROMPTS = 1_000_000
_POLL_SECONDS = 0.05


class Batch:
    """The prompts of one `Model.map`, and their replies so far."""

    def __init__(self, model: ModelProxy, prompts: object, start: Callable[[Any, str], Stream]) -> None:
        """`start` sends a prompt with the ticket that all of them share."""
        self._model = model
        self._ticket = new_ticket()
        self._prompts = _listed(prompts)
        self._start = start
        self._streams: dict[int, Stream] = {}
        self._unsent = deque(range(len(self._prompts)))
        self._most_submitted = _SUBMITTED
        self.replies: list[Reply | None] = [None] * len(self._prompts)
        self.done = self.tokens = 0

    def run(self, on_progress: Callable[[], None] = lambda: None) -> None:
        whole = BeginMap(self._model.target, self._ticket, len(self._prompts))
        call = None
        try:
            call = self._model.connection.start(whole, lambda *_: None)  # its requests would fail as it does
            while self.done < len(self._prompts):
                self._advance()
                on_progress()
        except (KeyboardInterrupt, ExoError) as error:
            self._abandon(error)
            raise
        finally:
            if call:
                call.cancel()

    def _advance(self) -> None:
        while len(self._streams) < self._most_submitted and self._unsent:
            index = self._unsent.popleft()
            self._streams[index] = self._start(self._prompts[index], self._ticket)
        inner(next(iter(self._streams.values()))).inbox.wait(timeout=_POLL_SECONDS)
        for index in [index for index, stream in self._streams.items() if inner(stream).has_ended]:
            try:
                reply = self.replies[index] = self._streams[index].result()
            except ExoError as error:
                if error.code == QUEUE_FULL and self._most_submitted > 1:  # each has large edits, say
                    self._most_submitted -= 1
                    self._unsent.appendleft(index)
                    del self._streams[index]
                    continue
                if error.code != REQUEST_CANCELLED:
                    error.add_note(f"That was prompts[{index}].")
                raise
            del self._streams[index]
            self.done += 1
            self.tokens += len(reply.tokens)

    def _abandon(self, error: BaseException) -> None:
        for index, stream in self._streams.items():
            stream.cancel()
            has_ended, reply = inner(stream).has_ended, inner(stream).so_far()
            if has_ended and reply.finish_reason not in (None, "cancelled"):
                self.replies[index] = reply
        self.done = sum(reply is not None for reply in self.replies)
        error.partial = self.replies  # type: ignore[attr-defined]
        error.add_note(
            f"{self.done:,} of {len(self._prompts):,} replies were finished. They are in this exception's "
            ".partial (sys.last_value.partial in a notebook), with None for the others."
        )


def _listed(given: object) -> list[Any]:
    """The prompts as a checked list, so that a mistake in the last is found before the first one runs."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise RequestError(
            f"prompts must be a list of prompts, not {type(given).__name__}. For one, use generate()."
        )
    prompts = list(itertools.islice(given, _MAX_PROMPTS + 1))
    if len(prompts) > _MAX_PROMPTS:
        raise RequestError(f"There are more prompts than the limit of {_MAX_PROMPTS:,}. Map them in parts.")
    for index, prompt in enumerate(prompts):
        try:
            prompt_of(prompt)
        except RequestError as error:
            raise RequestError(f"prompts[{index}] is refused. {error}") from None
    return prompts
