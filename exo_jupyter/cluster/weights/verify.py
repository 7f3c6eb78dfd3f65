"""Before a launch, rids its hosts of the files that are outdated or damaged, so that they are sent again."""

import asyncio
from collections.abc import Mapping

from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.model_log import LoadProgress
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.cluster.weights.local_folder import require_unaltered
from exo_jupyter.cluster.weights.transfer_plan import hash_seconds
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.messages.agent import Digest, Hash, Stock, TakeStock, Verify
from exo_jupyter.protocol.messages.rank import Progress

_UNMENTIONED_SECONDS = 0.5  # usually every checksum is remembered, and there is nothing to show


async def verify_copies(
    pool: AgentPool,
    manifest: Manifest,
    needs: Mapping[str, set[str]],
    progress: LoadProgress,
    title: str = "verify",
) -> None:
    """Check each host's files. One without a checksum from the Hub must equal this machine's."""
    require_unaltered(manifest)  # else the copies that are dropped might be a newer model's
    links = {host: pool.members[host].link for host in {LOCALHOST, *needs}}
    asked = (link.ask(TakeStock(manifest, prune=True), Stock) for link in links.values())
    lacking = {host: stock.held for host, stock in zip(links, await all_of(asked), strict=True)}

    async def expected(host: str, file: File) -> str:
        if file.sha256 or host == LOCALHOST or file.name in lacking[LOCALHOST]:
            return file.sha256
        return (await links[LOCALHOST].ask(Hash(file), Digest, hash_seconds(file))).sha256

    async def verify(host: str) -> None:
        files = [file for file in manifest.files if file.name in needs[host] - lacking[host].keys()]
        label, damaged = title if host == LOCALHOST else f"{title} on {host}", []
        done, total = 0, sum(file.size for file in files)
        for file in files:
            reading = Progress(f"reading {file.name}", done, total)
            mention = asyncio.get_running_loop().call_later(
                _UNMENTIONED_SECONDS, progress.advance, label, reading
            )
            try:
                if sha256 := await expected(host, file):
                    found = await links[host].ask(Verify(file, sha256), Digest, hash_seconds(file))
                    damaged += [file.name] * (found.sha256 != sha256)
            finally:
                mention.cancel()
            done += file.size
        if damaged or any(line.label == label for line in progress.snapshot()):
            progress.finish(label, f"discarded a damaged {', '.join(damaged)}" if damaged else "intact")

    await all_of(map(verify, needs))
