"""The manager's accounts and the prefix cache, against the plainest way to keep each."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from exo_jupyter.protocol.llm.held_rows import HeldRows
from exo_jupyter.protocol.messages.step import Free
from exo_jupyter.rank.llm.scheduling import prefix_cache
from exo_jupyter.rank.llm.scheduling.kv_cache_manager import MAX_PREFIXES, Claim, KVCacheManager
from exo_jupyter.rank.llm.scheduling.prefix_cache import Prefix, PrefixCache
from tests.rank.llm.scheduling import BLOCK, model_of

choices = st.integers(0, 10**6)


def tokens_of(*tokens):
    return np.array(tokens, np.int32)


class Accounts(RuleBasedStateMachine):
    """Two ranks with a layer of two heads each. A head is a list of rows: a position, and who made it."""

    def __init__(self):
        super().__init__()
        self.memory = KVCacheManager(*model_of(ranks=2, kv_heads=2), issue=lambda _: None)
        self.rows, self.heads, self.numbers = {}, {}, itertools.count()

    def pick(self, choice):
        sequence = list(self.rows)[choice % len(self.rows)]
        return sequence, *self.rows[sequence], self.heads[sequence]

    def put(self, sequence, claim, heads):
        self.memory.grant(sequence, claim)
        self.rows[sequence], self.heads[sequence] = (claim.rows, claim.length), heads

    def appended(self, heads, start, count):
        return [head + [(start + at, next(self.numbers)) for at in range(count)] for head in heads]

    @rule(count=st.integers(1, 30))
    def begin(self, count):
        self.put(next(self.numbers), Claim(length=count), self.appended([[]] * 4, 0, count))

    @precondition(lambda self: self.rows)
    @rule(choice=choices, count=st.integers(1, 12))
    def extend(self, choice, count):
        sequence, rows, length, heads = self.pick(choice)
        self.put(sequence, Claim(rows, length + count), self.appended(heads, length, count))

    @precondition(lambda self: self.rows)
    @rule(choice=choices, place=choices, forks=st.booleans())
    def fork_or_rewind(self, choice, place, forks):
        source, rows, length, heads = self.pick(choice)
        length = length - place % length
        claim = Claim(rows.cut(length), length, *((source, length) if forks else ()))
        heads = [[row for row in head if row[0] < length] for head in heads]
        self.put(next(self.numbers) if forks else source, claim, heads)

    @precondition(lambda self: self.rows)
    @rule(choice=choices, seed=choices)
    def evict(self, choice, seed):
        sequence, rows, length, heads = self.pick(choice)
        positions = np.arange(seed % length, length)
        goes = np.random.default_rng(seed).random((2, 2, len(positions))) < 0.3
        gone = [set(positions[each]) for each in goes.reshape(4, -1)]
        heads = [[row for row in head if row[0] not in lost] for head, lost in zip(heads, gone, strict=True)]
        self.put(sequence, Claim(rows.without(positions, goes, length), length, shared=positions[0]), heads)

    @precondition(lambda self: self.rows)
    @rule(choice=choices)
    def free(self, choice):
        sequence, *_ = self.pick(choice)
        self.memory.free(sequence)
        del self.rows[sequence], self.heads[sequence]

    @invariant()
    def it_counts_at_least_the_distinct_blocks_and_at_most_all(self):
        for rank in range(2):
            heads = [head for each in self.heads.values() for head in each[2 * rank : 2 * rank + 2]]
            blocks = [tuple(head[at : at + BLOCK]) for head in heads for at in range(0, len(head), BLOCK)]
            assert BLOCK * len(set(blocks)) <= self.memory.used[rank] <= BLOCK * len(blocks)
        for sequence, (rows, length) in self.rows.items():
            counts = np.broadcast_to(rows.counts(length), (2, 2))
            assert counts.ravel().tolist() == list(map(len, self.heads[sequence]))


TestAccounts = Accounts.TestCase
TestAccounts.settings = settings(max_examples=60, stateful_step_count=30)


def test_forks_take_memory_only_for_what_they_add():
    memory = KVCacheManager(*model_of(), issue=lambda _: None)
    memory.grant(0, Claim(length=1002))
    for fork in range(1, 25):
        memory.grant(fork, Claim(length=1002 + 16, source=0, shared=1002))
    assert memory.used.tolist() == [1004 + 24 * 20]
    memory.free(0)
    memory.grant(1, Claim(HeldRows.of(range(900, 1018), 1018), 1018, shared=0))
    assert memory.used.tolist() == [1000 + 23 * 20 + 120]


def test_the_least_recently_used_prefix_goes_first():
    commands = []
    memory = KVCacheManager(*model_of(), issue=commands.append)
    for sequence in range(MAX_PREFIXES + 2):
        memory.keep(Prefix(sequence, tokens_of(*[sequence] * 8), can_rewind=True))
        memory.prefixes.match(tokens_of(*[0] * 9))
    assert commands == [Free(1), Free(2)]


beginnings = st.lists(st.integers(0, 1), max_size=8).map(lambda tokens: [0, 0, 0, *tokens])


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 9), beginnings, st.booleans()), max_size=30))
def test_a_match_is_the_longest_usable_prefix(changes):
    prefixes, lent = PrefixCache(), {}
    for sequence, prompt, can_rewind in changes:

        def usable(key, prompt=prompt):
            tokens, rewinds = lent[key]
            common = max(n for n in range(len(prompt)) if tokens[:n] == prompt[:n])
            return common if common >= 4 and (rewinds or common == len(tokens)) else 0

        found = prefixes.match(tokens_of(*prompt))
        assert found.usable == max(map(usable, lent), default=0)
        assert not found.usable or usable(found.sequence) == found.usable
        if lent.pop(sequence, None):
            prefixes.withdraw(sequence)
        else:
            lent[sequence] = prompt, can_rewind
            prefixes.lend(Prefix(sequence, tokens_of(*prompt), can_rewind))


def test_a_match_looks_at_no_more_among_a_thousand_idle_caches(monkeypatch):
    prefixes, compared, compare = PrefixCache(), [], prefix_cache.common_length
    for sequence in range(1000):
        prefixes.lend(Prefix(sequence, tokens_of(*range(2000), sequence), can_rewind=True))
    monkeypatch.setattr(prefix_cache, "common_length", lambda *both: compared.append(1) or compare(*both))
    assert prefixes.match(tokens_of(*range(1, 50))).usable == len(compared) == 0
    assert prefixes.match(tokens_of(*range(2000), 77, 1)) == (77, 2001, 2001)
    assert len(compared) == 2
