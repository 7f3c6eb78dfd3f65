"""The allocator and the prefix cache, with a byte for each row."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.model_spec import CacheBudget, CacheCost
from exo_jupyter.rank.llm.kv_cache.allocator import MAX_RUNNING, CacheAllocator
from exo_jupyter.rank.llm.kv_cache.prefix_cache import MAX_PREFIXES, Prefix, PrefixCache


def allocator_of(room):
    """Only the last of two ranks is short of room."""
    return CacheAllocator(
        Limits(
            context=10**5,
            vocab_size=100,
            chunk=512,
            budgets=tuple(CacheBudget(n, (CacheCost(1),)) for n in (10**9, room)),
        )
    )


def blocks(rows):
    return -(-rows // 256) * 256


class Memory(RuleBasedStateMachine):
    ROOM = 4096

    def __init__(self):
        super().__init__()
        self.allocator, self.kept = allocator_of(self.ROOM), {}
        self.prefixes = PrefixCache(self.allocator, self.kept.pop)
        self.waiting, self.growing, self.held = [], {}, {}
        self.count = 0

    @rule(least=st.integers(1, 2000), more=st.integers(0, 2000))
    def allocate(self, least, more):
        key = self.count = self.count + 1

        def answer(rows):
            assert self.waiting.pop(0) == key  # in their turn
            assert rows == least + more or (self.held and not self.growing)
            if rows >= least:
                self.growing[key] = rows

        self.waiting.append(key)
        self.allocator.allocate(key, least, least + more, answer)
        self.prefixes.trim()

    @precondition(lambda self: self.growing)
    @rule(fate=st.sampled_from(["held", "prefix", "prefix", "freed"]), tokens=st.lists(st.integers(0, 1)))
    def finish(self, fate, tokens):
        key = next(iter(self.growing))
        rows = self.growing.pop(key)
        if fate == "held":
            self.held[key] = rows
        self.allocator.settle(key, self.held.get(key, 0))
        if fate == "prefix":
            self.kept[key] = tokens = [0, 0, 0, *tokens]
            self.prefixes.add(Prefix(key, np.array(tokens), len(tokens), can_rewind=key % 2))
        self.prefixes.trim()

    @precondition(lambda self: self.held or self.waiting)
    @rule()
    def give_up(self):
        self.allocator.settle(self.held.popitem()[0] if self.held else self.waiting.pop(), 0)
        self.prefixes.trim()

    @rule(tokens=st.lists(st.integers(0, 1)))
    def match(self, tokens):
        prompt = [0, 0, 0, *tokens]

        def usable(key):
            common = max(n for n in range(len(prompt)) if self.kept[key][:n] == prompt[:n])
            return common if common >= 4 and (key % 2 or common == len(self.kept[key])) else 0

        found = self.prefixes.match(prompt)
        assert found.usable == max(map(usable, self.kept), default=0)
        assert not found.usable or usable(found.prefix.sequence) == found.usable

    @invariant()
    def the_budget_holds_and_nobody_waits_in_vain(self):
        rows = [*self.growing.values(), *self.held.values(), *map(len, self.kept.values())]
        assert sum(map(blocks, rows)) <= self.ROOM
        assert self.growing or not self.waiting
        assert {prefix.sequence for prefix in self.prefixes} == self.kept.keys()


TestMemory = Memory.TestCase
TestMemory.settings = settings(max_examples=60, stateful_step_count=40)


def test_a_request_waits_its_turn_until_its_longest_cache_would_fit():
    allocator, granted = allocator_of(1024), []
    for key, rows in enumerate([500, 700, 10]):
        allocator.allocate(key, rows, rows, granted.append)
    assert granted == [500]
    allocator.settle(0, 0)
    allocator.allocate(3, 11, 11, granted.append)
    assert granted == [500, 700, 10]
    allocator.set_rooms([10**9, 1280])
    assert granted == [500, 700, 10, 11]


def test_only_so_many_run_at_once():
    allocator, granted = allocator_of(10**9), []
    for key in range(100):
        allocator.allocate(key, 1, 1, granted.append)
    assert len(granted) == MAX_RUNNING


def test_the_least_recently_used_prefix_goes_first():
    freed = []
    prefixes = PrefixCache(allocator_of(10**9), freed.append)
    for key in range(MAX_PREFIXES + 2):
        prefixes.add(Prefix(key, np.full(8, key), 8, can_rewind=True))
        prefixes.match([0] * 9)
    assert freed == [1, 2]
