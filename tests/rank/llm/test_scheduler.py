from collections import deque
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from exo_jupyter.protocol.messages.step import Fork, Free, Sampled, StepResult, SwapIn, SwapOut
from exo_jupyter.rank.llm.scheduling.chunk_sizer import ChunkSizer
from exo_jupyter.rank.llm.scheduling.kv_cache_manager import Claim, KVCacheManager
from exo_jupyter.rank.llm.scheduling.prefix_cache import Prefix
from exo_jupyter.rank.llm.scheduling.scheduler import MAX_RUNNING, TURN_STEPS, Entry, Scheduler
from exo_jupyter.rank.llm.scheduling.task import Task
from tests.rank.llm.scheduling import BLOCK, Client, model_of


def next_token(history):
    """Stands for a model: any token that is lost, doubled or out of order changes all later ones."""
    return hash(tuple(history)) % 1000


def generation(prompt, max_tokens, **settings):
    return Task(prompt, "sample", [len(prompt) - 1], max_tokens=max_tokens, **settings)


class Guesser:
    """Knows the model, but slips at one token in `period`. It checks what it is told and asked."""

    def __init__(self, prompt, period):
        self.history, self.period, self.asked = list(prompt), period, None

    def add(self, token):
        assert token == next_token(self.history)
        self.history.append(token)

    def draft(self, cost, most, assumed=()):
        tokens = [*self.history, *assumed]
        known, question = len(tokens), (len(self.history), assumed, cost)
        assert question != self.asked  # it may be dear
        self.asked = question
        for _ in range(min(most, (known + len(self.history)) % 5)):
            tokens.append((token := next_token(tokens)) + (token % self.period == 0))
        return tokens[known:]


class Ranks:
    """Plays the handlers, and ranks whose memory is a list of blocks. Results return late, and in order."""

    def __init__(self, ranks=1, run_ahead=False, room=10**9, **model):
        limits, layers = model_of(ranks, room, **model)
        self.room, self.run_ahead, self.depth = room, run_ahead, ranks + run_ahead
        self.memory = KVCacheManager(limits, layers, self.apply)
        self.scheduler = Scheduler(limits, self.memory, run_ahead=run_ahead)
        self.caches, self.blocks, self.swapped = {}, {}, set()
        self.tasks, self.received, self.refused, self.held = {}, {}, [], []
        self.results = deque()
        self.chosen = {}  # by sequence: the position and the token of the last rank's last sample
        self.count = self.preemptions = 0
        self.has_paused = False  # a pause forfeits a promise

    def add(self, task, client=0, *, reuse=False, **options):
        self.count += 1
        length = len(task.prompt)
        entry = Entry(
            Client(client, self.count),
            self.count,
            Claim(length=length),
            most=length + task.max_tokens,
            **options,
        )
        entry.is_short, entry.on_preempt = task.max_tokens <= 16, self.count_preemption
        entry.promised = entry.least
        if reuse:
            entry.prompt, entry.lends = np.array(task.prompt, np.int32), True
        self.tasks[entry], self.received[entry] = task, []
        self.scheduler.add(entry)
        return entry

    def count_preemption(self):
        self.preemptions += 1

    def pause(self, entry, paused):
        entry.request.is_halted, self.has_paused = paused, self.has_paused or paused
        self.scheduler.review()

    def apply(self, command):
        match command:
            case Fork(sequence, source, length):
                assert source not in self.swapped
                assert length <= len(self.caches[source])
                self.caches[sequence] = self.caches[source][:length]
                self.blocks[sequence] = self.blocks[source][: length // BLOCK]
            case SwapOut(sequence, keep):
                self.swapped.add(sequence)
                self.blocks[sequence] = self.blocks.get(sequence, [])[: keep // BLOCK]
            case SwapIn(sequence):
                self.swapped.remove(sequence)
                self.fill(sequence)
            case Free(sequence):
                self.caches.pop(sequence, None)
                self.blocks.pop(sequence, None)
                self.swapped.discard(sequence)

    def fill(self, sequence):
        blocks = self.blocks.setdefault(sequence, [])
        blocks += [object() for _ in range(-(-len(self.caches.get(sequence, ())) // BLOCK) - len(blocks))]
        used = BLOCK * len({block for each in self.blocks.values() for block in each})
        assert used <= self.memory.used[0]
        assert used <= self.room

    def end(self, entry, *, keep=False):
        task, cache = self.tasks.pop(entry), self.caches.get(entry.sequence, [])
        self.scheduler.assign(entry, None)
        self.scheduler.remove(entry)
        if entry.is_held and entry.started:
            self.held.append(entry.sequence)
            self.memory.settle(entry.sequence, Claim(length=len(cache)))
        elif keep and len(entry.prompt) and not self.memory.is_swapped(entry.sequence):
            assert cache == [*task.prompt, *self.received[entry]][: len(cache)]
            self.memory.keep(Prefix(entry.sequence, np.array(cache, np.int32), can_rewind=True))
        else:
            self.memory.free(entry.sequence)

    def issue(self):
        while answered := self.scheduler.admit():
            for entry in answered:
                if entry.room is None:
                    task, cached = self.tasks[entry], entry.match.usable
                    assert self.caches.setdefault(entry.sequence, []) == list(task.prompt[:cached])
                    rows = [row - cached for row in task.rows]
                    self.scheduler.assign(
                        entry, replace(task, prompt=task.prompt[cached:], rows=rows, start=cached)
                    )
                else:
                    held = {*self.held, *(each.sequence for each in self.tasks if each.is_held)} - {
                        entry.sequence
                    }
                    assert held or entry.most > self.room  # only held caches leave no hope
                    assert not (entry.started and entry.promised >= entry.most and not self.has_paused)
                    self.refused.append(entry)
                    self.end(entry)
        if step := self.scheduler.next_step():
            entries = {entry.sequence: entry for entry in self.tasks}
            served = [entries[part.sequence] for part in step.segments]  # and none that has ended
            assert len(set(served)) == len(served) > 0
            assert len(served) == 1 or not any(self.tasks[entry].own_steps for entry in served)
            self.results.append(list(map(self.run, served, step.segments)))
        assert len(self.results) <= self.depth
        return step

    def run(self, entry, part):
        task, cache = self.tasks[entry], self.caches[part.sequence]
        assert not entry.request.is_halted
        assert part.sequence not in self.swapped
        assert part.start == len(cache)
        assert len(part.rows) <= task.most_tokens
        assert not part.assumed or self.depth > 1
        assert part.tokens or (part.tokens is None and self.run_ahead and not task.exact)
        if task.own_steps and (left := len(task.prompt) - part.start) > 0:
            assert len(part.tokens) == min(left, task.own_steps)
        cache += part.tokens or [self.chosen[part.sequence][1]]
        assert len(cache) < len(task.prompt) + max(task.max_tokens, 1)
        self.fill(part.sequence)
        if part.readout != "sample" or not part.rows:
            return None
        if part.assumed and self.chosen[part.sequence] != (part.start, part.tokens[0]):
            return None
        samples = []
        for end in (part.start + row + 1 for row in part.rows):
            self.chosen[part.sequence] = end, (token := next_token(cache[:end]))
            samples.append(Sampled(token, 0.0))
            if cache[end : end + 1] != [token]:
                break
        return Sampled(samples[0].token, 0.0, (), tuple(samples[1:]))

    def complete(self, seconds=0.01):
        outcomes = tuple(self.results.popleft())
        for place, entry, part, rewind_to in self.scheduler.complete(StepResult(outcomes, seconds)):
            task, received, cache = self.tasks[entry], self.received[entry], self.caches[entry.sequence]
            if rewind_to is not None:
                assert entry.sequence not in self.swapped
                del cache[rewind_to:], self.blocks[entry.sequence][-(-rewind_to // BLOCK) :]
            if outcome := outcomes[place]:
                for sample in (outcome, *outcome.further):
                    assert sample.token == next_token([*task.prompt, *received])
                    received.append(sample.token)
                known = [*task.prompt, *received]  # the request may end here, and its cache be kept
                assert cache[: len(known)] in (known, known[:-1])
                assert len(cache) == entry.progress.length
            else:
                received += [part.start + row for row in part.rows]
            if entry.progress.is_complete:
                assert len(received) == task.max_tokens if task.max_tokens else received == task.rows
                self.end(entry, keep=True)

    def step(self):
        """The sequences that one step serves."""
        step = self.issue()
        self.complete(0.01 if len(step.segments[-1].tokens) == 1 else 0.4)
        return {part.sequence for part in step.segments}

    def drain(self):
        while self.issue() or self.results:
            self.complete()


SLIPS = st.sampled_from([None, None, 1, 3, 20])  # no drafts, or how seldom their tokens are wrong


class Requests(RuleBasedStateMachine):
    @initialize(
        layout=st.sampled_from([(1, False), (1, True), (2, False), (3, False)]),
        room=st.sampled_from([200, 200, 400, 10**9]),
        unable=st.sampled_from([{}, {}, {}, {"swap": "it cannot"}]),
    )
    def start(self, layout, room, unable):
        self.ranks = Ranks(*layout, room, vocab_size=2**20, unable=unable)  # at most 8 rows a step

    @rule(
        length=st.integers(1, 150),
        max_tokens=st.sampled_from([1, 3, 20, 45]),
        copies=st.sampled_from([1, 1, 3, 12]),
        client=st.integers(0, 2),
        kind=st.sampled_from([{}, {}, {"exact": True}, {"own_steps": 50}]),
        alike=st.booleans(),
        slips=SLIPS,
    )
    def generate(self, length, max_tokens, copies, client, kind, alike, slips):
        for _ in range(copies):
            prompt = [*range(length - 1), self.ranks.count] if alike else [self.ranks.count] * length
            task = generation(prompt, max_tokens, drafter=slips and Guesser(prompt, slips), **kind)
            self.ranks.add(task, client, reuse=alike, least=length + max_tokens * (client > 0))

    @rule(
        length=st.integers(1, 80), max_tokens=st.sampled_from([1, 30]), client=st.integers(0, 2), slips=SLIPS
    )
    def hold(self, length, max_tokens, client, slips):
        self.ranks.add(
            generation(list(range(length)), max_tokens, drafter=slips and Guesser(range(length), slips)),
            client,
            is_held=True,
            least=(length + max_tokens) * (client > 0),
        )

    @precondition(lambda self: self.ranks.held)
    @rule()
    def free(self):
        self.ranks.memory.free(self.ranks.held.pop())

    @rule(rows=st.sets(st.integers(0, 40)), most_tokens=st.sampled_from([3, 100]))
    def read_logits(self, rows, most_tokens):
        self.ranks.add(Task(list(range(41)), "logits", sorted(rows), most_tokens=most_tokens))

    @precondition(lambda self: self.ranks.tasks)
    @rule(choice=st.integers(0, 100), how=st.sampled_from(["cancel", "pause", "pause"]))
    def interrupt(self, choice, how):
        entry = list(self.ranks.tasks)[choice % len(self.ranks.tasks)]
        self.ranks.end(entry) if how == "cancel" else self.ranks.pause(entry, not entry.request.is_halted)

    @rule(count=st.sampled_from([1, 1, 5, 30]), seconds=st.sampled_from([0.001, 0.3, 5.0]))
    def run(self, count, seconds):
        for _ in range(count):
            if step := self.ranks.issue():
                assert sum(len(part.rows) for part in step.segments if part.readout == "logits") <= 8
            elif self.ranks.results:
                self.ranks.complete(seconds)

    def teardown(self):
        """Left alone, every request ends, and all memory comes back."""
        if ranks := getattr(self, "ranks", None):
            for entry in ranks.tasks:
                ranks.pause(entry, False)
            ranks.drain()
            assert not ranks.tasks
            for sequence in [*ranks.held, *ranks.memory.prefixes.sequences]:
                ranks.memory.free(sequence)
            assert not ranks.memory.used.any()


TestRequests = Requests.TestCase
TestRequests.settings = settings(max_examples=50, stateful_step_count=25)


@pytest.mark.parametrize("layout", [(1, True), (2, False), (4, False)])
@pytest.mark.parametrize("slips", [1, 3, 20])
def test_replies_with_guesses_in_flight_give_way_to_one_another_and_lose_no_token(layout, slips):
    ranks, guesses = Ranks(*layout, room=200), 0
    for number in range(3):
        ranks.add(generation([number], 150, drafter=Guesser([number], slips)))
    while (step := ranks.issue()) or ranks.results:
        guesses += step.segments[0].assumed if step else bool(ranks.complete())
    assert (ranks.tasks, ranks.refused) == ({}, [])
    assert ranks.preemptions > 0
    assert guesses > 0


def test_guesses_take_only_the_steps_that_nobody_else_wants():
    ranks = Ranks(2)
    for number in range(2):
        ranks.add(generation([number], 100, drafter=Guesser([number], 20)))
    while len(ranks.tasks) == 2:
        if step := ranks.issue():
            assert not step.segments[0].assumed
        else:
            ranks.complete()


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt():
    ranks = Ranks()
    ranks.add(generation([1], 100))
    ranks.step()
    ranks.add(generation([1] * 10_000, 1))
    assert [ranks.step() for _ in range(10)] == [{1, 2}] * 10


def test_a_short_prompt_does_not_wait_for_a_long_one():
    ranks = Ranks()
    ranks.add(generation([1] * 10_000, 1))
    ranks.add(generation([1] * 3, 1))
    assert 2 in ranks.step() | ranks.step()


@pytest.mark.parametrize("head_start", [1, 300])
@pytest.mark.parametrize(("client", "max_tokens"), [(1, 2), (1, 1000), (0, 2)])
def test_a_request_behind_120_long_ones_has_its_first_token_within_a_few_steps(
    client, max_tokens, head_start
):
    ranks = Ranks(room=20_000)
    for number in range(120):
        ranks.add(generation([number] * 200, 2000))
    for _ in range(head_start):
        assert len(ranks.step()) <= MAX_RUNNING
    late = ranks.add(generation([7] * 16, max_tokens), client)
    for _ in range(5):
        ranks.step()
    assert ranks.received[late]


def test_clients_share_the_places_equally_and_each_keeps_its_order():
    ranks = Ranks()
    first, second = (
        [ranks.add(generation([1], 100), client).sequence for _ in range(50)] for client in (0, 1)
    )
    assert ranks.step() == {*first[:16], *second[:16]}


def test_all_start_though_only_two_could_finish_and_later_ones_give_way():
    ranks = Ranks(room=400)
    entries = [ranks.add(generation([number], 199)) for number in range(32)]
    for _ in range(5):
        ranks.step()
    assert all(ranks.received[entry] for entry in entries)
    while entries[0] in ranks.tasks:
        assert entries[0].sequence in ranks.step()
    ranks.drain()
    assert (ranks.refused, ranks.tasks) == ([], {})
    assert 30 <= ranks.preemptions < 300


def test_clients_take_turns_at_memory_that_only_one_can_have():
    ranks = Ranks(room=2000)
    first = ranks.add(generation([1] * 1100, 800))
    while not ranks.received[first]:
        ranks.step()
    second = ranks.add(generation([2] * 1100, 800), client=1)
    served = [ranks.step() for _ in range(3 * TURN_STEPS)]
    assert {second.sequence} in served[: TURN_STEPS + 1]
    assert {first.sequence} in served[-TURN_STEPS:]
    assert ranks.preemptions <= 3


def test_a_paused_request_gives_way_first():
    ranks = Ranks(room=300)
    paused, other = (ranks.add(generation([number] * 100, 50)) for number in range(2))
    while not ranks.received[other]:
        ranks.step()
    ranks.pause(paused, True)
    ranks.add(generation([3] * 100, 2))
    ranks.step()
    assert ranks.swapped == {paused.sequence}


def test_a_held_cache_waits_rather_than_take_what_a_reply_was_promised():
    ranks = Ranks(room=300)
    reply = ranks.add(generation([1] * 8, 192), least=200)
    ranks.step()
    held = ranks.add(generation([2] * 200, 1), client=1, is_held=True)
    ranks.drain()
    assert (len(ranks.received[reply]), ranks.held, ranks.refused) == (192, [held.sequence], [])
    late = ranks.add(generation([1] * 8, 192), least=200)
    assert (ranks.scheduler.admit(), late.room) == ([late], 100)


def test_later_promises_do_not_starve_a_held_cache():
    ranks = Ranks(room=1000)
    ranks.add(generation([1], 30), least=600)
    ranks.step()
    held = ranks.add(generation([2] * 500, 1), client=1, is_held=True)
    for _ in range(10):
        ranks.add(generation([1], 30), least=600)
        for _ in range(15):
            ranks.step() if held in ranks.tasks else None
    assert ranks.held == [held.sequence]


def test_of_two_held_replies_that_cannot_both_fit_one_is_refused_before_it_begins():
    ranks = Ranks(room=100)
    first, second = (ranks.add(generation([n] * 4, 66), is_held=True, least=70) for n in range(2))
    ranks.drain()
    assert (len(ranks.received[first]), ranks.received[second], ranks.refused) == (66, [], [second])


def test_of_prompts_that_begin_alike_one_is_read_for_all():
    ranks = Ranks()
    entries = [ranks.add(generation([*range(100), last], 5), reuse=True) for last in range(3)]
    ranks.drain()
    assert [entry.match.usable for entry in entries] == [0, 100, 100]


def test_every_rank_gets_a_step_of_its_own():
    for tasks in ([generation([1] * 1000, 1)], [generation([1, 2], 9)] * 3):
        ranks = Ranks(3)
        for task in tasks:
            ranks.add(task)
        ranks.step()
        assert [bool(ranks.issue()) for _ in range(4)] == [True, True, True, False]


def test_requests_with_steps_of_their_own_take_turns_with_the_others():
    ranks = Ranks()
    for client, own_steps in [(0, 0), (1, 64), (1, 64), (0, 0)]:
        ranks.add(generation([1], 10, own_steps=own_steps), client)
    assert [ranks.step() for _ in range(4)] == [{1, 4}, {2}, {1, 4}, {3}]


def test_a_suspect_takes_its_first_steps_alone():
    ranks = Ranks()
    ranks.add(generation([1], 10)).request.suspect = True
    ranks.add(generation([1], 10))
    assert [ranks.step() for _ in range(9)] == [*[{1}, {2}] * 3, {1}, {1, 2}, {1, 2}]


def settled_chunk(fixed_seconds, token_seconds):
    sizer = ChunkSizer(2048)
    for _ in range(10):
        sizer.observe(0, fixed_seconds + token_seconds)
        sizer.observe(sizer.tokens, fixed_seconds + token_seconds * sizer.tokens)
    return sizer.tokens


def test_chunks_are_sized_by_time():
    assert settled_chunk(0.01, 1 / 400) == 128
    assert settled_chunk(0.001, 1e-6) == 2048
    assert settled_chunk(0.0, 1.0) == 8
    assert settled_chunk(8.0, 1 / 400) == 2048  # smaller chunks would be no quicker


def test_a_prompt_is_cut_finer_for_more_ranks_but_never_into_crumbs():
    sizer = ChunkSizer(512)
    assert [sizer.overlapping(1024, ranks) for ranks in (1, 2, 3, 64)] == [1024, 64, 48, 32]
    assert sizer.overlapping(16_384, 2) == 256
