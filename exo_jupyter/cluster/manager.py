"""The Manager knows which models exist, under which names, and who uses them.

What a load owns, from the top: the Manager has a Deployment for each model, which has one Job at a time.
A Job's Launcher starts its ranks, as ProcessTrees here and through the agents elsewhere.
"""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.cluster.deployment.prepare import Preparation, Prepared
from exo_jupyter.cluster.deployment.replacement import fits_beside, require_consent
from exo_jupyter.cluster.failure_log import FailureLog
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.monitor import HostMonitor
from exo_jupyter.cluster.hosts.saved_hosts import resolve
from exo_jupyter.cluster.model_log import LoadProgress, ModelLog
from exo_jupyter.cluster.owners import Owner
from exo_jupyter.cluster.storage import downloaded
from exo_jupyter.cluster.succession import Succession
from exo_jupyter.config.load_options import default_name
from exo_jupyter.planning.estimates import estimate
from exo_jupyter.planning.memory_sharing import Tenant, spare_shares, usable_memory
from exo_jupyter.protocol.cards import CatalogInfo
from exo_jupyter.protocol.errors import LOAD_CANCELLED, LOAD_SUPERSEDED, ExoError, LoadError, RequestError
from exo_jupyter.protocol.messages.client import Described, FitCards, Load, MakePlan, ModelRef
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.plans import PlanInfo, PlannedHostInfo
from exo_jupyter.protocol.status import LogLine, ModelInfo, Snapshot

_REMEMBERED = 32  # ended models, for their logs and for telling old handles what became of them

_OnFailure = Callable[[Deployment, ExoError], None]


class Manager:
    """Loads, replaces and unloads models, on its own event loop only. A `user` stands for one client."""

    def __init__(self) -> None:
        self._listed: list[Deployment] = []  # oldest first; a name repeats while a replacement is prepared
        self._ended: deque[Deployment] = deque(maxlen=_REMEMBERED)
        self._waiting: Counter[Deployment] = Counter()  # calls of `load` that wait for each
        self._removals: set[asyncio.Task[None]] = set()
        self._catalogs = asyncio.Semaphore(4)  # each starts a process for every host
        self.monitor = HostMonitor(self._tenants)
        self.failures = FailureLog()

    async def load(
        self,
        request: Load,
        user: Owner | None = None,
        on_progress: Callable[[ModelInfo], None] | None = None,
        on_failure: _OnFailure | None = None,
    ) -> Described:
        """Return once the model is ready. Cancelling stops the load, unless another caller waits too.

        A model that it replaces ends only then. If the load fails or is cancelled, that one stays.
        `on_failure` hears of a failure at once, while the error waits until that one is back.
        """
        deployment = self._running_as(request, user)
        started = deployment is None
        if deployment is None:
            steps = partial(self._make_room, request, user), partial(self._take_over, request, user)
            deployment = Deployment(request.options, request.hub_settings, *steps, self._tenants)
            self._listed.append(deployment)
        if user:
            deployment.users.add(user)
        if not deployment.settled.is_set():
            await self._wait_for(deployment, on_progress, on_failure)
        return Described(deployment.info(), started)

    async def plan(self, request: MakePlan) -> PlanInfo:
        """What `load` would do now. It starts no rank and fetches no weights."""
        preparation = Preparation(
            request.options, request.hub_settings, LoadProgress(ModelLog()), self._tenants
        )
        with contextlib.closing(preparation):
            async with AgentPool(request.hub_settings) as pool:
                prepared = await preparation.plan(pool, estimate=True)
                if not prepared.plan.problem:
                    try:
                        await preparation.take_stock(pool, prepared)
                    except LoadError as error:  # a disk is too small
                        return msgspec.structs.replace(prepared.info, problem=str(error))
                return prepared.info

    async def catalog(self, request: FitCards) -> CatalogInfo:
        """Which of the cards' models fit the hosts as they are now, and which are downloaded."""
        async with self._catalogs, AgentPool(request.hub_settings) as pool:
            hosts = await asyncio.to_thread(resolve, request.hosts)
            await pool.gather(hosts)
            at_hand = await downloaded(pool, [card.id for card in request.cards])
        reports = {host: pool.members[host.address].report for host in hosts if host.address in pool.members}
        present = self._tenants()

        def usable(model: str) -> dict[str, int]:
            return {
                host.address: usable_memory(host, report.free_memory, present, model, report.wired_limit)
                for host, report in reports.items()
            }

        cards = sorted(request.cards, key=lambda card: (card.bytes or 0, card.name))
        free = usable("")
        reached = [
            PlannedHostInfo(host=h.address, total_memory=each.total_memory, usable_memory=free[h.address])
            for h, each in reports.items()
        ]
        absent = [
            PlannedHostInfo(host=host, left_out=f"{e.problem}. {e.fix}") for host, e in pool.absent.items()
        ]
        estimates = (estimate(card, usable(default_name(card.id))) for card in cards)
        fits = tuple(msgspec.structs.replace(fit, downloaded=fit.card.id in at_hand) for fit in estimates)
        return CatalogInfo(fits, (*reached, *absent), request.problems)

    async def unload(
        self, target: ModelRef, user: Owner | None = None, *, if_unshared: bool = False
    ) -> Described:
        """Stop a model and wait for its end. Cancelling a replacement brings back what made room for it."""
        found = self.find(target)
        if if_unshared and not found.ending and found.users - {user}:
            raise ExoError(f"Another kernel uses {target.name!r}. To stop it all the same, give its name.")
        named = [] if target.id else self._named(found.options.name)
        doomed = {found, *(each for each in named if each.suspended_for is not found)}
        await asyncio.gather(
            *(self._remove(each, "was unloaded. Load it again to use it") for each in doomed)
        )
        return Described(found.info())

    def revoke(self, ticket: str) -> bool:
        """Cancel the request with this ticket, and return whether there is one."""
        return any(deployment.revoke(ticket) for deployment in self._listed)

    def snapshot(self) -> Snapshot:
        models = tuple(map(self.describe, self._listed))
        return Snapshot(models, self.monitor.hosts(), self.monitor.problem, self.failures.listed())

    def describe(self, deployment: Deployment) -> ModelInfo:
        """Its info, with the load that it will replace: a running one before one that has failed."""
        older = self._rivals(deployment) or [
            each for each in self._predecessors(deployment) if each.has_failed
        ]
        replaces = older[-1].id if older and deployment.status == "loading" else None
        return msgspec.structs.replace(deployment.info(), replaces=replaces)

    def name_owners(self, notebooks: Mapping[str, str]) -> None:
        """Call each kernel by its notebook's present path. `notebooks` has them by kernel id."""
        for deployment in self._listed:
            for user in deployment.users:
                user.name = notebooks.get(user.kernel) or user.name

    def models(self) -> list[ModelInfo]:
        names = dict.fromkeys(deployment.options.name for deployment in self._listed)
        return [self.describe(self.find(ModelRef(name))) for name in names]

    def find(self, target: ModelRef) -> Deployment:
        named = self._named(target.name) or ([] if target.id else self._known_as(target.name))
        if target.id is None and named:
            alive = [deployment for deployment in named if not deployment.ending] or named[-1:]
            return next((deployment for deployment in alive if not deployment.suspended_for), alive[-1])
        for deployment in (*named, *self._ended):
            if deployment.id == target.id:
                return deployment
        names = ", ".join(sorted({repr(deployment.options.name) for deployment in self._listed}))
        if target.id:
            raise RequestError(f"The model {target.name!r} was unloaded. Load it again to use it.")
        remedy = f"The loaded models are {names}." if names else "Load one first."
        raise ExoError(f"No model named {target.name!r} is loaded. {remedy}")

    def by_id(self, load_id: str) -> Deployment | None:
        return next((each for each in (*self._listed, *self._ended) if each.id == load_id), None)

    def holders(self, name: str) -> list[Deployment]:
        """The loads that have this name or are about to take it, oldest first."""
        return [deployment for deployment in self._named(name) if not deployment.ending]

    def succession(self, target: ModelRef) -> Succession:
        return Succession(target, self._listed, self._ended)

    def follow(self, target: ModelRef) -> Deployment:
        """Like `find`, but a load that has ended gives way to a later one of the same model."""
        return (target.id and self.succession(target).latest) or self.find(target)

    def logs(self, target: ModelRef) -> list[LogLine]:
        """A model's log, also if it has ended or its load has failed."""
        name = target.name
        ended = [each for each in self._ended if each.options.name == name or each.options.is_known_as(name)]
        gone = target.id is None and ended and not (self._named(name) or self._known_as(name))
        return list((ended[-1] if gone else self.find(target)).log.lines)

    def is_busy(self) -> bool:
        """Whether any model is loading or has requests. Safe from any thread."""
        return any(deployment.is_busy for deployment in tuple(self._listed))

    def forget(self, user: Owner) -> None:
        for deployment in self._listed:
            deployment.forget(user)

    async def close(self) -> None:
        await asyncio.gather(*(self._remove(each, "was stopped with its Manager") for each in self._listed))

    def _tenants(self) -> list[Tenant]:
        planned = sorted(self._listed, key=lambda deployment: deployment.planned_at)
        return [tenant for deployment in planned for tenant in deployment.tenants()]

    def _share_memory(self) -> None:
        shares = spare_shares(self._tenants())
        for deployment in self._listed:
            deployment.use_spare_memory(shares)

    def _named(self, name: str) -> list[Deployment]:
        return [deployment for deployment in self._listed if deployment.options.name == name]

    def _known_as(self, alias: str) -> list[Deployment]:
        known = [deployment for deployment in self._listed if deployment.options.is_known_as(alias)]
        if len(names := sorted({repr(deployment.options.name) for deployment in known})) > 1:
            raise ExoError(
                f"{alias!r} is loaded more than once, as {', '.join(names)}. Give one of these names."
            )
        return known

    def _running_as(self, request: Load, user: Owner | None) -> Deployment | None:
        """The model that is what `request` asks for. Raises if another is in its way."""
        options = request.options
        alive = self.holders(options.name)
        if alive and not alive[-1].differences(options):
            return alive[-1]
        require_consent(request, user, alive)
        return None

    async def _wait_for(
        self,
        deployment: Deployment,
        on_progress: Callable[[ModelInfo], None] | None,
        on_failure: _OnFailure | None,
    ) -> None:
        def report() -> None:
            if on_progress:
                on_progress(deployment.info())

        predecessors = self._predecessors(deployment)
        self._waiting[deployment] += 1
        deployment.progress.watchers.add(report)
        try:
            report()
            await deployment.settled.wait()
            if on_failure and deployment.ending and deployment.has_failed:
                on_failure(deployment, deployment.ending.error())
        finally:
            deployment.progress.watchers.discard(report)
            self._waiting -= Counter([deployment])
            if deployment.status not in ("ready", "restarting") and (
                deployment.ending or deployment not in self._waiting
            ):
                await self._remove(deployment, "was cancelled while it loaded")
        if deployment.ending:
            fates = await self._fate_of(predecessors) if deployment.has_failed else []
            raise LoadError("\n".join([deployment.ending.message, *fates]), code=deployment.ending.code)
        await asyncio.gather(*(self._replace(each) for each in predecessors))

    async def _fate_of(self, predecessors: list[Deployment]) -> list[str]:
        """After a load has failed: waits for the model that made room for it, and says how that stands."""
        sentences = []
        for each in predecessors:
            if each.ending or each.suspended_for or each.status == "loading":
                continue
            await each.recovered()
            if each.ending:
                sentences.append(f"The earlier model could not be brought back. {each.ending.message}")
            else:
                sentences.append(f"The earlier {each.options.name!r} is still loaded.")
        return sentences

    def _predecessors(self, newcomer: Deployment) -> list[Deployment]:
        named = self._named(newcomer.options.name)
        return named[: named.index(newcomer)] if newcomer in named else []

    def _rivals(self, newcomer: Deployment) -> list[Deployment]:
        return [each for each in self._predecessors(newcomer) if not each.ending]

    async def _make_room(
        self, request: Load, user: Owner | None, newcomer: Deployment, prepared: Prepared
    ) -> None:
        """Suspend the newcomer's rivals if it cannot start beside them, which is the surest check."""
        require_consent(request, user, self._rivals(newcomer))  # a download takes long enough for new work
        idle = [each for each in self._predecessors(newcomer) if each.ending or each.status == "loading"]
        await asyncio.gather(*map(self._replace, idle))
        for each in self._rivals(newcomer):
            if each.status != "ready" or not fits_beside(prepared.plan, each.tenants()):
                await newcomer.preparation.preflight(prepared)
                require_consent(request, user, self._rivals(newcomer))
                newcomer.progress.advance("room", Progress("stopping the running model's ranks"))
                await each.suspend(newcomer)
                newcomer.progress.finish("room", "the running model waits until this one is ready")
        self._share_memory()

    def _take_over(self, request: Load, user: Owner | None, newcomer: Deployment) -> None:
        """End the newcomer's predecessors. It never waits, so no interrupt can come in between."""
        require_consent(request, user, self._rivals(newcomer))
        for each in self._predecessors(newcomer):
            self._replace(each)

    def _replace(self, older: Deployment) -> asyncio.Future[None]:
        older.was_replaced |= not older.ending
        reason = f"was replaced by a later load. Use exo.get({older.options.name!r})"
        return self._remove(older, reason, LOAD_SUPERSEDED)

    def _remove(
        self, deployment: Deployment, reason: str, code: str = LOAD_CANCELLED
    ) -> asyncio.Future[None]:
        """End a model and unlist it. That goes on even if whoever waits for it is cancelled."""

        async def finish() -> None:
            await deployment.ended()
            if deployment in self._listed:
                self._listed.remove(deployment)
                self._ended.append(deployment)
                deployment.users.clear()
                for each in self._listed:
                    if each.suspended_for is deployment and not each.ending:
                        each.resume()
                self._share_memory()

        deployment.end(reason, code)
        removal = asyncio.create_task(finish())
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)
        return asyncio.shield(removal)
