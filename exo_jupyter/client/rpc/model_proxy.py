"""Sends work to one model, and gathers the arrays that come back in parts."""

import contextlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from exo_jupyter.client.rpc.connection import Connection, expect, warn_of
from exo_jupyter.client.rpc.inbox import Inbox
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.kv_cache import Decide, Revocable
from exo_jupyter.protocol.llm.requests import Finished, Rows, Work
from exo_jupyter.protocol.messages.client import ModelRef, Response, Submit

Expected = TypeVar("Expected")


class RowCollector:
    def __init__(self) -> None:
        self.array: Floats = np.empty(0, np.float32)

    def __call__(self, part: Response) -> None:
        if isinstance(part, Rows):
            if not len(self.array):
                self.array = np.empty((part.total, *part.values.shape[1:]), np.float32)
            self.array[list(part.indices)] = part.values.raw()


@dataclass(frozen=True)
class ModelProxy:
    connection: Connection
    target: ModelRef

    def ask(
        self,
        work: Work,
        expected: type[Expected],
        consume: Callable[[Response], None] = lambda _: None,
        hooks: Sequence[HookCode] = (),
    ) -> Expected:
        """Each part is dropped once it is consumed, so nothing is in memory twice.

        After the loss of a rank, parts that have come may come again.
        """
        inbox: Inbox[Response | None] = Inbox()
        cancel = self.connection.start(Submit(self.target, work, tuple(hooks)), inbox.put)
        try:
            for index, item in enumerate(inbox.follow()):
                assert item
                warn_of(item)
                consume(last := item)
                inbox.items[index] = None
        finally:
            cancel()
        if last == Finished("cancelled"):
            raise RequestError("The cache was freed while this was waiting for it.")
        return expect(last, expected)

    def rows(self, work: Work, hooks: Sequence[HookCode] = ()) -> Floats:
        collector = RowCollector()
        self.ask(work, Finished, collector, hooks)
        return collector.array

    def change(self, work: Revocable, then: Callable[[], None], hooks: Sequence[HookCode] = ()) -> Floats:
        """Like `rows`, but if this raises, the cache is as it was. `then` runs once the change is made.

        An interrupt after the return finds the change kept, so callers return too, and call nothing more.
        """
        collector, ticket = RowCollector(), secrets.randbits(62)

        def make() -> None:
            self.ask(replace(work, ticket=ticket), Finished, collector, hooks)
            then()

        keep, undo = (Submit(self.target, Decide(work.cache, ticket, each)) for each in (True, False))
        self.connection.conclude(make, keep, undo)
        return collector.array

    def tell(self, work: Work) -> None:
        """Waits for nothing, takes no lock and raises nothing, so the garbage collector may call it."""
        with contextlib.suppress(RuntimeError):  # in a forked child
            self.connection.start(Submit(self.target, work), lambda *_: None)
