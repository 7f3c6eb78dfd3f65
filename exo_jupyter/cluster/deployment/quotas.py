"""Bounds a model's unfinished requests, in number and in bytes, so that no client crowds the others out."""

from exo_jupyter.protocol.errors import QUEUE_FULL, RequestError

# For each client. Its largest request is left out of the bytes, so that one of any size passes.
MAX_REQUESTS = 10_000
MAX_BYTES = 500_000_000
_CROWDED = 2  # once all clients together have this many quotas,
_CROWDED_DIVISOR = 50  # each gets only this part of one


class Quotas:
    """Counts each client's unfinished requests, and refuses the one that is too many."""

    def __init__(self) -> None:
        self._sizes: dict[int, dict[int, int]] = {}  # in bytes, by client and then by request
        self._bytes: dict[int, int] = {}  # by client
        self._all_requests = self._all_bytes = 0

    def take(self, client: int, request: int, size: int) -> None:
        """Counts a request of `size` bytes, or raises RequestError."""
        sizes, total = self._sizes.get(client, {}), self._bytes.get(client, 0) + size
        is_crowded = self._all_requests >= _CROWDED * MAX_REQUESTS or self._all_bytes >= _CROWDED * MAX_BYTES
        divisor, when = (_CROWDED_DIVISOR, " while its queue is crowded") if is_crowded else (1, "")
        most_requests, most_bytes = MAX_REQUESTS // divisor, MAX_BYTES // divisor
        if len(sizes) >= most_requests:
            raise _refusal(f"{most_requests:,} requests", when)
        if total > most_bytes and total - max([size, *sizes.values()]) > most_bytes:
            raise _refusal(f"{most_bytes:,} bytes of prompts, edits and hooks", when)
        self._sizes.setdefault(client, {})[request] = size
        self._bytes[client] = total
        self._all_requests += 1
        self._all_bytes += size

    def give_back(self, client: int, request: int) -> None:
        """Forgets a request that has ended, if it was counted."""
        if (size := self._sizes.get(client, {}).pop(request, None)) is None:
            return
        self._bytes[client] -= size
        self._all_requests -= 1
        self._all_bytes -= size
        if not self._sizes[client]:
            del self._sizes[client], self._bytes[client]


def _refusal(limit: str, when: str) -> RequestError:
    return RequestError(
        f"The model holds at most {limit} for each client{when}, and this client has reached that limit. "
        "Wait for some of its requests to finish, or cancel some.",
        code=QUEUE_FULL,
    )
