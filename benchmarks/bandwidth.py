"""How near decoding comes to the speed of the memory, which bounds it."""

import sys
from collections.abc import Iterator
from itertools import product

from benchmarks.figures import (
    LARGE,
    NEW_TOKENS,
    OLMO,
    PROMPT_TOKENS,
    Figure,
    medians,
    random_tokens,
    size_of,
)
from benchmarks.peers import programs
from benchmarks.peers.programs import THREADS, WIDTHS

# Large models, since much of a small one stays in the processor's cache.
# Of each, the bytes of an embedding that is not also the head: a token reads only one of its rows.
_UNREAD_BYTES = {LARGE: 0, OLMO: 100_352 * 2_048 * 2}


def against_memory(rounds: int) -> Iterator[Figure]:
    """A shared machine's bandwidth changes from minute to minute, so the limit is taken after each reply."""
    if sys.platform != "linux":
        return
    from benchmarks.memory_limit import bytes_per_second

    for source, bits in [*product([LARGE], WIDTHS), (OLMO, 16)]:
        with programs.ours(source, bits) as ours:
            cache = ours.model.prefill(random_tokens(PROMPT_TOKENS))
            weight_bytes = ours.model.ranks[0].weight_bytes - _UNREAD_BYTES[source]
            cache_bytes = cache.nbytes * (1 + NEW_TOKENS / 2 / PROMPT_TOKENS)  # halfway through the reply
            runs = [(programs.rate_after(cache), bytes_per_second(THREADS)) for _ in range(rounds)]
        rate, limit = (each / 1e9 for each in medians(runs))
        case = f"{size_of(source)}, {WIDTHS[bits]}"
        title = f"Weights read in decoding, {case}, GB/s, against the memory's limit"
        yield Figure(title, rate * weight_bytes, limit, at_least=0.85)
        yield Figure("The same with the KV cache", rate * (weight_bytes + cache_bytes), limit)
