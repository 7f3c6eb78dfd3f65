"""Finds one checkpoint's files, and brings them to the hosts that need them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from exo_jupyter.agent.leases import Leases
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.model_log import LoadProgress
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.cluster.weights.header_cache import remember
from exo_jupyter.cluster.weights.local_folder import folder_manifest
from exo_jupyter.cluster.weights.transfer_plan import FileTransfer, TransferPlan, plan_transfers
from exo_jupyter.cluster.weights.verify import verify_copies
from exo_jupyter.protocol.files import Manifest
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.agent import Done, Stock, TakeStock
from exo_jupyter.protocol.messages.rank import Copying, Progress
from exo_jupyter.protocol.units import size

Needs = Mapping[str, set[str]]  # the names of the files that each host reads
_RETRY_SECONDS = 0.1


class Supply:
    """Supplies one source's files. It lists them once, so that every launch runs the same."""

    def __init__(
        self,
        options: LoadOptions,
        helper: Callable[..., Awaitable[Any]],
        progress: LoadProgress,
        leases: Leases,
        role: str = "",
    ) -> None:
        """`helper` is `run_helper`, with its environment and its log. `role` is such as "draft"."""
        self._options, self._helper, self._progress, self._leases = options, helper, progress, leases
        self._label, self._what = (role, f" {role}") if role else ("model", "")
        self._manifest: Manifest | None = None

    @property
    def manifest(self) -> Manifest:
        """After `list_files`."""
        assert self._manifest
        return self._manifest

    async def list_files(self) -> None:
        if self._manifest is None:
            on_progress = partial(self._progress.advance, self._label)
            while not self._leases.take(self._options.source, wait=False):
                on_progress(Progress("waiting for its removal from the disk to end"))
                await asyncio.sleep(_RETRY_SECONDS)
            on_progress(Progress("looking for its files"))
            if self._options.is_folder:
                self._manifest = await asyncio.to_thread(folder_manifest, self._options)
            else:
                module = "exo_jupyter.cluster.weights.fetch"
                self._manifest = await self._helper(module, Manifest, self._options, on_progress=on_progress)
        revision = self.manifest.revision
        self._progress.finish(self._label, f"revision {revision[:8]}" if revision else "a folder")

    async def take_stock(self, pool: AgentPool, needs: Needs) -> tuple[list[FileTransfer], dict[str, str]]:
        """The files that hosts lack, and the checkpoint's folder on each host."""
        hosts = sorted(pool.members, key=lambda host: host != LOCALHOST)
        asked = (pool.members[host].link.ask(TakeStock(self.manifest), Stock) for host in hosts)
        stocks = dict(zip(hosts, await all_of(asked), strict=True))
        return plan_transfers(self.manifest, needs, stocks), {host: stocks[host].folder for host in hosts}

    async def deliver(self, pool: AgentPool, needs: Needs) -> dict[str, str]:
        """Bring every host the files that it needs. Returns the checkpoint's folder on each."""
        await verify_copies(pool, self.manifest, needs, self._progress, f"verify{self._what}")
        due, folders = await self.take_stock(pool, needs)
        if due:
            labels = {
                host: f"download{self._what}" if host == LOCALHOST else f"copy{self._what} to {host}"
                for each in due
                for host in each.receivers
            }
            for label in labels.values():
                self._progress.advance(label, Progress("waiting"))

            def report(copying: Copying) -> None:
                self._progress.advance(labels[copying.host], copying.progress)

            involved = {*labels, *(host for each in due for host in each.holders)}
            request = TransferPlan(
                self.manifest, tuple(pool.members[host].link.host for host in involved), tuple(due)
            )
            await self._helper("exo_jupyter.cluster.weights.transfer", Done, request, on_progress=report)
            for host, label in labels.items():
                taken = sum(each.file.size for each in due if host in each.receivers)
                self._progress.finish(label, f"{size(taken)}, verified")
        remember(self.manifest, self._options.revision)
        return folders
