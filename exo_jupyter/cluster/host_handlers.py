"""Answers a client's questions about hosts."""

import asyncio
import os
from collections.abc import Callable

from exo_jupyter.cluster import helper_process
from exo_jupyter.cluster.doctor import diagnose
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.discovery import discover
from exo_jupyter.cluster.hosts.errors import update_advice
from exo_jupyter.cluster.hosts.provision import ProvisionRequest
from exo_jupyter.cluster.hosts.saved_hosts import add_saved, read_saved, remove_saved, resolve
from exo_jupyter.cluster.model_log import ModelLog
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import Host, is_local
from exo_jupyter.protocol.messages import client
from exo_jupyter.protocol.messages.rank import Copied, Progress


async def answer(
    question: client.HostQuestion, on_progress: Callable[[Progress], None]
) -> client.HostResponse:
    # The saved list is used from a thread: another process may hold its lock, and a home may be on NFS.
    match question:
        case client.ListHosts():
            return client.SavedHosts(tuple(await asyncio.to_thread(read_saved)))
        case client.AddHost(host):
            return client.SavedHosts(tuple(await asyncio.to_thread(add_saved, host)))
        case client.RemoveHost(address):
            return client.SavedHosts(tuple(await asyncio.to_thread(remove_saved, address)))
        case client.Discover():
            return client.Discovered(tuple(await discover()))
        case client.Diagnose(hosts):
            return await diagnose(await asyncio.to_thread(resolve, hosts), question, on_progress)
        case client.SetUp(host):
            return client.Installed(await _set_up(host, on_progress))


async def _set_up(given: Host, on_progress: Callable[[Progress], None]) -> str:
    if is_local(given):
        raise LoadError("localhost uses Jupyter's own Python, and needs no setup. Name another machine.")
    if given.slurm_job:
        raise LoadError(f"Setup does not work through Slurm. {update_advice(given)}")
    host, as_saved = await asyncio.to_thread(resolve, [given, Host(given.address)])
    request = ProvisionRequest(
        host, build(), tuple({each.python for each in (host, as_saved) if each.python})
    )
    on_progress(Progress(f"contacting {host.address}"))
    module = "exo_jupyter.cluster.hosts.provision"
    await helper_process.run_helper(
        module, Copied, request, environment=os.environ, log=ModelLog(), on_progress=on_progress
    )
    on_progress(Progress("connecting as a load would"))
    pool = AgentPool({})
    try:
        return (await pool.require(host)).report.python
    finally:
        await pool.close(patience=1)
