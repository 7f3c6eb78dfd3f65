from collections import deque
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.messages.step import Sampled, StepResult
from exo_jupyter.protocol.model_spec import CacheBudget
from exo_jupyter.rank.llm.scheduler import ChunkSizer, Scheduler, Task


def next_token(history):
    """Stands for a model: any token that is lost, doubled or out of order changes all later ones."""
    return hash(tuple(history)) % 1000


def generation(prompt, max_tokens, **settings):
    return Task(prompt, "sample", [len(prompt) - 1], max_tokens=max_tokens, **settings)


def limits(ranks, vocab_size=100):
    return Limits(context=10**5, vocab_size=vocab_size, chunk=2048, budgets=(CacheBudget(10**9, ()),) * ranks)


class Ranks(RuleBasedStateMachine):
    """Plays the ranks: executes steps as they would, and returns results late and in order."""

    @initialize(layout=st.sampled_from([(1, False), (1, True), (2, False), (3, False)]))
    def start(self, layout):
        ranks, self.run_ahead = layout
        self.depth = ranks + self.run_ahead
        self.scheduler = Scheduler(limits(ranks, 2**20), run_ahead=self.run_ahead)  # at most 8 rows a step
        self.tasks, self.received, self.caches = {}, {}, {}
        self.results = deque()
        self.count = 0

    @rule(
        length=st.integers(1, 150),
        max_tokens=st.integers(1, 6),
        copies=st.sampled_from([1, 1, 1, 12]),
        kind=st.sampled_from([{}, {}, {"exact": True}, {"own_steps": 50}]),
    )
    def generate(self, length, max_tokens, copies, kind):
        for _ in range(copies):
            self.add(generation([self.count + n for n in range(length)], max_tokens, **kind))

    @rule(rows=st.sets(st.integers(0, 40)), most_rows=st.sampled_from([3, 100]))
    def read_logits(self, rows, most_rows):
        self.add(Task(list(range(41)), "logits", sorted(rows), most_rows=most_rows))

    def add(self, task):
        self.count += 1
        self.caches[self.count] = []
        self.give(self.count, task)

    def give(self, sequence, task):
        self.tasks[sequence], self.received[sequence] = replace(task, start=len(self.caches[sequence])), []
        self.scheduler.add(sequence, self.tasks[sequence])

    @precondition(lambda self: self.tasks)
    @rule(choice=st.integers(0, 100), goes_on=st.booleans())
    def cancel(self, choice, goes_on):
        """A sequence may get its next task while steps of the last are still in flight."""
        sequence = list(self.tasks)[choice % len(self.tasks)]
        self.end(sequence)
        if goes_on:
            self.give(sequence, generation([choice, 1], 2))

    def end(self, sequence):
        assert self.tasks.pop(sequence).start + self.scheduler.added(sequence) == len(self.caches[sequence])
        self.scheduler.remove(sequence)

    @rule()
    def issue(self):
        self.execute()

    def execute(self):
        if step := self.scheduler.next_step():
            assert len({part.sequence for part in step.segments}) == len(step.segments) > 0
            assert sum(len(part.rows) for part in step.segments if part.readout == "logits") <= 8
            assert len(step.segments) == 1 or not any(self.tasks[p.sequence].own_steps for p in step.segments)
            self.results.append([self.run(part) for part in step.segments])
        assert len(self.results) <= self.depth
        return step

    def run(self, part):
        task = self.tasks[part.sequence]  # nothing is issued for a task that has ended
        cache = self.caches[part.sequence]
        assert part.start == len(cache)
        assert len(part.rows) <= task.most_rows
        assert part.tokens or (part.tokens is None and self.run_ahead and not task.exact)
        if task.own_steps and (left := task.start + len(task.prompt) - part.start) > 0:
            assert len(part.tokens) == min(left, task.own_steps)
        cache += part.tokens or [next_token(cache)]
        assert len(cache) < task.start + len(task.prompt) + max(task.max_tokens, 1)
        return Sampled(next_token(cache), 0.0) if part.readout == "sample" and part.rows else None

    @precondition(lambda self: self.results)
    @rule(seconds=st.sampled_from([0.001, 0.3, 5.0]))
    def complete(self, seconds):
        outcomes = tuple(self.results.popleft())
        for index, part in self.scheduler.complete(StepResult(outcomes, seconds)):
            task, received = self.tasks[part.sequence], self.received[part.sequence]
            if outcome := outcomes[index]:
                earlier = self.caches[part.sequence][: task.start]
                assert outcome.token == next_token([*earlier, *task.prompt, *received])
                received.append(outcome.token)
            else:
                received += [part.start + row for row in part.rows]
            if self.scheduler.is_complete(part.sequence):
                assert len(received) == task.max_tokens if task.max_tokens else received == task.rows
                self.end(part.sequence)

    def teardown(self):
        """Left alone, every task is completed."""
        while hasattr(self, "scheduler") and (self.execute() or self.results):
            self.complete(0.001)
        assert not getattr(self, "tasks", None)


TestRanks = Ranks.TestCase
TestRanks.settings = settings(max_examples=60, stateful_step_count=40)


def run_step(scheduler):
    step = scheduler.next_step()
    outcomes = tuple(Sampled(7, 0.0) if part.rows else None for part in step.segments)
    scheduler.complete(StepResult(outcomes, 0.01 if len(step.segments[-1].tokens) == 1 else 0.4))
    return {part.sequence for part in step.segments}


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt():
    scheduler = Scheduler(limits(1))
    scheduler.add(0, generation([1], 100))
    run_step(scheduler)
    scheduler.add(1, generation([1] * 10_000, 1))
    assert [run_step(scheduler) for _ in range(10)] == [{0, 1}] * 10


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = Scheduler(limits(1))
    scheduler.add(0, generation([1] * 10_000, 1))
    scheduler.add(1, generation([1] * 3, 1))
    assert 1 in run_step(scheduler) | run_step(scheduler)


def test_every_rank_gets_a_step_of_its_own():
    for tasks in ([generation([1] * 1000, 1)], [generation([1], 9)] * 3):
        scheduler = Scheduler(limits(3))
        for sequence, task in enumerate(tasks):
            scheduler.add(sequence, task)
        run_step(scheduler)
        assert [bool(scheduler.next_step()) for _ in range(4)] == [True, True, True, False]


def test_a_request_with_steps_of_its_own_takes_turns_with_the_others():
    scheduler = Scheduler(limits(1))
    for sequence, own_steps in enumerate([0, 64, 0]):
        scheduler.add(sequence, generation([1], 10, own_steps=own_steps))
    assert [run_step(scheduler) for _ in range(4)] == [{0, 2}, {1}] * 2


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
