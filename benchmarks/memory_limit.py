"""How fast memory can be read at all, by a loop that shares no code with the engine."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np

_BYTES = 2**30
_TRIES = 5


@numba.njit(nogil=True)
def _sum_as_streams(words: np.ndarray) -> int:
    """Four distant streams are read faster than one."""
    length, total = len(words) // 4, 0
    a, b, c, d = words[:length], words[length:], words[2 * length :], words[3 * length :]
    for i in range(length):
        total += a[i] + b[i] + c[i] + d[i]
    return total


@cache
def _words() -> np.ndarray:
    """Kept, because a virtual machine stays busy for a while after so much is freed."""
    return np.ones(_BYTES // 8, np.int64)


def bytes_per_second(threads: int) -> float:
    """The best of a few tries, as befits a limit."""
    shares, seconds = np.array_split(_words(), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIES):
            began = time.perf_counter()
            list(pool.map(_sum_as_streams, shares))
            seconds.append(time.perf_counter() - began)
    return _BYTES / min(seconds)
