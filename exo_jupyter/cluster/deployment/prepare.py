"""Prepares a launch: from a user's options to a plan, and from the plan to files on every host."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import msgspec

from exo_jupyter.agent.leases import Leases, hub_cache_in
from exo_jupyter.cluster import helper_process
from exo_jupyter.cluster.deployment.adapters import AdapterPreparation, PreparedAdapter
from exo_jupyter.cluster.deployment.draft import DraftPreparation
from exo_jupyter.cluster.deployment.surveys import survey_further
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.engines import engines_of
from exo_jupyter.cluster.hosts.errors import HostError, RefusedError
from exo_jupyter.cluster.hosts.latency import time_hosts
from exo_jupyter.cluster.hosts.saved_hosts import resolve
from exo_jupyter.cluster.model_log import LoadProgress
from exo_jupyter.cluster.ranks.transport_choice import choose_transport
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.cluster.weights.transfer_plan import needed_files
from exo_jupyter.planning.memory_sharing import Tenant, usable_memory
from exo_jupyter.planning.planner import CONTEXT_WORTH_A_HOST, LoadPlan, make_plan
from exo_jupyter.planning.slots import Arrangement, HostOffer, RankSlot, arrange, engine_choice, narrowed
from exo_jupyter.planning.summary import summarise
from exo_jupyter.plugins.registry import declaration_of
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import Manifest
from exo_jupyter.protocol.hosts import LOCALHOST, Host, is_local
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.agent import MEASURE_SECONDS, Done, MeasureSpeed, Speed
from exo_jupyter.protocol.messages.rank import AdapterFolder, DraftShard, Preflight, Progress
from exo_jupyter.protocol.model_spec import ModelFacts, Survey
from exo_jupyter.protocol.plans import PlanInfo
from exo_jupyter.protocol.surveys import Order, Surveyed

_UNTIMED_SPEED = 5e9  # bytes of weights a second, as on a modest CPU


@dataclass(frozen=True)
class Prepared:
    """All that a launch needs to know: the model's files and facts, and its plan."""

    manifest: Manifest  # of its own weights, which are the base's if its source is an adapter
    facts: ModelFacts
    plan: LoadPlan
    info: PlanInfo
    draft: Manifest | None
    adapters: tuple[PreparedAdapter, ...]

    @property
    def manifests(self) -> list[Manifest]:
        """Of all the files that decide its results."""
        return [self.manifest, *(each.manifest for each in self.adapters)]

    def identity(self, options: LoadOptions) -> str:
        """A digest of all that decides the model's results. Its split and its draft do not."""

        def state(manifest: Manifest) -> object:
            return manifest.revision or {file.name: (file.size, file.modified) for file in manifest.files}

        numerics = options.dtype, options.bits, options.cache_bits, options.trust_remote_code
        parts = [options.source, state(self.manifest), numerics, options.sampling]
        if self.adapters:
            parts += [
                self.manifest.source,
                {a.name: (a.manifest.source, state(a.manifest)) for a in self.adapters},
            ]
        facts = msgspec.json.encode(parts, order="sorted")
        return hashlib.sha256(facts).hexdigest()[:32]


class Supplied(NamedTuple):
    """Where a launch finds its files."""

    folders: dict[str, str]  # the model's, on each host
    draft: DraftShard | None
    adapters: dict[str, tuple[AdapterFolder, ...]]  # on each host


class Preparation:
    """Plans and supplies each launch of a model. It keeps what it learns, so that all run the same files."""

    def __init__(
        self,
        options: LoadOptions,
        hub_settings: Mapping[str, str],
        progress: LoadProgress,
        tenants: Callable[[], list[Tenant]],
    ) -> None:
        self._options = options
        self._progress = progress
        self._tenants = tenants
        environment = {**os.environ, **hub_settings, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self._helper = partial(helper_process.run_helper, environment=environment, log=progress.log)
        self._hosts: list[Host] = []
        leases = self._leases = Leases(hub_cache_in(environment))
        self._adapters = AdapterPreparation(options, self._helper, progress, leases)
        self._draft = DraftPreparation(options, self._helper, progress, leases) if options.draft else None
        self._surveyed = Surveyed()
        self._first: LoadPlan | None = None

    def close(self) -> None:
        """Let its files be removed from the disk again."""
        self._leases.release()

    async def plan_launch(self, pool: AgentPool, suspect: str | None = None) -> Prepared:
        """A plan that fits, or else LoadError. A relaunch does without a draft that it cannot have."""
        if not (self._draft and self._first):
            return await self._fitting(pool, suspect)
        try:
            prepared = await self._fitting(pool, suspect)
            await self._deliver_draft(pool, prepared.plan)
        except LoadError as error:
            prepared = await self._fitting(pool, suspect, with_draft=False)
            self._progress.finish("draft", f"left out. {error}")
        return prepared

    async def plan(
        self,
        pool: AgentPool,
        *,
        shunned: Collection[str] = (),
        estimate: bool = False,
        with_draft: bool = True,
        too_large: Collection[str] = (),
    ) -> Prepared:
        """Place the ranks. After the first call, and for saved hosts, an unreachable host is left out.

        `shunned` hosts are not even tried. With `estimate`, speeds are measured even for a single host.
        `auto` passes over the engines that are `too_large`.
        """
        again = partial(
            self.plan, pool, shunned=shunned, estimate=estimate, with_draft=with_draft, too_large=too_large
        )
        self._hosts = self._hosts or await asyncio.to_thread(resolve, self._options.hosts)
        hosts = [host for host in self._hosts if host.address not in shunned]
        listing = [each.list_files() for each in (self._adapters, self._draft) if each]
        await all_of([self._gather(pool, hosts), *listing])
        manifest = self._adapters.base.manifest
        present = [host.address for host in hosts if host.address in pool.members]
        latencies, link_note = await time_hosts(pool, present, self._options.interface)
        if any(host in pool.absent for host in present):
            return await again()
        machines = [
            self._offer(pool, host, latencies[host.address]) for host in hosts if host.address in pool.members
        ]
        if not machines:
            raise LoadError(" ".join(["No host is left.", *map(str, pool.absent.values())]))
        options = self._options
        if self._first and len(machines) < len(self._hosts):
            options = narrowed(options, self._first.ranks, machines)

        slots, facts, engine_note = await self._arrange(options, machines, too_large)
        used = {each.host: [slot.engine for slot in slots if slot.machine is each] for each in machines}
        if any(await all_of(pool.inspect_for(host, engines) for host, engines in used.items())):
            return await again()
        adapters = await self._adapters.survey(facts)
        by_layer = zip(*(each.facts.layer_bytes for each in adapters), strict=True)
        facts = msgspec.structs.replace(facts, adapter_bytes=tuple(map(sum, by_layer)))
        draft = await self._draft.survey(manifest, facts, slots) if self._draft and with_draft else None
        if estimate or len(machines) > 1:
            slots = await self._measured(pool, slots, facts)
            if any(machine.host in pool.absent for machine in machines):
                return await again()
        plan = make_plan(facts, slots, options, draft)
        # What fits without an extra must still load once that is installed.
        extras = {slot.engine for slot in slots if declaration_of(slot.engine).extra}
        if plan.problem and extras and options.engine == ("auto",):
            with contextlib.suppress(LoadError):
                if not (other := await again(too_large={*too_large, *extras})).plan.problem:
                    return other
        self._first = self._first or plan
        absent = dict.fromkeys(shunned, "it was lost") | {
            host: f"{error.problem}. {error.fix}" for host, error in pool.absent.items()
        }
        source = next((each.manifest for each in adapters if each.is_default), manifest)
        info = summarise(source, facts, plan, machines, absent, [engine_note, link_note])
        platforms = {host: member.report.platform for host, member in pool.members.items()}
        transport = await choose_transport(options.transport, [rank.host for rank in plan.ranks], platforms)
        info = msgspec.structs.replace(
            info,
            transport=transport,
            warning=" ".join(filter(None, [info.warning, *(each.facts.warning for each in adapters)])),
            adapters=tuple(each.name for each in adapters),
            base=None if source is manifest else manifest.source,
        )
        self._progress.finish("plan", f"{info.model_type}, {len(facts.layers)} layers")
        drafted = self._draft.manifest if self._draft and draft else None
        return Prepared(manifest, facts, plan, info, drafted, adapters)

    async def take_stock(self, pool: AgentPool, prepared: Prepared) -> None:
        """Raises LoadError if a host's disk is too small for the files that it lacks."""
        await self._adapters.base.take_stock(
            pool, needed_files(prepared.manifest, prepared.facts, prepared.plan.ranks)
        )
        await self._adapters.take_stock(pool, {rank.host for rank in prepared.plan.ranks})
        if self._draft and prepared.draft:
            await self._draft.take_stock(pool, prepared.plan.ranks[0].host)

    async def supply(self, pool: AgentPool, prepared: Prepared) -> Supplied:
        """Bring every host the files that its ranks need."""
        plan = prepared.plan
        needs = needed_files(prepared.manifest, prepared.facts, plan.ranks)
        adapters = await self._adapters.deliver(pool, needs)
        folders = await self._adapters.base.deliver(pool, needs)
        return Supplied(folders, await self._deliver_draft(pool, plan), adapters)

    async def preflight(self, prepared: Prepared) -> None:
        """Raises the LoadError that ranks would meet in the files, without taking memory for weights."""
        request = Preflight(
            model=prepared.manifest,
            draft=prepared.draft,
            adapters=tuple(each.folder_here() for each in prepared.adapters),
            description=prepared.facts.description,
            vocab_size=prepared.facts.structure.vocab_size,
            trust_remote_code=self._options.trust_remote_code,
        )
        on_progress = partial(self._progress.advance, "check")
        await self._helper("exo_jupyter.rank.preflight", Done, request, on_progress=on_progress)
        self._progress.finish("check", "the weights are whole, and the tokenizer loads")

    async def _fitting(self, pool: AgentPool, suspect: str | None, *, with_draft: bool = True) -> Prepared:
        """It avoids the host `suspect` if the others do well enough."""
        if suspect and self._first:
            with contextlib.suppress(LoadError):
                prepared = await self.plan(pool, shunned=[suspect], with_draft=with_draft)
                useful = min(self._first.limits.context, CONTEXT_WORTH_A_HOST)
                if not prepared.plan.problem and prepared.plan.limits.context >= useful:
                    return prepared
        prepared = await self.plan(pool, with_draft=with_draft)
        if prepared.plan.problem:
            raise LoadError("\n".join([prepared.plan.problem, *map(str, pool.absent.values())]))
        return prepared

    async def _deliver_draft(self, pool: AgentPool, plan: LoadPlan) -> DraftShard | None:
        if not (self._draft and plan.draft):
            return None
        return await self._draft.deliver(pool, plan.ranks[0].host, plan.draft)

    async def _gather(self, pool: AgentPool, hosts: Sequence[Host]) -> None:
        remote = [host.address for host in hosts if not is_local(host)]
        if remote:
            self._progress.advance("hosts", Progress(f"contacting {', '.join(remote)}"))
        await pool.gather(hosts)
        if pool.absent and self._options.hosts and not self._first:
            raise LoadError("\n".join(map(str, pool.absent.values())))
        if remote:
            reached = sum(host.address in pool.members for host in hosts)
            self._progress.finish("hosts", f"{reached} of {len(self._hosts)} can be used")

    async def _arrange(
        self, options: LoadOptions, machines: Sequence[HostOffer], too_large: Collection[str]
    ) -> Arrangement:
        choice = engine_choice(options, machines, has_adapters=self._adapters.are_wanted, too_large=too_large)
        while orders := choice.orders(self._surveyed):
            self._surveyed |= await survey_further(orders, self._run_survey)
        return arrange(options, machines, self._surveyed, choice)

    async def _run_survey(self, orders: tuple[Order, ...]) -> Surveyed:
        on_progress = partial(self._progress.advance, "plan")
        on_progress(Progress("reading the model's structure"))
        options, manifest = self._options, self._adapters.base.manifest
        request = Survey(
            folder=manifest.folder,
            headers=manifest.headers,
            dtype=options.dtype,
            trust_remote_code=options.trust_remote_code,
            bits=options.bits,
            cache_bits=options.cache_bits,
            strategy=options.strategy,
            orders=orders,
        )
        return await self._helper("exo_jupyter.engines.survey", Surveyed, request, on_progress=on_progress)

    def _offer(self, pool: AgentPool, host: Host, latency: float) -> HostOffer:
        report = pool.members[host.address].report
        usable = usable_memory(
            host, report.free_memory, self._tenants(), self._options.name, report.wired_limit
        )
        return HostOffer(
            host=host.address,
            total_memory=report.total_memory,
            usable_memory=usable,
            cores=report.cores,
            slots=host.slots,
            engines=engines_of(host, report, pool.members[LOCALHOST].report),
            latency=latency,
        )

    async def _measured(self, pool: AgentPool, slots: list[RankSlot], facts: ModelFacts) -> list[RankSlot]:
        self._progress.advance("plan", Progress("measuring speeds"))
        links = {host: member.link for host, member in pool.members.items()}
        bits = min((4, 8, 16), key=lambda each: abs(each - facts.bits))  # unpacking takes time too

        async def measured(slot: RankSlot) -> RankSlot:
            host, request = slot.machine.host, MeasureSpeed(slot.engine, slot.threads, bits=bits)
            try:
                speed = await links[host].ask(request, Speed, MEASURE_SECONDS)
            except (HostError, RefusedError) as error:
                pool.exclude(host, error)
                return slot
            return replace(slot, speed=speed.bytes_per_second)

        slots = await all_of(map(measured, slots))
        if len(slots) == 1:
            return slots
        # An engine that does not run the model that is timed counts as the slowest, so that it can be placed.
        slowest = min((slot.speed for slot in slots if slot.speed), default=_UNTIMED_SPEED)
        return [replace(slot, speed=slot.speed or slowest) for slot in slots]
