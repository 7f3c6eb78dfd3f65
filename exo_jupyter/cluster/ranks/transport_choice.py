"""Chooses the transport for a placement, and says what the choice means."""

import asyncio
import subprocess
import sys
from collections.abc import Mapping, Sequence

from exo_jupyter.agent.programs import confined
from exo_jupyter.cluster.ranks.launchers import ucx_settings
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.transports import TransportChoice, TransportPlan

_PROBE_SECONDS = 20
_ONE_FLAG_AWAY = (
    "The ranks' traffic is encrypted. On a cluster or a private cable, --transport mpi has a shorter delay, "
    "and --transport ucx uses InfiniBand or RoCE."
)


async def choose_transport(
    choice: TransportChoice, hosts: Sequence[str], platforms: Mapping[str, str]
) -> TransportPlan:
    """The transport for ranks on `hosts`, one entry each. `auto` never takes one that exposes anything."""
    if len(hosts) == 1:  # it has nobody to talk to, and starts without mpirun
        return TransportPlan("encrypted" if choice == "auto" else choice)
    if choice == "encrypted":
        return TransportPlan(choice)
    if choice == "ucx" and (others := [host for host in hosts if not platforms[host].startswith("Linux")]):
        raise LoadError(
            f"UCX runs only on Linux, and {others[0]} is {platforms[others[0]]}. Leave out transport, or "
            "choose 'mpi'."
        )
    # UCX's settings may ask for devices and routes that a private network lacks.
    needs_devices = choice == "ucx" and bool(ucx_settings())
    if set(hosts) == {LOCALHOST} and not needs_devices and await asyncio.to_thread(can_confine):
        return TransportPlan("mpi" if choice == "auto" else choice, confined=True)
    apart = len(set(hosts)) > 1
    if choice == "auto":
        return TransportPlan("encrypted", note=_ONE_FLAG_AWAY if apart else "")
    reading = "can read and alter prompts and activations, and " if apart else ""
    exposure = (
        f"With transport={choice!r}, Open MPI listens on every interface, with neither encryption nor "
        f"authentication. Whoever reaches those ports {reading}may be able to start processes as you. "
        "Use it only on a network that you trust; the default exposes nothing."
    )
    return TransportPlan(choice, exposure=exposure)


def can_confine() -> bool:
    """Whether a private network can be made here. It is tried, since systems forbid it in several ways."""
    if sys.platform != "linux":
        return False
    try:
        trial = subprocess.run(confined([]), capture_output=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return trial.returncode == 0
