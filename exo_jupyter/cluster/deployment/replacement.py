"""Finds out what replacing a running model would destroy, and whether its successor fits beside it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.cluster.owners import Owner
from exo_jupyter.planning.memory_sharing import Tenant
from exo_jupyter.planning.planner import LoadPlan
from exo_jupyter.protocol.errors import NameInUseError
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.client import Load
from exo_jupyter.protocol.status import NameInUse
from exo_jupyter.protocol.units import counted


def require_consent(request: Load, user: Owner | None, running: Sequence[Deployment]) -> None:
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


def name_in_use(options: LoadOptions, running: Sequence[Deployment]) -> NameInUse | None:
    """What a load with these options would meet in the `running` models of its name, if there are any."""
    if not running:
        return None
    differences = tuple(running[-1].differences(options))
    losses = dict.fromkeys(loss for each in running for loss in _losses(each, None)) if differences else {}
    return NameInUse(id=running[-1].id, same=not differences, differences=differences, losses=tuple(losses))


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


def _losses(deployment: Deployment, user: Owner | None) -> list[str]:
    info, losses = deployment.info(), []
    if deployment.users - {user}:
        losses.append("another kernel uses it" if user else "a kernel uses it")
    if info.held_caches:
        losses.append(f"{counted(info.held_caches, 'held cache')} would be lost")
    if info.running:
        losses.append("its running requests would be ended")
    if any(file.is_weights for file in deployment.altered_files()):
        losses.append("the weights that it runs are no longer on the disk")
    return losses
