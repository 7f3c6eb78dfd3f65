"""What caches take. The planner and the scheduler must agree on it."""

from collections.abc import Iterable

from exo_jupyter.protocol.wire import Record

CACHE_BLOCK = 256  # tokens: caches grow in steps


class CacheCost(Record, frozen=True):
    """One cache of one sequence, in bytes."""

    per_token: int = 0
    window: int = 0  # the most tokens that it holds; 0 for all
    fixed: int = 0  # a recurrent state


class CacheBudget(Record, frozen=True):
    """One rank's room for the caches of all sequences."""

    room: int
    costs: tuple[CacheCost, ...]


def cache_bytes(costs: Iterable[CacheCost], tokens: int, chunk: int) -> int:
    """For a sequence of `tokens`. A window also holds the prompt chunk that is being run."""
    total = 0
    for cost in costs:
        rows = min(tokens, cost.window + chunk) if cost.window else tokens
        total += cost.fixed + cost.per_token * -(-rows // CACHE_BLOCK) * CACHE_BLOCK
    return total


def less_headroom(free: int) -> int:
    """What models may take of `free` bytes. The rest is for the system, and for errors in a plan."""
    return int(free - min(free * 0.1, 4e9))
