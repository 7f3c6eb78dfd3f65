"""The helper process that brings files to the hosts that lack them.

Each is read once, from a host that has it or else from the Hub. A file that this machine needs is downloaded
by `hf_hub_download`, which resumes nothing, so only the rest of a broken download is read by our own code.
Any other file is written to all its receivers as it passes through this machine's memory. So the hosts need
neither the internet nor keys to one another, and this machine needs no room for their files.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection
from types import ModuleType

from exo_jupyter.agent.model_store import ModelStore
from exo_jupyter.cluster.hosts.agent_link import AgentLink
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.cluster.weights.transfer_plan import FileTransfer, TransferPlan, hash_seconds
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.messages import agent
from exo_jupyter.protocol.messages.helper import serve, tell
from exo_jupyter.protocol.messages.rank import Copying, Progress

_BLOCK = 2**21
_BLOCK_SECONDS = 120
_REPORT_SECONDS = 0.1
_REMINDER_SECONDS = 10
_HUB_PAUSES = (0.5, 1, 2, 4, 8, 15, 30)  # seconds between tries that gain no byte


class _Transfer:
    def __init__(self, plan: TransferPlan) -> None:
        self._manifest = plan.manifest
        self._transfers = plan.transfers
        self._links = {host.address: AgentLink(host) for host in plan.hosts}
        self._totals: Counter[str] = Counter()
        self._delivered: Counter[str] = Counter()
        self._hub_answered = False
        self._reported: dict[str, float] = {}
        for transfer in plan.transfers:
            self._totals.update(dict.fromkeys(transfer.receivers, transfer.file.size))

    async def run(self) -> agent.Done:
        try:
            await all_of(self._open(link) for link in self._links.values())
            for transfer in self._transfers:
                await self._deliver(transfer)
        finally:
            await asyncio.gather(*(link.close() for link in self._links.values()))
        return agent.Done()

    async def _open(self, link: AgentLink) -> None:
        await link.open()
        await link.ask(agent.TakeStock(self._manifest), agent.Stock)

    async def _deliver(self, transfer: FileTransfer) -> None:
        file, holders, receivers = transfer.file, transfer.holders, dict(transfer.receivers)
        if LOCALHOST in receivers and not holders:
            await self._bring(file, (), {LOCALHOST: receivers.pop(LOCALHOST) or await self._download(file)})
            holders = (LOCALHOST,)
        if receivers:
            await self._bring(file, holders, receivers)
        self._delivered.update(dict.fromkeys(transfer.receivers, file.size))

    async def _download(self, file: File) -> int:
        """Returns the bytes that arrived. What a broken download left is completed like any partial file."""
        hub, store, held = self._hub([LOCALHOST]), ModelStore(self._manifest, remote=False), 0
        with store.staging(file) as folder:
            downloading = asyncio.create_task(asyncio.to_thread(hub.download, self._manifest, file, folder))
            while not downloading.done():
                await asyncio.wait([downloading], timeout=_REPORT_SECONDS)
                before, held = held, store.keep(file, folder)
                self._hub_answered |= held > 0
                # Xet writes seldom, and silence would end a slow download. The client has its own timeouts.
                silence = time.monotonic() - self._reported.get(LOCALHOST, 0)
                if held != before or silence > 2 * _REMINDER_SECONDS:
                    self._report(LOCALHOST, f"{file.name} from the Hub", held, always=True)
        if error := downloading.exception():
            if isinstance(error, hub.DeniedError):
                raise error
            print(f"Trying again. {error}")
        return held

    async def _bring(self, file: File, holders: tuple[str, ...], receivers: dict[str, int]) -> None:
        sources: list[str | None] = [*holders, *([None] if self._manifest.revision else [])]
        # Bytes from an earlier transfer may be the bad ones, so the first source gets a second, clean try.
        for source in sources[:1] * any(receivers.values()) + sources:
            await self._copy(file, source, receivers)
            if not (spoilt := await self._verify(file, source, list(receivers))):
                return
            print(f"{file.name} from {source or 'the Hub'} failed its checksum on {', '.join(spoilt)}")
            receivers = dict.fromkeys(spoilt, 0)
        raise LoadError(
            f"{file.name} arrived on {', '.join(receivers)} with the wrong checksum, and was discarded. "
            "If it was being changed, load the model again; otherwise its source is damaged."
        )

    async def _copy(self, file: File, source: str | None, receivers: dict[str, int]) -> None:
        offset = min(receivers.values())
        blocks = self._from_host(file, source, offset) if source else self._from_hub(file, offset, receivers)

        async def next_block() -> bytes:
            return await anext(blocks, b"")

        block = await next_block()
        while block:
            due = [host for host, held in receivers.items() if held < offset + len(block)]
            writes = [
                self._links[host].ask(agent.WriteFile(file, offset, block), agent.Done, _BLOCK_SECONDS)
                for host in due
            ]
            offset += len(block)
            block, *_ = await all_of([next_block(), *writes])  # type: ignore[assignment]
            for host in due:
                self._report(host, f"{file.name} from {source or 'the Hub'}", offset)

    async def _verify(self, file: File, source: str | None, hosts: list[str]) -> list[str]:
        """Returns the hosts whose copy was wrong."""
        seconds = hash_seconds(file)
        expected, links = file.sha256, self._links
        reminding = asyncio.create_task(self._remind(file, hosts))
        try:
            if source and not expected:  # a small file, or a folder's
                expected = (await links[source].ask(agent.Hash(file), agent.Digest, seconds)).sha256
            found: list[agent.Digest] = []
            # Hosts may share a disk whose locks do not reach between them. The rest then find it done.
            for group in (hosts[:1], hosts[1:]):
                found += await all_of(
                    links[host].ask(agent.Commit(file, expected), agent.Digest, seconds) for host in group
                )
        finally:
            reminding.cancel()
        return [
            host for host, digest in zip(hosts, found, strict=True) if expected not in ("", digest.sha256)
        ]

    async def _remind(self, file: File, hosts: list[str]) -> None:
        """Keep reporting, since hashing a large file can take longer than a helper may be silent."""
        while True:
            for host in hosts:
                self._report(host, f"verifying {file.name}", file.size, always=True)
            await asyncio.sleep(_REMINDER_SECONDS)

    async def _from_host(self, file: File, host: str, start: int) -> AsyncIterator[bytes]:
        for offset in range(start, file.size, _BLOCK):
            request = agent.ReadFile(file, offset, _BLOCK)
            yield (await self._links[host].ask(request, agent.Data, _BLOCK_SECONDS)).data

    async def _from_hub(self, file: File, offset: int, hosts: Collection[str]) -> AsyncIterator[bytes]:
        hub, failures = self._hub(hosts), 0
        while offset < file.size:
            pieces = hub.read(self._manifest, file, offset, file.size, _BLOCK)
            try:
                with hub.explained(self._manifest.source, self._manifest.revision):
                    while piece := await asyncio.to_thread(next, pieces, b""):
                        offset, failures, self._hub_answered = offset + len(piece), 0, True
                        yield piece
            except LoadError as error:
                # A Hub that has answered before is worth waiting for; being offline should be said at once.
                tries = len(_HUB_PAUSES) if self._hub_answered else 1
                if failures == tries or isinstance(error, hub.DeniedError):
                    raise
                print(f"Trying again. {error}")
                retry = f"the Hub's connection failed; retry {failures + 1} of {tries}"
                for host in hosts:
                    self._report(host, retry, offset, always=True)
                await asyncio.sleep(_HUB_PAUSES[failures])
                failures += 1

    def _hub(self, hosts: Collection[str]) -> ModuleType:
        """The Hub's module, with its waits shown as those of `hosts`."""
        from exo_jupyter.cluster.weights import hub  # slow to import, and often not needed

        def say(activity: str) -> None:
            for host in hosts:
                self._report(host, activity, 0, always=True)

        hub.wait_when_refused(say)
        return hub

    def _report(self, host: str, activity: str, done: int, *, always: bool = False) -> None:
        if always or time.monotonic() - self._reported.get(host, 0) > _REPORT_SECONDS:
            self._reported[host] = time.monotonic()
            tell(Copying(host, Progress(activity, self._delivered[host] + done, self._totals[host])))


if __name__ == "__main__":
    # Not asyncio.run, which on an error would wait for a thread that is blocked on the Hub.
    serve(lambda plan: asyncio.new_event_loop().run_until_complete(_Transfer(plan).run()), TransferPlan)
