"""Answers a client's questions about hosts."""

import asyncio
import os
from collections.abc import Callable

from exo_jupyter.cluster.helpers import run_helper
from exo_jupyter.cluster.hosts.crew import Crew
from exo_jupyter.cluster.hosts.discovery import discover
from exo_jupyter.cluster.hosts.doctor import diagnose
from exo_jupyter.cluster.hosts.faults import update_advice
from exo_jupyter.cluster.hosts.saved import add_saved, read_saved, remove_saved, resolve
from exo_jupyter.cluster.hosts.setup import Order
from exo_jupyter.cluster.log import Log
from exo_jupyter.protocol import calls
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.control import Copied, Progress
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import Host, is_local


async def answer(question: calls.HostQuestion, on_progress: Callable[[Progress], None]) -> calls.HostResponse:
    # The saved list is used from a thread: another process may hold its lock, and a home may be on NFS.
    match question:
        case calls.ListHosts():
            return calls.SavedHosts(tuple(await asyncio.to_thread(read_saved)))
        case calls.AddHost(host):
            return calls.SavedHosts(tuple(await asyncio.to_thread(add_saved, host)))
        case calls.RemoveHost(address):
            return calls.SavedHosts(tuple(await asyncio.to_thread(remove_saved, address)))
        case calls.Discover():
            return calls.Discovered(tuple(await discover()))
        case calls.Diagnose(hosts):
            return await diagnose(await asyncio.to_thread(resolve, hosts), question, on_progress)
        case calls.SetUp(host):
            return calls.Installed(await _set_up(host, on_progress))


async def _set_up(given: Host, on_progress: Callable[[Progress], None]) -> str:
    if is_local(given):
        raise LoadError("localhost uses Jupyter's own Python, and needs no setup. Name another machine.")
    if given.slurm_job:
        raise LoadError(f"Setup does not work through Slurm. {update_advice(given)}")
    host, as_saved = await asyncio.to_thread(resolve, [given, Host(given.address)])
    order = Order(host, build(), tuple({each.python for each in (host, as_saved) if each.python}))
    on_progress(Progress(f"contacting {host.address}"))
    module = "exo_jupyter.cluster.hosts.setup"
    await run_helper(module, Copied, order, environment=os.environ, log=Log(), on_progress=on_progress)
    on_progress(Progress("connecting as a load would"))
    crew = Crew({})
    try:
        await crew.gather([host])
    finally:
        await crew.close(patience=1)
    if host.address in crew.absent:
        raise crew.absent[host.address]
    return crew.members[host.address].report.python
