"""Works out how much of a host's memory a new model may take, beside those that are there."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.model_spec import less_headroom


@dataclass(frozen=True)
class Tenant:
    """One rank of a model that is loaded, or on its way."""

    model: str
    host: str
    reserved: int  # bytes, by its plan
    held: int  # now
    spare: int = 0  # what its plan left on the host


def usable_memory(host: Host, free: int, tenants: Iterable[Tenant], model: str, wired_limit: int = 0) -> int:
    """The bytes that `model` may take on a host. Ranks of that name are about to be replaced.

    `free` already lacks what `tenants` hold.
    A Mac has a `wired_limit`, which all its models share, and of which Metal does not say how much is taken.
    What is free there is only an estimate, so the host's `memory` takes its place.
    """
    reserved = 0
    for tenant in tenants:
        if tenant.host == host.address and tenant.model == model:
            free += tenant.held
        elif tenant.host == host.address:
            free -= max(0, tenant.reserved - tenant.held)
            reserved += tenant.reserved
    if wired_limit and host.memory:
        return max(0, min(host.memory, wired_limit) - reserved)
    limit = less_headroom(wired_limit) if wired_limit else host.memory
    return max(0, free if limit is None else min(free, limit - reserved))


def spare_shares(tenants: Iterable[Tenant]) -> dict[str, int]:
    """What each model on a host may add to its caches. `tenants` are in the order of their plans."""
    spare, models = {}, defaultdict(set)
    for tenant in tenants:
        spare[tenant.host] = tenant.spare  # the last plan took all the others into account
        models[tenant.host].add(tenant.model)
    return {host: max(0, spare[host]) // len(models[host]) for host in spare}
