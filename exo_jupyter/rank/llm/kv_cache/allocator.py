"""Accounts for the ranks' KV cache memory, and decides which sequence may grow next. Pure."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.model_spec import cache_bytes

MAX_RUNNING = 32  # sequences that grow at one time; later ones wait their turn


@dataclass(frozen=True)
class _Demand:
    least: int  # rows
    most: int
    answer: Callable[[int], None]


class CacheAllocator:
    """Lets a sequence grow, in its turn, once every rank has room for the longest that it can become.

    So no rank exceeds its budget, and nothing that has begun has to be given up. Cached prefixes are not
    counted here: they give way to anything.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.rooms = [budget.room for budget in limits.budgets]  # bytes, on each rank
        self.left = list(self.rooms)
        self._claims: dict[int, list[int]] = {}
        self._growing: set[int] = set()
        self._waiting: OrderedDict[int, _Demand] = OrderedDict()

    def cost(self, rows: int) -> list[int]:
        if rows == 0:
            return [0] * len(self.rooms)
        return [cache_bytes(budget.costs, rows, self._limits.chunk) for budget in self._limits.budgets]

    def set_rooms(self, rooms: Sequence[int]) -> None:
        """Change the budgets. Sequences keep their claims."""
        self.left = [left + new - old for left, new, old in zip(self.left, rooms, self.rooms, strict=True)]
        self.rooms = list(rooms)
        self._admit()

    def allocate(self, key: int, least: int, most: int, answer: Callable[[int], None]) -> None:
        """Queue for memory. `answer` gets the rows that `key` may hold until it is settled.

        Fewer than `least` is a refusal. It gets fewer than `most` only when waiting would not help, since
        idle caches hold the memory.
        """
        self._waiting[key] = _Demand(least, most, answer)
        self._admit()

    def settle(self, key: int, rows: int) -> None:
        """Record that `key` holds this many rows, and no longer grows or waits to."""
        self._waiting.pop(key, None)
        self._growing.discard(key)
        self._claim(key, rows)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._growing) < MAX_RUNNING:
            key, demand = next(iter(self._waiting.items()))
            rows = demand.most
            if not self._fits(key, rows):
                if self._growing:
                    return
                if len(self._claims) > (key in self._claims):  # alone, it has the plan's promise
                    rows = self._most_that_fit(key, rows)
            del self._waiting[key]
            if rows >= demand.least:
                self._growing.add(key)
                self._claim(key, rows)
            demand.answer(rows)

    def _fits(self, key: int, rows: int) -> bool:
        own = self._claims.get(key) or self.cost(0)
        return all(
            cost <= max(left, 0) + held
            for cost, left, held in zip(self.cost(rows), self.left, own, strict=True)
        )

    def _most_that_fit(self, key: int, too_many: int) -> int:
        return bisect_left(range(1, too_many), True, key=lambda rows: not self._fits(key, rows))

    def _claim(self, key: int, rows: int) -> None:
        before, after = self._claims.pop(key, None) or self.cost(0), self.cost(rows)
        self.left = [left + old - new for left, old, new in zip(self.left, before, after, strict=True)]
        if rows:
            self._claims[key] = after
