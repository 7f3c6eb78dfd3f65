"""Asks the hosts which models their disks hold, and has them remove one."""

import asyncio
import difflib
import os
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from exo_jupyter.agent.leases import copies_folder, hub_cache_in, is_leased, repository_name
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.errors import HostError, RefusedError
from exo_jupyter.cluster.hosts.saved_hosts import resolve
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.protocol.errors import MODEL_IN_USE, ExoError
from exo_jupyter.protocol.messages import agent
from exo_jupyter.protocol.messages.client import ListStorage, RemoveStorage
from exo_jupyter.protocol.storage import HostStorage, StorageInfo, Stored

_DISK_SECONDS = 600  # a network file system may take minutes to list or delete large models


async def list_storage(request: ListStorage) -> StorageInfo:
    async with AgentPool(request.hub_settings) as pool:
        return StorageInfo(await _listed(pool, request))


async def remove_storage(request: RemoveStorage) -> StorageInfo:
    """Remove nothing if the model is in use anywhere, since hosts may share a disk but not its locks."""
    async with AgentPool(request.hub_settings) as pool:
        hosts = await _listed(pool, request)
        name = _meant(request.names, hosts)
        found = [(host, each) for host in hosts for each in hosts[host].models if each.name == name]
        if any(each.in_use for _, each in found):
            raise ExoError(
                f"{name} is in use by a model that is loaded or loading, so nothing was removed. Unload that "
                "first. It may belong to another server or script.",
                code=MODEL_IN_USE,
            )
        outcome = {host: each for host, each in hosts.items() if each.problem}
        for host in dict(found):  # in turn, so that a disk that they share is freed once
            outcome[host] = await _ask(pool, host, agent.RemoveStored(name))
    if not any(each.models for each in outcome.values()):
        raise ExoError("\n".join([f"{name} was not removed.", *StorageInfo(outcome).problems]))
    return StorageInfo(outcome)


async def downloaded(pool: AgentPool, sources: Sequence[str]) -> set[str]:
    """The sources of which the pool's hosts together have every file of one revision."""
    lacking: dict[tuple[str, str], list[set[str]]] = defaultdict(list)

    async def look(host: str) -> None:
        try:
            found = await pool.members[host].link.ask(agent.FindDownloads(tuple(sources)), agent.Downloads)
        except (HostError, RefusedError) as error:
            return pool.exclude(host, error)
        for source, revisions in found.lacking.items():
            for revision, files in revisions.items():
                lacking[source, revision].append(set(files))
        return None

    await all_of(map(look, list(pool.members)))
    return {source for (source, _), files in lacking.items() if not set.intersection(*files)}


async def _listed(pool: AgentPool, request: ListStorage | RemoveStorage) -> dict[str, HostStorage]:
    hosts = await asyncio.to_thread(resolve, request.hosts)
    await pool.gather(hosts)
    answers = await all_of(_ask(pool, host.address, agent.ListStored()) for host in hosts)
    hub_cache = hub_cache_in({**os.environ, **request.hub_settings})

    def judged(model: Stored) -> Stored:
        """A model that was loaded from this machine may need any host's copy, as at a relaunch."""
        here = (
            hub_cache / repository_name(model.name) if model.kind == "hub" else copies_folder() / model.name
        )
        return replace(model, in_use=model.in_use or is_leased(here))

    def judge_all() -> list[HostStorage]:
        return [replace(each, models=tuple(map(judged, each.models))) for each in answers]

    return dict(zip((host.address for host in hosts), await asyncio.to_thread(judge_all), strict=True))


async def _ask(pool: AgentPool, host: str, request: agent.ListStored | agent.RemoveStored) -> HostStorage:
    try:
        if host in pool.absent:
            raise pool.absent[host]
        return await pool.members[host].link.ask(request, HostStorage, _DISK_SECONDS)
    except HostError as error:
        return HostStorage(problem=f"{error.problem}. {error.fix}")
    except RefusedError as error:
        return HostStorage(problem=f"{error.last_line.rstrip('.')}.")


def _meant(names: Sequence[str], hosts: dict[str, HostStorage]) -> str:
    stored = {each.name for host in hosts.values() for each in host.models}
    if name := next(filter(stored.__contains__, names), None):
        return name
    typed = names[0]
    close = sorted(each for each in stored if each.rpartition("/")[2].lower().startswith(typed.lower()))
    if close := close or difflib.get_close_matches(typed, stored, n=1):
        remedy = f"Did you mean {' or '.join(close[:3])}?"
    else:
        remedy = "Give a name that `exo-jupyter storage` lists. A folder of your own is never removed."
    asked = ", ".join(host for host, each in hosts.items() if not each.problem) or "a host that answers"
    problem = f"Nothing is stored as {typed!r} on {asked}. {remedy}"
    raise ExoError("\n".join([problem, *StorageInfo(hosts).problems]))
