"""Lets a kernel's handle go on with its model when that is loaded again, and tells views how it stands."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.messages.client import Availability, ModelRef

_TICK_SECONDS = 0.2
_MOST_OFFERED = 3


class Succession:
    """Which load now serves `target`, among those that are `listed`. `ended` are recent earlier ones."""

    def __init__(self, target: ModelRef, listed: Sequence[Deployment], ended: Sequence[Deployment]) -> None:
        self._target, self._name = target, target.name
        self._alive = [each for each in listed if not each.ending]
        self._named = [each for each in self._alive if each.options.name == target.name]
        self.own = next((each for each in (*listed, *ended) if each.id == target.id), None)
        identity = target.identity or (self.own.identity if self.own else "")
        line = [
            each
            for each in (*listed, *ended)
            if each is self.own or (identity and (each.options.name, each.identity) == (self._name, identity))
        ]
        heirs = (each for each in self._named if each in line)
        self.serving = self.own if self.own in self._alive else next(heirs, None)
        # Once none serves, it is the end of the newest that the user has to hear of.
        self.latest = self.serving or max(line, key=lambda each: each.planned_at, default=None)

    def require(self) -> Deployment:
        if self.serving:
            return self.serving
        if not self._named and self.latest and self.latest.ending:
            raise self.latest.ending.error()
        raise RequestError(self._absence() + self._remedy())

    def to_unload(self) -> ModelRef:
        """Whoever replaces a model and then tidies away the old handle does not mean to lose the new one."""
        if self.serving and not (self.own and self.own.was_replaced):
            return ModelRef(self._name, self.serving.id)
        return self._target

    def availability(self) -> Availability:
        if serving := self.serving:
            why = serving.interruption()
            return Availability("updating" if why else "current", why, serving.id)
        if self._is_loading():
            return Availability("updating", self._absence())
        ready = [each for each in self._alive if each.status == "ready"]
        others = sorted(ready, key=lambda each: (each not in self._named, -each.planned_at))
        offers = tuple(ModelRef(each.options.name, each.id) for each in others[:_MOST_OFFERED])
        return Availability("gone", self._absence(), "", offers)

    def _is_loading(self) -> bool:
        return any(each.status == "loading" for each in self._named)

    def _absence(self) -> str:
        if self._is_loading():
            return f"The model {self._name!r} is being loaded again."
        if self._named:
            differences = self.own.options.differences(self._named[-1].options) if self.own else []
            had = ", ".join(differences) or "other files"
            return f"The model {self._name!r} was replaced by another." + f" It had {had}." * bool(self.own)
        if self.latest and self.latest.ending:
            return self.latest.ending.message
        return f"The model {self._name!r} was unloaded. Load it again to use it."

    def _remedy(self) -> str:
        if self._is_loading():
            return " Try again when it is ready."
        get = f"exo.get({self._name!r})"
        return f" To use the new one, run `model = {get}`, or for a chat `chat.model = {get}`." * bool(
            self._named
        )


async def watch(look: Callable[[], Succession], report: Callable[[Availability], None]) -> NoReturn:
    """Report how a model stands, now and whenever that changes."""
    last = None
    while True:
        if (now := look().availability()) != last:
            report(last := now)
        await asyncio.sleep(_TICK_SECONDS)
