"""Evicts, rewinds, forks and undoes for the inspector. Each action reports its effect on the next token."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from exo_jupyter.client.facade import inner
from exo_jupyter.client.kv_cache.cache import KVCache, spare_of
from exo_jupyter.notebook.widgets.inspector import listing
from exo_jupyter.notebook.widgets.inspector.predictions import compared, predict
from exo_jupyter.protocol.errors import OUT_OF_ROOM, RequestError
from exo_jupyter.protocol.llm.kv_cache import Examined
from exo_jupyter.protocol.units import counted

MAX_UNDO = 8

_CHANGED = "The cache has changed since you saw it, so nothing was done. Look again, and retry."


class CacheAction(msgspec.Struct, frozen=True):
    name: Literal["evict", "rewind", "fork", "undo"]
    seen: str  # the `version_of` the cache that the user saw
    positions: tuple[int, ...] = ()  # a rewind or a fork ends with the last of them
    undoable: bool = True


class NoRoomToUndo(RequestError):
    pass


@dataclass(frozen=True)
class Outcome:
    version: str  # of the cache that this is true of
    template: str  # for Variables.code
    shown: dict[str, Any]  # see widgets/inspector/outcome.ts


@dataclass(frozen=True)
class _Step:
    title: str
    copy: KVCache  # as the cache was before
    nbytes: int


def version_of(cache: KVCache, state: Examined) -> str:
    """Names a cache and what it holds. A revision alone would not, since a fork has that of its source."""
    return f"{inner(cache).key:x}.{state.revision:x}"


class UndoableEditor:
    """Applies the inspector's actions to a cache, and keeps copies for undo, but not the cache itself."""

    def __init__(self, variables: listing.Variables) -> None:
        self._variables = variables
        self._steps: list[_Step] = []
        self._version = ""  # that the last action left

    def undoable(self) -> dict[str, Any]:
        """The bytes are an upper bound, since the copies share rows with each other and with the cache."""
        return {"steps": len(self._steps), "bytes": sum(step.nbytes for step in self._steps)}

    def forget(self) -> None:
        while self._steps:
            self._steps.pop().copy.free()

    def notice(self, version: str) -> None:
        """Forget the undo steps if Python has changed the cache since, which an undo would throw away."""
        if version != self._version:
            self.forget()

    def release(self, seen: str) -> None:
        """Give back all the memory that undo takes."""
        if self._steps and seen != self._version:
            raise RequestError(_CHANGED)
        self.forget()
        self._variables.drop_earlier()

    def apply(self, cache: KVCache, action: CacheAction) -> Outcome:
        inner(cache).require_rest()
        self._require(cache, action)
        before = predict(cache)
        state = self._require(cache, action)  # again, since that may have waited long
        changed, title, template = self._run(cache, action, state)
        self._version = version_of(cache, inner(cache).examine())
        shown = {
            "title": title,
            "is_undo": action.name == "undo",
            "named": self._variables.ensure(cache),
            # Sizes, and not memory freed or taken: forks and the copies for undo share rows.
            "bytes": {"before": sum(state.rank_bytes) if changed is cache else None, "after": changed.nbytes},
            "next": compared(cache, before, predict(changed)),
        }
        return Outcome(self._version, template, shown)

    def _require(self, cache: KVCache, action: CacheAction) -> Examined:
        self.notice(version := version_of(cache, state := inner(cache).examine()))
        if version != action.seen:
            raise RequestError(_CHANGED)
        return state

    def _run(self, cache: KVCache, action: CacheAction, state: Examined) -> tuple[KVCache, str, str]:
        """The cache that shows the effect, a title, and the template of the code."""
        positions = sorted({*action.positions})
        end = positions[-1] + 1 if positions else state.length
        if action.name == "undo":
            return cache, f"Undone: {self._undo(cache).lower()}", listing.undoing()
        if action.name == "fork":
            return self._fork(cache, state, end)
        if not positions:
            raise RequestError("No token is selected. Click one, or drag over several.")
        if action.name == "evict":
            title = f"Evicted {counted(len(positions), 'token')}"
            self._change(cache, action, title, lambda: cache.evict(positions))
            return cache, title, listing.evicting(positions)
        if end >= state.length:
            raise RequestError("That token is the last already. Select an earlier one.")
        title = f"Rewound {counted(state.length - end, 'token')}"
        self._change(cache, action, title, lambda: cache.rewind_to(end))
        return cache, title, listing.rewinding(end)

    def _change(self, cache: KVCache, action: CacheAction, title: str, change: Callable[[], None]) -> None:
        if not action.undoable:
            self.release(action.seen)  # first, since the change may need the room
            return change()
        try:
            with ExitStack() as on_failure:
                copy = on_failure.enter_context(spare_of(cache))
                change()  # this is what takes the memory, if the two share their rows
                on_failure.pop_all()
        except RequestError as error:
            if error.code != OUT_OF_ROOM:
                raise
            raise NoRoomToUndo(f"Nothing was changed, since no copy can be kept for undo. {error}") from None
        self._steps.append(_Step(title, copy, copy.nbytes))
        if len(self._steps) > MAX_UNDO:
            self._steps.pop(0).copy.free()
        return None

    def _undo(self, cache: KVCache) -> str:
        """Returns the title of the step. Its copy stays in a variable, for the code that repeats this."""
        if not self._steps:
            raise RequestError("There is nothing to undo.")
        step = self._steps[-1]
        self._variables.drop_earlier()
        try:
            cache.copy_from(step.copy)
        except RequestError as error:
            if error.code != OUT_OF_ROOM:
                raise
            inner(cache).become(inner(step.copy))
        else:
            self._variables.set_earlier(cache, step.copy)
        return self._steps.pop().title

    def _fork(self, cache: KVCache, state: Examined, end: int) -> tuple[KVCache, str, str]:
        fork = cache.fork()
        try:
            fork.rewind_to(end)
        except BaseException:
            fork.free()
            raise
        variable = self._variables.add_fork(cache, fork)
        title = f"Forked {counted(len(fork), 'token')} into the variable {variable}"
        return fork, title, listing.forking(variable, end if end < state.length else None)
