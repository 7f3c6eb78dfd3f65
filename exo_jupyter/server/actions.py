"""Carries out what the routes ask of a model: on the load that the caller saw, once, and keeping failures.

All of it runs on the Manager's loop, so that nothing comes between a check and its action.
"""

import asyncio
import time
import weakref

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.cluster.manager import Manager
from exo_jupyter.protocol.errors import LOAD_CANCELLED, LOAD_SUPERSEDED, ExoError, LoadError
from exo_jupyter.protocol.messages.client import Described, Load, ModelRef
from exo_jupyter.protocol.status import FailedAction, ModelInfo
from exo_jupyter.server.base import RouteError
from exo_jupyter.server.bodies import LoadBody

MODEL_CHANGED = "model_changed"


def shown(manager: Manager, target: ModelRef, *, or_ended: bool = False) -> Deployment:
    """The load with the target's id and no other or, if it has none, whichever has the name."""
    if target.id is None:
        return manager.find(target)
    found = manager.by_id(target.id)
    if found and found.options.name == target.name and (or_ended or found.status != "stopped"):
        return found
    raise _changed(target.name, "unloaded or replaced")


class Actions:
    """Loads and restarts models for callers who may have left by the time that it fails."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._restarts: dict[Deployment, asyncio.Task[ModelInfo]] = {}  # those under way
        self._failure_of: weakref.WeakKeyDictionary[Deployment, str] = weakref.WeakKeyDictionary()

    async def load(self, body: LoadBody) -> Described:
        holders = self._manager.holders(body.options.name)
        is_replacing = bool(holders and holders[-1].differences(body.options))
        if is_replacing and isinstance(body.replace, str) and body.replace != holders[-1].id:
            raise _changed(body.options.name, "loaded again")
        request = Load(body.options, "always" if body.replace else "never", {})
        return await self._load(request, "replace" if is_replacing else "load", body)

    async def unload(self, target: ModelRef, *, only_loading: bool) -> None:
        """One who cancels a load has not agreed to lose a model that has come into use since."""
        found = shown(self._manager, target)
        if only_loading and found.status in ("ready", "restarting") and found.action != "unloading":
            raise _changed(target.name, "made ready")
        await self._manager.unload(target)

    async def restart(self, target: ModelRef) -> ModelInfo:
        """Begin a restart, once it has been checked. Callers who come meanwhile get the same answer."""
        found = shown(self._manager, target)
        if found.action == "unloading":
            raise _changed(target.name, "unloaded or replaced")
        if found not in self._restarts:
            task = self._restarts[found] = asyncio.create_task(self._restart(found))
            task.add_done_callback(lambda _: self._restarts.pop(found))
        return await self._restarts[found]

    async def _restart(self, found: Deployment) -> ModelInfo:
        if found.status == "failed":
            with found.being_loaded_again():
                request = Load(found.options, "never", dict(found.hub_settings))
                return (await self._load(request, "restart")).info
        began = time.time()
        try:
            await found.restart()
        except LoadError as error:
            lines = (line for line in found.log.lines if line.time >= began)
            failure = self._manager.failures.add(found.options.name, "restart", str(error), lines)
            raise RouteError(422, error, failure=failure) from None
        return found.info()

    async def _load(self, request: Load, action: FailedAction, body: LoadBody | None = None) -> Described:
        failure = None
        explain = body.explain if body else str

        def keep(failed: Deployment, error: ExoError) -> None:
            nonlocal failure
            if failed not in self._failure_of:  # else another caller has waited for the same load
                self._failure_of[failed] = self._manager.failures.add(
                    request.options.name,
                    action,
                    explain(error),
                    failed.log.lines,
                    body.shown if body else None,
                )
            failure = self._failure_of[failed]

        try:
            return await self._manager.load(request, on_failure=keep)
        except LoadError as error:
            if failure:
                raise RouteError(422, explain(error), failure=failure) from None
            if error.code in (LOAD_CANCELLED, LOAD_SUPERSEDED):
                raise RouteError(422, error, code=error.code) from None
            raise


def _changed(name: str, how: str) -> RouteError:
    message = f"{name!r} was {how} in the meantime, so nothing was done. Look at the models as they are now."
    return RouteError(409, message, code=MODEL_CHANGED)
