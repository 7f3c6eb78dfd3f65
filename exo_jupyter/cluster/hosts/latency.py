"""Times the delay between hosts for a plan, on the network that their ranks would use."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence

from exo_jupyter.cluster.hosts.agent_pool import AgentPool, PooledHost
from exo_jupyter.cluster.hosts.errors import HostError, NetworkError, RefusedError
from exo_jupyter.cluster.hosts.network import chosen_network, shared_networks
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.planning.slots import latencies_of
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.messages.agent import LinkSpeed, Listen, Listening, TimeLink

_MOST_FOR_ALL_PAIRS = 8


def pairs(hosts: Sequence[str]) -> list[tuple[str, str]]:
    """Among many hosts, those that are neighbours in the ring of ranks."""
    if len(hosts) <= _MOST_FOR_ALL_PAIRS:
        return list(itertools.combinations(hosts, 2))
    return list(itertools.pairwise([*hosts, hosts[0]]))


async def time_hosts(
    pool: AgentPool, hosts: Sequence[str], interface: str | None
) -> tuple[dict[str, float], str]:
    """Each host's latency in seconds, and a note for the plan if some links could not be timed.

    Such a link stops no load, whose ranks may not need it. A host that is lost meanwhile leaves the pool.
    """
    members = dict(pool.members)

    async def timed(pair: tuple[str, str]) -> float | None:
        try:
            return await _delay(members, pair, interface)
        except HostError as error:
            pool.exclude(error.host, error)
        except NetworkError:  # `interface` does not join these two
            pass
        return None

    delays = dict(zip(pairs(hosts), await all_of(map(timed, pairs(hosts))), strict=True))
    found = latencies_of({pair: delay for pair, delay in delays.items() if delay is not None})
    note = ""
    if untimed := [" and ".join(pair) for pair, delay in delays.items() if delay is None]:
        more = f", and {len(untimed) - 1} more," if len(untimed) > 1 else ""
        note = (
            f"The link between {untimed[0]}{more} could not be timed, so ranks may fail to connect there, "
            "and the expected speed is a guess. `%exo doctor` says why."
        )
    alone = len(hosts) == 1  # its ranks send nothing over a network
    return {host: found.get(host, 0.0 if alone else members[host].latency) for host in hosts}, note


async def _delay(
    members: Mapping[str, PooledHost], pair: tuple[str, str], interface: str | None
) -> float | None:
    """Seconds one way, on the first network that works, in the order in which a launch tries them."""
    far, near = pair  # as a rank calls those before it
    reports = {host: members[host].report for host in pair}
    if interface:
        networks = [chosen_network(interface, reports)]
    else:
        networks = shared_networks({LOCALHOST: members[LOCALHOST].report} | reports)
    for network in networks:
        with contextlib.suppress(RefusedError):
            peer = await members[far].link.ask(Listen(network.addresses[far]), Listening)
            request = TimeLink(network.addresses[near], peer, quick=True)
            return (await members[near].link.ask(request, LinkSpeed)).round_trip / 2
    return None
