"""Follows the memory and health of this machine and the saved hosts, for as long as someone looks.

Each look at a host is a log-in, which may wake it or count towards a ban. So looks are rare, rarer after a
failure, and what the ranks have taken since the last one is worked out from their heartbeats. This
machine's free memory costs nothing to read, and is followed in between.
"""

import asyncio
import contextlib
import math
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from exo_jupyter.agent.host_report import free_memory
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.errors import HostError
from exo_jupyter.cluster.hosts.saved_hosts import read_saved, with_this_machine
from exo_jupyter.planning.memory_sharing import Tenant, usable_memory
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import LOCALHOST, Host, is_local
from exo_jupyter.protocol.messages.agent import HostReport
from exo_jupyter.protocol.status import HostInfo

_LIST_SECONDS = 2.0  # between readings of the saved list
_MEMORY_SECONDS = 1.0
# Free memory never stands still, and each change that is told has every open sidebar plan again.
_LEAST_CHANGE, _LEAST_CHANGED_BYTES = 0.02, 50_000_000
_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS = 60.0, 1800.0


@dataclass(frozen=True)
class _Look:
    found: HostReport | HostError
    held: int  # bytes, by the ranks there at the time
    time: float
    pause: float  # until the next

    def free(self, report: HostReport, held: int) -> int:
        """The host's free bytes, now that the ranks there hold `held`."""
        return min(report.total_memory, report.free_memory + self.held - held)


class HostMonitor:
    """Keeps the latest report of each host, for the sidebar and the routes.

    Attributes:
        problem: Why the saved hosts cannot be read.
    """

    def __init__(self, tenants: Callable[[], list[Tenant]]) -> None:
        self._tenants = tenants
        self._listed = [Host(LOCALHOST)]
        self._saved: set[str] = set()
        self._checks: dict[Host, asyncio.Task[None]] = {}  # the looks that someone has asked for
        self._list_turn = asyncio.Lock()
        self._looks: dict[Host, _Look] = {}
        self._turn = asyncio.Lock()
        self.problem = ""

    async def run(self) -> None:
        """Keep `hosts` up to date, until cancelled."""
        async with asyncio.TaskGroup() as tasks:  # apart, since a host may take long to time out
            tasks.create_task(_repeat(self._update, _LIST_SECONDS))
            tasks.create_task(_repeat(self._follow_memory, _MEMORY_SECONDS))

    async def refresh(self) -> tuple[HostInfo, ...]:
        """Look at every host now. Callers that come together share the looks."""
        await self._update(time.monotonic())
        return self.hosts()

    async def check(self, address: str) -> HostInfo | None:
        """Look at one host now, if it is listed. Callers that come meanwhile share the look."""
        async with self._list_turn:
            await self._read_list()
        if not (host := next((host for host in self._listed if host.address == address), None)):
            return None
        if host not in self._checks:
            self._checks[host] = asyncio.create_task(self._look([host]))
            self._checks[host].add_done_callback(lambda _: self._checks.pop(host))
        await self._checks[host]
        return self.info(host)

    @contextlib.asynccontextmanager
    async def editing(self) -> AsyncIterator[dict[str, HostInfo]]:
        """Gives the listed hosts to one who will change the saved list, and shows the change at once."""
        async with self._list_turn:
            await self._read_list()
            if self.problem:
                raise LoadError(self.problem)
            yield {host.address: self.info(host) for host in self._listed}
            await self._read_list()

    def info(self, host: Host) -> HostInfo:
        return self._info(host, self._tenants(), self._held()[host.address])

    def hosts(self) -> tuple[HostInfo, ...]:
        tenants, held = self._tenants(), self._held()
        watched = [self._info(host, tenants, held.pop(host.address, 0)) for host in self._listed]
        return (
            *watched,
            *(HostInfo(host=host, health="unwatched", model_memory=size) for host, size in held.items()),
        )

    def _info(self, host: Host, tenants: list[Tenant], held: int) -> HostInfo:
        saved, port = host.address in self._saved, _port(host)
        info = HostInfo(host=host.address, health="checking", saved=saved, port=port, model_memory=held)
        if not (look := self._looks.get(host)):
            return info
        is_checking = host in self._checks
        if isinstance(found := look.found, HostError):
            problem = f"{found.problem[:1].upper()}{found.problem[1:]}. {found.fix}"
            return info if is_checking else msgspec.structs.replace(info, health="down", problem=problem)
        usable = usable_memory(host, look.free(found, held), tenants, "", found.wired_limit)
        return msgspec.structs.replace(
            info,
            health="checking" if is_checking else "up",
            platform=found.platform,
            cores=found.cores,
            gpu=found.gpu,
            total_memory=found.total_memory,
            usable_memory=usable,
        )

    def _held(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for tenant in self._tenants():
            held[tenant.host] += tenant.held
        return held

    async def _update(self, stale_before: float = -math.inf) -> None:
        async with self._turn:
            async with self._list_turn:
                await self._read_list()
            due = [host for host in self._listed if self._is_due(host, stale_before)]
            await self._look([host for host in due if is_local(host)])  # first, since others may time out
            await self._look([host for host in due if not is_local(host)])

    async def _read_list(self) -> None:
        try:
            saved, self.problem = await asyncio.to_thread(read_saved), ""
        except LoadError as error:
            saved, self.problem = [], str(error)
        self._listed, self._saved = with_this_machine(saved), {host.address for host in saved}
        self._looks = {host: self._looks[host] for host in self._listed if host in self._looks}

    async def _follow_memory(self) -> None:
        here = next(filter(is_local, self._listed))
        look = self._looks.get(here)
        if (
            look
            and isinstance(report := look.found, HostReport)
            and (free := free_memory(report)) is not None
        ):
            held = self._held()[LOCALHOST]
            if abs(free - look.free(report, held)) > max(_LEAST_CHANGE * free, _LEAST_CHANGED_BYTES):
                self._looks[here] = replace(
                    look, found=msgspec.structs.replace(report, free_memory=free), held=held
                )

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


async def _repeat(work: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await work()
        await asyncio.sleep(seconds)


def _port(host: Host) -> int | None:
    found = re.search(
        r"(?:^| )(?:-p ?|-o ?port[= ])(\d{1,5})(?: |$)", " ".join(host.ssh_options), re.IGNORECASE
    )
    return int(found[1]) if found else None
