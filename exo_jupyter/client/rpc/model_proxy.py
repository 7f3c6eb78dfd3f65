"""Sends work to one model, and gathers the arrays that come back in parts."""

import contextlib
import secrets
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from exo_jupyter.client.rpc.connection import Call, Connection
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import CACHE_FREED, ExoError, Failure, RequestError, no_such_adapter
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.kv_cache import Decide, Revocable
from exo_jupyter.protocol.llm.requests import (
    AdapterChoice,
    Converted,
    Detokenize,
    Finished,
    Outline,
    Outlined,
    Prompt,
    Rows,
    Spell,
    Tokenize,
    Work,
    token_bytes,
)
from exo_jupyter.protocol.messages.client import (
    Availability,
    Describe,
    Described,
    ModelRef,
    Response,
    Submit,
    Unload,
    Watch,
)
from exo_jupyter.protocol.status import AdapterInfo, ModelInfo

Expected = TypeVar("Expected")


class RowCollector:
    def __init__(self) -> None:
        self.array: Floats = np.empty(0, np.float32)

    def __call__(self, part: Response) -> None:
        if isinstance(part, Rows):
            if not len(self.array):
                self.array = np.empty((part.total, *part.values.shape[1:]), np.float32)
            self.array[list(part.indices)] = part.values.raw()


class ModelProxy:
    """A model as the package uses it, behind a `Model`: its state, and work for its ranks.

    When its load has ended, the Manager gives its calls to a later load of the same model, if there is one.
    """

    def __init__(self, connection: Connection, info: ModelInfo) -> None:
        self.connection = connection
        self._first_id = info.id
        self.known = info  # as the Manager last described it

    @property
    def target(self) -> ModelRef:
        return ModelRef(self.known.name, self._first_id, self.known.identity)

    def info(self) -> ModelInfo:
        """Ask the Manager how the model is now."""
        try:
            self.known = self.connection.ask(Describe(self.target), Described).info
        except ExoError:  # the Manager has long forgotten it, or is gone itself
            self.known = replace(self.known, status="stopped", ranks=())
        return self.known

    def settled(self) -> ModelInfo:
        """Like `info`, for facts that never change once the model has loaded, so it seldom asks."""
        return self.info() if self.known.status == "loading" else self.known

    def watch(self, on_change: Callable[[Availability], None]) -> Call:
        """Tell `on_change` how the model stands, now and at each change. It must not wait."""

        def receive(answer: Response, is_last: bool) -> None:
            if isinstance(answer, Availability):
                on_change(answer)
            elif isinstance(answer, Failure) and not self.connection.is_open:
                on_change(Availability("gone", answer.message))

        return self.connection.start(Watch(self.target), receive)

    def unload(self, *, if_unshared: bool = False, only_first: bool = False) -> None:
        """With `only_first`, it leaves a later load of the model alone."""
        info = self.info()
        if info.status == "stopped" or (only_first and info.id != self._first_id):
            return
        stopped = self.connection.ask(Unload(self.target, if_unshared), Described).info
        if stopped.id == info.id:
            self.known = stopped
        else:
            later = (
                f"A later load has replaced this one, and stays. To stop it: exo.get({info.name!r}).unload()"
            )
            warnings.warn(later, stacklevel=3)

    def outline(self) -> Outlined:
        """Its layers and settings, as rank 0 knows them."""
        return self.ask(Outline(), Outlined)

    def adapter(self, choice: AdapterChoice) -> AdapterInfo | None:
        """The adapter that a request would run with; None for the base model. It waits for a load."""
        if self.settled().status == "loading":
            self.outline()
        info = self.settled()
        if not (found := info.adapter(choice)) and choice:
            raise no_such_adapter(choice, [each.name for each in info.adapters])
        return found

    def tokenize(self, prompt: Prompt) -> list[int]:
        ids = self.ask(Tokenize(prompt), Converted).ids
        assert ids is not None
        return list(ids.raw().tolist())

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.ask(Detokenize(tuple(ids)), Converted).text

    def spell(self, ids: Sequence[int]) -> list[str]:
        return list(self.ask(Spell(tuple(ids)), Converted).pieces)

    def token_bytes(self, ids: Sequence[int]) -> list[bytes]:
        """Like `spell`, but true to tokens that hold part of a character."""
        spelt = self.ask(Spell(tuple(ids)), Converted)
        return token_bytes(ids, spelt.pieces, spelt.fragments)

    def ask(
        self,
        work: Work,
        expected: type[Expected],
        consume: Callable[[Response], None] = lambda _: None,
        hooks: Sequence[HookCode] = (),
    ) -> Expected:
        """Have the ranks do `work`. After the loss of a rank, `consume` may get some parts again."""

        def checked(part: Response) -> None:
            if part == Finished("cancelled"):
                raise RequestError("The cache was freed while this was waiting for it.", code=CACHE_FREED)
            consume(part)

        return self.connection.ask(Submit(self.target, work, tuple(hooks)), expected, checked)

    def rows(self, work: Work, hooks: Sequence[HookCode] = ()) -> Floats:
        collector = RowCollector()
        self.ask(work, Finished, collector, hooks)
        return collector.array

    def change(self, work: Revocable, then: Callable[[], None], hooks: Sequence[HookCode] = ()) -> Floats:
        """Like `rows`, but if this raises, the cache is as it was. `then` runs once the change is made.

        An interrupt after the return finds the change kept, so callers return too, and call nothing more.
        """
        collector, change_id = RowCollector(), secrets.randbits(62)

        def make() -> None:
            self.ask(replace(work, change_id=change_id), Finished, collector, hooks)
            then()

        keep, undo = (Submit(self.target, Decide(work.cache, change_id, each)) for each in (True, False))
        self.connection.conclude(make, keep, undo)
        return collector.array

    def tell(self, work: Work) -> None:
        """Send `work` without waiting. It takes no lock and raises nothing, so a finaliser may call it."""
        with contextlib.suppress(RuntimeError):  # in a forked child
            self.connection.start(Submit(self.target, work), lambda *_: None)
