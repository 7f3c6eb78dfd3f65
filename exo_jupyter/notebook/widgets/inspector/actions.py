"""Evicts, rewinds, forks and undoes for the inspector.

Each action reports its effect on the next token, and the Python that repeats it in the notebook's names.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.facade import inner
from exo_jupyter.client.kv_cache.cache import KVCache, spare_of
from exo_jupyter.display.views.internals import runs_in
from exo_jupyter.notebook.variables import is_name
from exo_jupyter.protocol.errors import OUT_OF_ROOM, RequestError
from exo_jupyter.protocol.llm.kv_cache import Examined
from exo_jupyter.protocol.units import counted

MAX_UNDO = 8

Outcome = dict[str, Any]
Prediction = NDArray[np.float64] | str  # logprobs, or why there are none
_SHOWN = 5


class CacheAction(msgspec.Struct, frozen=True):
    name: Literal["evict", "rewind", "fork", "undo"]
    revision: int  # of the cache that the user saw
    positions: tuple[int, ...] = ()  # a rewind or a fork ends with the last of them
    undoable: bool = True


class NoRoomToUndo(RequestError):
    pass


@dataclass(frozen=True)
class _Step:
    title: str
    copy: KVCache  # as the cache was before
    nbytes: int
    revision: int  # of the cache, after the step


class UndoableEditor:
    """Applies the inspector's actions to a cache, and keeps copies for undo, but not the cache itself."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._steps: list[_Step] = []

    def undoable(self) -> dict[str, Any]:
        """The bytes are an upper bound, since the copies share rows with each other and with the cache."""
        return {"steps": len(self._steps), "bytes": sum(step.nbytes for step in self._steps)}

    def forget(self) -> None:
        while self._steps:
            self._steps.pop().copy.free()

    def notice(self, state: Examined) -> None:
        """Forget the undo steps if Python has changed the cache since, which an undo would throw away."""
        if self._steps and self._steps[-1].revision != state.revision:
            self.forget()

    def apply(self, cache: KVCache, action: CacheAction) -> Outcome:
        inner(cache).require_turn()
        if inner(cache).is_growing:
            raise RequestError("The cache is generating. Wait for the reply to end, or cancel it.")
        self.notice(state := inner(cache).examine())
        if state.revision != action.revision:
            raise RequestError("The cache has changed since these tokens were chosen. Look again, and retry.")
        expression = expression_for(cache, self._namespace)
        before = predict(cache)
        changed, title, code = self._run(cache, action, state, expression or "cache")
        return {
            "title": title,
            "code": code if expression else f"# No variable holds this cache. If `cache` did:\n{code}",
            # Sizes, and not memory freed or taken: forks and the copies for undo share rows.
            "bytes": {"before": sum(state.rank_bytes) if changed is cache else None, "after": changed.nbytes},
            "next": compared(cache, before, predict(changed)),
        }

    def _run(
        self, cache: KVCache, action: CacheAction, state: Examined, name: str
    ) -> tuple[KVCache, str, str]:
        """The cache that shows the effect, a title, and the code."""
        positions = sorted({*action.positions})
        end = positions[-1] + 1 if positions else state.length
        if action.name == "undo":
            return cache, *self._undo(cache, name)
        if action.name == "fork":
            return self._fork(cache, state, end, name)
        if not positions:
            raise RequestError("No token is selected. Click one, or drag over several.")
        if action.name == "evict":
            title = f"Evicted {counted(len(positions), 'token')}"
            self._change(cache, action, title, lambda: cache.evict(positions))
            return cache, title, f"{name}.evict({spelt_positions(positions)})"
        if end >= state.length:
            raise RequestError("That token is the last already. Select an earlier one.")
        title = f"Rewound {counted(state.length - end, 'token')}"
        self._change(cache, action, title, lambda: cache.rewind_to(end))
        return cache, title, f"{name}.{_rewinding(state, end)}"

    def _change(self, cache: KVCache, action: CacheAction, title: str, change: Callable[[], None]) -> None:
        if not action.undoable:
            self.forget()  # first, since the change may need their room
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
        self._steps.append(_Step(title, copy, copy.nbytes, inner(cache).examine().revision))
        if len(self._steps) > MAX_UNDO:
            self._steps.pop(0).copy.free()
        return None

    def _undo(self, cache: KVCache, name: str) -> tuple[str, str]:
        if not self._steps:
            raise RequestError("There is nothing to undo.")
        inner(self._steps[-1].copy).examine()  # if the copy is lost, the cache must stay as it is
        step = self._steps.pop()
        inner(cache).become(inner(step.copy))
        kept = unused_name("before", self._namespace)
        back = f"{name} = {kept}  # to go back" if is_name(name) else f"# To go back, carry on with `{kept}`."
        return f"Undone: {step.title.lower()}", f"{kept} = {name}.fork()  # ahead of the change\n{back}"

    def _fork(self, cache: KVCache, state: Examined, end: int, name: str) -> tuple[KVCache, str, str]:
        fork = cache.fork()
        try:
            fork.rewind_to(end)
        except BaseException:
            fork.free()
            raise
        variable = unused_name(f"{name}_fork" if is_name(name) else "fork", self._namespace)
        self._namespace[variable] = fork
        code = f"{variable} = {name}.fork()" + f"\n{variable}.{_rewinding(state, end)}" * (end < state.length)
        return fork, f"Forked {counted(len(fork), 'token')} into the variable {variable}", code


def _rewinding(state: Examined, end: int) -> str:
    """The call that drops all from `end` on. `rewind` would stop short of evicted tokens there."""
    if end not in state.positions:
        return f"rewind_to({end})"
    return f"rewind({len(state.positions) - state.positions.index(end)})"


def predict(cache: KVCache) -> Prediction:
    try:
        logits = cache.logits().astype(np.float64)
    except RequestError as error:
        return str(error)
    logprobs: NDArray[np.float64] = logits - np.logaddexp.reduce(logits)
    return logprobs


def compared(cache: KVCache, before: Prediction, after: Prediction) -> dict[str, Any]:
    """The likeliest tokens of either side, each with both probabilities."""
    if isinstance(before, str) or isinstance(after, str):
        return {"tokens": [], "problem": before if isinstance(before, str) else after}
    likeliest = {int(token) for side in (before, after) for token in np.argsort(-side)[:_SHOWN]}
    tokens = sorted(likeliest, key=lambda token: -max(before[token], after[token]))
    possible = np.isfinite(before) & np.isfinite(after)
    divergence = np.exp(before[possible]) @ (before[possible] - after[possible])
    return {
        "tokens": [
            {"piece": piece, "before": float(np.exp(before[token])), "after": float(np.exp(after[token]))}
            for token, piece in zip(tokens, inner(cache).model.spell(tokens), strict=True)
        ],
        "divergence": max(0.0, float(divergence)),
    }


def expression_for(cache: KVCache, namespace: Mapping[str, Any]) -> str | None:
    named = {name: value for name, value in dict(namespace).items() if is_name(name) and name[0] != "_"}
    found = [name for name, value in named.items() if value is cache]
    for name, value in named.items():
        if isinstance(value, Chat) and (taken := inner(value).snapshot) and taken.cache is cache:
            found.append(f"{name}.cache")
        elif type(value) in (list, tuple):
            found += [f"{name}[{index}]" for index, each in enumerate(value[:100]) if each is cache]
    if isinstance(outputs := named.get("Out"), dict):
        found += [f"Out[{number}]" for number, value in dict(outputs).items() if value is cache]
    return next(iter(found), None)


def unused_name(stem: str, namespace: Mapping[str, Any]) -> str:
    names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in namespace)


def spelt_positions(positions: Sequence[int]) -> str:
    """Python for a list of ascending positions, with ranges for the long runs."""
    runs = runs_in(positions)
    parts = [f"*range({run[0]}, {run[-1] + 1})" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    return parts[0][1:] if len(parts) == 1 and parts[0][0] == "*" else f"[{', '.join(parts)}]"
