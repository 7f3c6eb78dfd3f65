"""Answers many prompts, with only as many submitted as keep the ranks busy."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from exo_jupyter.client.reply import Reply
from exo_jupyter.client.stream import Stream
from exo_jupyter.config.validation import prompt_of
from exo_jupyter.display.live.progress import batch_view
from exo_jupyter.display.live.surfaces import Pacer, progress_surface
from exo_jupyter.display.markup.elements import View
from exo_jupyter.protocol.errors import ExoError, RequestError

_SUBMITTED = 64  # twice as many as run at once; other notebooks' requests wait behind no more than these
_MAX_PROMPTS = 1_000_000
_POLL_SECONDS = 0.05


class Batch:
    def __init__(self, prompts: object, start: Callable[[Any], Stream]) -> None:
        self._prompts = _listed(prompts)
        self._start = start
        self._replies: list[Reply | None] = [None] * len(self._prompts)
        self._streams: dict[int, Stream] = {}
        self._submitted = self._done = self._tokens = 0
        self._began = time.monotonic()

    def run(self, progress: bool) -> list[Reply]:
        surface = progress_surface() if progress and self._prompts else None
        pacer = Pacer(surface) if surface else None
        try:
            while self._done < len(self._prompts):
                self._advance()
                if pacer:
                    pacer.offer(self._view)
        except (KeyboardInterrupt, ExoError) as error:
            self._abandon(error)
            raise
        finally:
            if surface:
                surface.settle(self._view())
        return [reply for reply in self._replies if reply]

    def _advance(self) -> None:
        while len(self._streams) < _SUBMITTED and (index := self._submitted) < len(self._prompts):
            self._streams[index] = self._start(self._prompts[index])
            self._submitted += 1
        next(iter(self._streams.values()))._inbox.wait(timeout=_POLL_SECONDS)
        for index in [index for index, stream in self._streams.items() if stream._has_ended]:
            try:
                reply = self._replies[index] = self._streams[index].result()
            except ExoError as error:
                error.add_note(f"That was prompts[{index}].")
                raise
            del self._streams[index]
            self._done += 1
            self._tokens += len(reply.tokens)

    def _abandon(self, error: BaseException) -> None:
        for index, stream in self._streams.items():
            stream.cancel()
            if stream._has_ended and (reply := stream._so_far()).finish_reason not in (None, "cancelled"):
                self._replies[index] = reply
        self._done = sum(reply is not None for reply in self._replies)
        error.partial = self._replies  # type: ignore[attr-defined]
        error.add_note(
            f"{self._done:,} of {len(self._prompts):,} replies were finished. They are in this exception's "
            ".partial (sys.last_value.partial in a notebook), with None for the others."
        )

    def _view(self) -> View:
        return batch_view(self._done, len(self._prompts), self._tokens, time.monotonic() - self._began)


def _listed(given: object) -> list[Any]:
    """A mistake in the last prompt is found before the first one runs."""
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
