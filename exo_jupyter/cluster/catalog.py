"""Tells which models of the catalog fit the hosts as they are now."""

import asyncio
from collections.abc import Callable

from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.saved_hosts import resolve
from exo_jupyter.config.load_options import default_name
from exo_jupyter.planning.estimates import estimate
from exo_jupyter.planning.memory_sharing import Tenant, usable_memory
from exo_jupyter.protocol.cards import CatalogInfo
from exo_jupyter.protocol.messages.client import FitCards
from exo_jupyter.protocol.plans import PlannedHostInfo


async def fit_cards(request: FitCards, tenants: Callable[[], list[Tenant]]) -> CatalogInfo:
    hosts = await asyncio.to_thread(resolve, request.hosts)
    async with AgentPool({}) as pool:
        await pool.gather(hosts)
    reports = {host: pool.members[host.address].report for host in hosts if host.address in pool.members}
    present = tenants()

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
    absent = [PlannedHostInfo(host=host, left_out=f"{e.problem}. {e.fix}") for host, e in pool.absent.items()]
    fits = tuple(estimate(card, usable(default_name(card.id))) for card in cards)
    return CatalogInfo(fits, (*reached, *absent), request.problems)
