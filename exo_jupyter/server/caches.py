"""Asks a model's ranks about their caches, on the Manager's loop."""

import asyncio

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.protocol.errors import ExoError, Failure
from exo_jupyter.protocol.llm.kv_cache import CacheList, ClearPrefixes, ListCaches
from exo_jupyter.protocol.llm.requests import Ending, Output
from exo_jupyter.server.base import RouteError

_PATIENCE_SECONDS = 10


async def ask_rank(deployment: Deployment, work: ListCaches | ClearPrefixes) -> Output:
    """Runs the work on rank 0, and gives its ending. It waits behind the current step, and for a restart."""
    outputs: asyncio.Queue[Output] = asyncio.Queue()
    try:
        cancel = deployment.submit(work, outputs.put_nowait)
    except ExoError as error:
        raise RouteError(503, error) from None
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not isinstance(output := await outputs.get(), Ending):
                pass
    except TimeoutError:
        raise RouteError(503, f"The ranks did not answer within {_PATIENCE_SECONDS} s. Try again.") from None
    finally:
        cancel()
    if isinstance(output, Failure):
        raise RouteError(503, output.message)
    return output


def summary(listed: CacheList) -> list[dict[str, object]]:
    """Describes the caches without their tokens, which are someone's conversation."""
    return [
        {"kind": each.kind, "tokens": len(each.tokens), "rank_bytes": each.rank_bytes}
        for each in listed.caches
    ]
