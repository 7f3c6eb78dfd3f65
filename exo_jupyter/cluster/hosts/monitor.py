"""Follows the memory and health of this machine and the saved hosts, for as long as someone looks.

Each look at a host is a log-in, which may wake it or count towards a ban. So looks are rare, rarer after a
failure, and what the ranks have taken since the last one is worked out from their heartbeats.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.errors import HostError
from exo_jupyter.cluster.hosts.saved_hosts import resolve
from exo_jupyter.planning.memory_sharing import Tenant, usable_memory
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import LOCALHOST, Host, is_local
from exo_jupyter.protocol.messages.agent import HostReport
from exo_jupyter.protocol.status import HostInfo

_LIST_SECONDS = 2.0  # between readings of the saved list
_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS = 60.0, 1800.0


@dataclass(frozen=True)
class _Look:
    found: HostReport | HostError
    held: int  # bytes, by the ranks there at the time
    time: float
    pause: float  # until the next


class HostMonitor:
    """Keeps the latest report of each host, for the sidebar and the routes.

    Attributes:
        problem: Why the saved hosts cannot be read.
    """

    def __init__(self, tenants: Callable[[], list[Tenant]]) -> None:
        self._tenants = tenants
        self._listed = [Host(LOCALHOST)]
        self._looks: dict[Host, _Look] = {}
        self._turn = asyncio.Lock()
        self.problem = ""

    async def run(self) -> None:
        """Keep `hosts` up to date, until cancelled."""
        while True:
            await self._update()
            await asyncio.sleep(_LIST_SECONDS)

    async def refresh(self) -> tuple[HostInfo, ...]:
        """Look at every host now. Callers that come together share the looks."""
        await self._update(time.monotonic())
        return self.hosts()

    def hosts(self) -> tuple[HostInfo, ...]:
        tenants, held = self._tenants(), self._held()
        watched = [self._info(host, tenants, held.pop(host.address, 0)) for host in self._listed]
        return (
            *watched,
            *(HostInfo(host=host, health="unwatched", model_memory=size) for host, size in held.items()),
        )

    def _info(self, host: Host, tenants: list[Tenant], held: int) -> HostInfo:
        if not (look := self._looks.get(host)):
            return HostInfo(host=host.address, health="checking", model_memory=held)
        if isinstance(found := look.found, HostError):
            problem = f"{found.problem[:1].upper()}{found.problem[1:]}. {found.fix}"
            return HostInfo(host=host.address, health="down", problem=problem, model_memory=held)
        free = min(found.total_memory, found.free_memory + look.held - held)
        usable = usable_memory(host, free, tenants, "", found.wired_limit)
        return HostInfo(
            host=host.address,
            health="up",
            platform=found.platform,
            cores=found.cores,
            gpu=found.gpu,
            total_memory=found.total_memory,
            model_memory=held,
            usable_memory=usable,
        )

    def _held(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for tenant in self._tenants():
            held[tenant.host] += tenant.held
        return held

    async def _update(self, stale_before: float = -math.inf) -> None:
        async with self._turn:
            try:
                self._listed, self.problem = await asyncio.to_thread(resolve, None), ""
            except LoadError as error:
                self._listed, self.problem = [Host(LOCALHOST)], str(error)
            self._looks = {host: self._looks[host] for host in self._listed if host in self._looks}
            due = [host for host in self._listed if self._is_due(host, stale_before)]
            await self._look([host for host in due if is_local(host)])  # first, since others may time out
            await self._look([host for host in due if not is_local(host)])

    def _is_due(self, host: Host, stale_before: float) -> bool:
        look = self._looks.get(host)
        return not look or look.time < stale_before or time.monotonic() > look.time + look.pause

    async def _look(self, hosts: Sequence[Host]) -> None:
        if not hosts:
            return
        async with AgentPool({}) as pool:
            with contextlib.suppress(HostError):  # this machine's agent failed; `absent` says why
                await pool.gather(hosts)
        held = self._held()
        for host in hosts:
            found = pool.absent.get(host.address) or pool.members[host.address].report
            pause = _LOOK_SECONDS
            if isinstance(found, HostError) and host in self._looks:
                pause = min(2 * self._looks[host].pause, _LONGEST_PAUSE_SECONDS)
            self._looks[host] = _Look(found, held[host.address], time.monotonic(), pause)
