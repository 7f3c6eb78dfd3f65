"""Keeps the histories of the KV caches that clients hold, from which new ranks rebuild them."""

from dataclasses import dataclass

from msgspec.structs import replace

from exo_jupyter.cluster.owners import Owner
from exo_jupyter.protocol.llm.cache_history import CacheHistory, Untraceable
from exo_jupyter.protocol.llm.kv_cache import (
    CacheNews,
    Changed,
    Copied,
    Copy,
    Decide,
    Import,
    Release,
    Reverted,
)
from exo_jupyter.protocol.llm.requests import Prefill, Work
from exo_jupyter.protocol.messages.rank import Adopt

_FREED_MEANWHILE = CacheHistory((Untraceable("its source was freed while it was being forked"),))


@dataclass
class _Undecided:
    """A change that its client may still take back."""

    change_id: int
    before: Adopt
    adopted: bool = False  # by new ranks, which know nothing of the change_id


class CacheLog:
    """Records who owns each held cache of one model, and the changes that made it."""

    def __init__(self) -> None:
        self._owners: dict[int, Owner | None] = {}  # from the request that makes a cache until it is freed
        self._made: dict[int, Adopt] = {}  # what new ranks are told of each that has been made
        self._undecided: dict[int, _Undecided] = {}

    def __len__(self) -> int:
        return len(self._made)

    def __contains__(self, cache: int) -> bool:
        return cache in self._made

    def note(self, work: Work, owner: Owner | None) -> Adopt | None:
        """Follow a request. Returns a history that the ranks must take in place of the one they have."""
        match work:
            case Prefill(cache=cache) | Import(cache=cache) | Copy(target=cache):
                self._owners[cache] = owner
            case Release(cache):
                self._owners.pop(cache, None)
                self._made.pop(cache, None)
                self._undecided.pop(cache, None)
            case Decide(cache, change_id, keep) if change := self._undecided.get(cache):
                if change.change_id == change_id:
                    del self._undecided[cache]
                    if not keep:  # now, since the ranks may be gone before they say that it is undone
                        self._made[cache] = change.before
                        return change.before if change.adopted else None
        return None

    def record(self, output: CacheNews, change_id: int | None = None) -> None:
        """Add to a cache's history. `change_id` is that of a change that awaits its Decide."""
        if output.cache not in self._owners:
            return
        self._undecided.pop(output.cache, None)
        if change_id is not None and output.cache in self._made:
            self._undecided[output.cache] = _Undecided(change_id, self._made[output.cache])
        match output:
            case Changed(cache, changes, revision, adapter):
                made = self._made.get(cache) or Adopt(cache, CacheHistory(), 0, adapter)
                self._made[cache] = replace(made, history=made.history.after(*changes), revision=revision)
            case Copied(cache, source):  # they share one history, here too
                made = self._made.get(source) or Adopt(source, _FREED_MEANWHILE, 0)
                self._made[cache] = replace(made, cache=cache)
            case Reverted(cache, history, revision):
                self._made[cache] = replace(self._made[cache], history=history, revision=revision)

    def owner_of(self, cache: int) -> Owner | None:
        return self._owners.get(cache)

    def owned_by(self, owner: Owner) -> list[int]:
        return [cache for cache, its in self._owners.items() if its is owner]

    def adoptions(self) -> list[Adopt]:
        """What new ranks must be told of the held caches."""
        for change in self._undecided.values():
            change.adopted = True
        return list(self._made.values())

    def untraceable(self) -> list[int]:
        """The caches that no replay can make again."""
        return [cache for cache, made in self._made.items() if made.history.why_untraceable]

    def longest(self) -> int:
        """A context that is enough to replay every cache that has a history."""
        return max((made.history.most_rows for made in self._made.values()), default=0)

    def give_up(self, cache: int, why: str) -> None:
        if made := self._made.get(cache):
            self._made[cache] = replace(made, history=CacheHistory((Untraceable(why),)))
