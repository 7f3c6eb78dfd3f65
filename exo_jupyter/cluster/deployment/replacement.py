"""Finds out what replacing a running model would destroy, and whether its successor fits beside it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.planning.memory_sharing import Tenant
from exo_jupyter.planning.planner import LoadPlan
from exo_jupyter.protocol.errors import NameInUseError
from exo_jupyter.protocol.messages.client import Load
from exo_jupyter.protocol.units import counted


def require_consent(request: Load, user: object, running: Sequence[Deployment]) -> None:
    """Raises NameInUseError unless `request` may take the name of the `running` models."""
    if request.replace == "always" or not running:
        return
    options = request.options
    losses = dict.fromkeys(loss for each in running for loss in _losses(each, user))
    is_another = any(each.options.source != options.source for each in running)
    if request.replace == "never" or losses or is_another:
        differences = running[-1].differences(options) or ["other options"]
        raise NameInUseError(
            f"{options.name!r} is already loaded with {', '.join(differences)}"
            f"{''.join(f', and {loss}' for loss in losses)}. Pass replace=True (--replace) to "
            "reload it for everyone, or choose another name (--name)."
        )


def fits_beside(plan: LoadPlan, tenants: Iterable[Tenant]) -> bool:
    """Whether ranks can start while those of `tenants` still run, whose memory `plan` has counted as free.

    They need no room for caches yet: until the others are gone they only warm up.
    """
    room = Counter(plan.spare)
    for rank in plan.ranks:
        room[rank.host] += rank.cache_bytes
    for tenant in tenants:
        room[tenant.host] -= max(tenant.reserved, tenant.held)
    return all(room[rank.host] >= 0 for rank in plan.ranks)


def _losses(deployment: Deployment, user: object) -> list[str]:
    info, losses = deployment.info(), []
    if deployment.users - {user}:
        losses.append("another kernel uses it")
    if info.held_caches:
        losses.append(f"{counted(info.held_caches, 'held cache')} would be lost")
    if info.running:
        losses.append("its running requests would be ended")
    if any(file.is_weights for file in deployment.altered_files()):
        losses.append("the weights that it runs are no longer on the disk")
    return losses
