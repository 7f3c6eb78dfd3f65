"""The scheduler: it decides which requests run, which give way, and which tokens go into each step.

It is pure, and sees no clock or socket.
"""

import itertools
import math
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import structs

from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.messages.step import Sampled, Step, StepResult, StepSegment
from exo_jupyter.rank.llm.scheduling.chunk_sizer import ChunkSizer
from exo_jupyter.rank.llm.scheduling.draft_cost import DraftCost, Pace
from exo_jupyter.rank.llm.scheduling.kv_cache_manager import Claim, KVCacheManager
from exo_jupyter.rank.llm.scheduling.prefix_cache import Match, Prefix, Tokens, common_length
from exo_jupyter.rank.llm.scheduling.speculative import LONGEST_DRAFT
from exo_jupyter.rank.llm.scheduling.task import Task, TaskProgress

MAX_RUNNING = 32  # requests in a step. Each queue's first runs even beyond that
MAX_LOGITS_PER_STEP = 2**23  # floats: bounds the last rank's working memory, and one message
SHORT_REPLY = 16  # tokens: requests for no more than these do not queue behind their client's longer ones
TURN_STEPS = 128  # for which one queue has the first call on memory
_CLAIM_AHEAD = 32  # tokens, so that few steps have to ask for memory
_WORTH_WAITING = 32  # tokens that need not be run, if a request waits for another to read them
_WORTH_FORKING = 5  # likewise, for several replies to one prompt
_SUSPECT_TOKENS = 4


class Requester(Protocol):
    """The state of a request, as its client has left it. `Scheduler.review` must follow any change."""

    number: int
    client: int
    suspect: bool  # it may have killed a rank, so its first steps are its own

    @property
    def is_halted(self) -> bool: ...

    @property
    def is_urgent(self) -> bool: ...


@dataclass(eq=False)
class Entry:
    """A request's place in the scheduler, for one sequence. Through it, the request hands in its tasks."""

    request: Requester
    sequence: int
    claim: Claim  # what it needs in order to start, and then what it has
    least: int = 0  # the length that it is refused without
    promised: int = 0  # that it can count on, once it has started
    most: int = 0  # and that it may reach
    prompt: Tokens = field(default_factory=lambda: np.zeros(0, np.int32))  # if it may start from a prefix
    adapter: str = ""  # that its sequence runs with; empty for the base model
    is_held: bool = False  # its memory outlasts it, and it is never preempted
    is_short: bool = True
    lends: bool = False  # others may copy its prompt, once that is read, from any position
    on_preempt: Callable[[], None] = lambda: None
    reusable: Callable[[], int] = lambda: 2**31  # the most tokens that a prefix may now stand in for
    # The rest is the scheduler's.
    started: bool = False
    match: Match = field(default_factory=Match)
    room: int | None = None  # set if held caches leave it too little: the length that they do leave
    progress: TaskProgress | None = None
    samples: int = 0
    served: int = 0  # the number of its last step

    @property
    def is_paused(self) -> bool:
        return self.request.is_halted

    @property
    def is_suspect(self) -> bool:
        return self.request.suspect and self.samples < _SUSPECT_TOKENS

    @property
    def runs_alone(self) -> bool:
        return self.is_suspect or bool(self.progress and self.progress.task.own_steps)

    @property
    def owed(self) -> int:
        """The rows that it may yet take from what the held caches leave."""
        return max(0, self.promised - self.claim.length * self.is_held)

    @property
    def draft_room(self) -> int:
        """The length that guesses may take its sequence to."""
        return self.claim.length - self.is_held

    def reach(self, tokens: int = 1) -> int:
        """The length to have memory for. A held cache also runs the last token of a reply."""
        progress = self.progress
        return progress.reach(tokens) + (self.is_held and progress.task.max_tokens > 0) if progress else 0


@dataclass
class _Queue:
    """One client's short requests, or its long ones, in the order of their arrival."""

    started: dict[Entry, None] = field(default_factory=dict)
    waiting: dict[Entry, None] = field(default_factory=dict)
    served: int = 0  # the number of its last step
    prefilled: int = 0  # and of the last with a chunk of its prompts

    def candidates(self) -> list[Entry]:
        waiting = (entry for entry in self.waiting if not entry.is_paused)
        started = (entry for entry in self.started if not entry.is_paused)
        return [*started, *itertools.islice(waiting, MAX_RUNNING)]


_Ready = list[tuple[Entry, TaskProgress]]


class Completed(NamedTuple):
    """A segment whose result has come back, and is still wanted."""

    place: int  # in its step
    entry: Entry
    segment: StepSegment
    rewind_to: int | None  # set if a guess was wrong: the caller must cut the sequence back to this length


class Scheduler:
    """Batches requests continuously: a decode token for each that is ready, and chunked prefill.

    Queues take turns: the first request of each comes before the second of any. In that order requests get a
    place among the running, and the memory that they need now. To find it, prefixes are dropped, and then
    later requests are preempted: their caches are swapped out until there is room again.

    Up to one step for each rank is in flight. A sequence's prompt chunks may follow one another
    closely, since all ranks take steps in order; its next token must wait for the previous one. With
    `run_ahead` (one rank, whose engine is asynchronous) even that is issued a step early. In speculative
    decoding a token brings a draft of the next ones, and the caller drops those that prove wrong. Ranks that
    would be idle get steps of further guesses, so that a single reply fills the pipeline (as in PipeInfer).
    """

    def __init__(self, limits: Limits, memory: KVCacheManager, *, run_ahead: bool = False) -> None:
        self._ranks = 1 if limits.strategy == "tensor" else len(limits.budgets)  # a tensor split works as one
        self._memory = memory
        self._run_ahead = run_ahead
        self._max_rows = max(1, MAX_LOGITS_PER_STEP // limits.vocab_size)
        self._sizer = ChunkSizer(limits.chunk)
        self._draft_cost = DraftCost()
        self._queues: OrderedDict[tuple[int, bool], _Queue] = OrderedDict()
        self.running: list[Entry] = []
        self._in_flight: deque[tuple[Step, _Ready, int]] = deque()  # with its prompt tokens
        self._awaiting: dict[Entry, Claim] = {}  # those that wait for promises to end, with what they want
        self._steps = 0
        self._is_settled = True  # nothing has happened that could change `running`
        self._used = memory.used  # when that was chosen

    def add(self, entry: Entry) -> None:
        self._queues.setdefault(_key(entry), _Queue()).waiting[entry] = None
        self.review()

    def remove(self, entry: Entry) -> None:
        """End a request's turn. Its memory is the caller's to keep or free."""
        queue = self._queues[_key(entry)]
        del (queue.started if entry.started else queue.waiting)[entry]
        self._awaiting.pop(entry, None)
        if not (queue.started or queue.waiting):
            del self._queues[_key(entry)]
        self.review()

    def assign(self, entry: Entry, task: Task | None) -> None:
        """Give a started request its next task, or none. What the last one has in flight is dropped."""
        entry.progress, entry.served, entry.room = TaskProgress(task) if task else None, self._steps, None
        self.review()

    def review(self) -> None:
        """Note that a request, or the memory, has changed."""
        self._is_settled = False

    def pace(self) -> Pace:
        """What a drafter weighs its own time against."""
        return self._draft_cost.pace(max(1, len(self.running)), self._ranks)

    def admit(self) -> list[Entry]:
        """Choose the running requests. Returns those that start, and those that `room` must refuse or end."""
        is_settled = self._is_settled and self._memory.used is self._used
        answered = [] if is_settled and all(map(self._claim_ahead, self.running)) else self._choose_running()
        self._used = self._memory.used
        return answered

    def next_step(self) -> Step | None:
        """Call `admit` first."""
        active = [(each, each.progress) for each in self.running if each.progress]
        # A prompt chunk is computed before it returns, so issuing one early would only delay results.
        ahead = self._run_ahead and not any(progress.prefilling for _, progress in active)
        if len(self._in_flight) >= self._ranks + ahead:
            return None
        ready = [pair for pair in active if pair[1].prefilling or self._can_decode(pair[1])]
        segments = self._fill(ready, active) if ready else self._guess(active if self._ranks > 1 else [])
        if not segments:
            return None
        self._steps += 1
        served = sorted((pair for pair in active if pair[0] in segments), key=lambda pair: pair[0].served)
        spare = self._memory.spare_rows // (2 * len(self.running))  # a batch that rests keeps its padding
        step = Step(tuple(structs.replace(segments[entry], spare=spare) for entry, _ in served))
        for entry, progress in served:
            progress.in_flight += 1
            entry.served = self._queues[_key(entry)].served = self._steps
        chunks = (len(each.tokens or ()) for each in step.segments if not each.drafted)
        self._in_flight.append((step, served, sum(tokens for tokens in chunks if tokens > 1)))
        if self._steps % TURN_STEPS == 0:
            self._queues.move_to_end(next(iter(self._queues)))
            self.review()
        return step

    def complete(self, result: StepResult) -> list[Completed]:
        """Take the result of the oldest step in flight."""
        step, served, prompt_tokens = self._in_flight.popleft()
        # The time of a hook, or of a segment that was left out, says nothing about the model's.
        outcomes = zip(step.segments, result.outcomes, strict=True)
        if not (served[0][1].task.own_steps or any(each.assumed and not its for each, its in outcomes)):
            self._observe(step, prompt_tokens, result.seconds)
        wanted = []
        for place, (segment, (entry, progress)) in enumerate(zip(step.segments, served, strict=True)):
            progress.in_flight -= 1
            if progress.void:
                progress.void -= 1
            elif entry.progress is progress:
                is_wrong = False
                if isinstance(outcome := result.outcomes[place], Sampled):
                    is_wrong = progress.receive([each.token for each in (outcome, *outcome.further)])
                    self._count_sample(entry)
                wanted.append(Completed(place, entry, segment, progress.length if is_wrong else None))
        return wanted

    def _choose_running(self) -> list[Entry]:
        self._is_settled, self.running = True, []
        answered, places = list[Entry](), 0
        blocked: dict[tuple[int, bool], Entry] = {}  # in each queue, one that has found no memory
        for depth, entry in self._in_turn():
            is_new, before = not entry.started, blocked.get(_key(entry))
            if depth and places >= MAX_RUNNING and not entry.request.is_urgent:
                continue
            # A held cache may be waiting for the very request that was swapped out to end.
            if before and (is_new or (self._memory.is_swapped(entry.sequence) and not before.is_held)):
                continue
            if is_new and self._awaits_leader(entry):
                places += 1
            elif self._make_room(entry):
                places += 1
                self.running.append(entry)
            elif not self._is_settled:
                self.running = []  # until the steps in flight have returned
                break
            elif entry.room is None:
                blocked[_key(entry)] = entry
            answered += [entry] * (entry.room is not None or (is_new and entry.started))
        for entry in self.running:
            self._claim_ahead(entry)
        return answered

    def _in_turn(self) -> Iterator[tuple[int, Entry]]:
        """The requests that could run, each with its place in its queue."""
        rounds = itertools.zip_longest(*(queue.candidates() for queue in self._queues.values()))
        return ((depth, entry) for depth, entries in enumerate(rounds) for entry in entries if entry)

    def _awaits_leader(self, entry: Entry) -> bool:
        """Find its longest prefix. Of prompts that come together and begin alike, one prefills for all."""
        entry.match = match = self._memory.prefixes.match(entry.prompt[: entry.reusable() + 1], entry.adapter)
        if len(entry.prompt):
            entry.claim = replace(entry.claim, source=match.sequence, shared=match.usable)
        for leader in self.running:
            if (
                len(leader.prompt)
                and leader.adapter == entry.adapter
                and not (leader.samples or leader.is_held)
            ):
                common = common_length(leader.prompt, entry.prompt)
                is_same = common == len(leader.prompt) == len(entry.prompt)
                if common - match.usable >= (
                    _WORTH_FORKING if is_same else _WORTH_WAITING
                ) and 2 * common >= len(leader.prompt):
                    return True
        return False

    def _make_room(self, entry: Entry) -> bool:
        """Get a request the memory for its next step, if need be from those that come after it."""
        memory, sequence, claim = self._memory, entry.sequence, entry.claim
        if not entry.started and entry.least > claim.length and self._is_hopeless(entry, entry.least):
            return False
        if not (entry.started or memory.can_swap):
            claim = replace(claim, length=max(claim.length, self._longest(entry, entry.most)))
        elif entry.reach() > claim.length:
            claim = replace(claim, length=entry.reach())
        if claim is not entry.claim or not entry.started or memory.is_swapped(sequence):
            fits_now = memory.fits(sequence, claim, memory.prefixes.sequences)
            victims = {} if fits_now else self._victims(entry)
            if not (fits_now or memory.fits(sequence, claim, [*memory.prefixes.sequences, *victims])):
                self._is_hopeless(entry, claim.length)
                return False
            if self._breaks_promise(entry, claim):
                self._awaiting[entry] = replace(claim, length=max(claim.length, entry.promised))
                return False
            if not entry.started and self._overtakes(entry):
                return False
            if not fits_now and self._in_flight:  # a result may yet have to cut its victim back
                self.review()
                return False
            self._grant(entry, claim, victims)
        return True

    def _claim_ahead(self, entry: Entry) -> bool:
        """Take free memory for a request's next tokens. Returns whether it has enough for one."""
        if entry.reach(1 + LONGEST_DRAFT) > entry.claim.length:
            ample = replace(entry.claim, length=entry.reach(_CLAIM_AHEAD + LONGEST_DRAFT))
            if self._memory.fits(entry.sequence, ample) and not self._breaks_promise(entry, ample):
                self._grant(entry, ample, {})
        return entry.reach() <= entry.claim.length

    def _grant(self, entry: Entry, claim: Claim, victims: dict[int, Entry]) -> None:
        for sequence in self._memory.grant(entry.sequence, claim, list(victims)):
            victims[sequence].on_preempt()
        self._awaiting.pop(entry, None)
        entry.claim = Claim(claim.rows, claim.length, reserve=claim.reserve)
        if not entry.started:
            queue, entry.started = self._queues[_key(entry)], True
            queue.started[entry] = queue.waiting.pop(entry)

    def _victims(self, entry: Entry) -> dict[int, Entry]:
        """Those that can give way to it, by sequence: the paused first, then the last in turn.

        One without a task is in its handler's hands, and will soon have one or end.
        """
        rounds = itertools.zip_longest(*(queue.started for queue in self._queues.values()))
        later = [each for entries in rounds for each in entries if each and each is not entry][::-1]
        able = (each for each in later if each.progress and not each.is_held and each not in self.running)
        ordered = sorted(able, key=lambda each: not each.is_paused) if self._memory.can_swap else []
        return {each.sequence: each for each in ordered}

    def _unheld(self, entry: Entry) -> list[Entry]:
        every = (each for queue in self._queues.values() for each in queue.started)
        return [each for each in every if not each.is_held and each is not entry]

    def _fits_beside_held(self, entry: Entry, claim: Claim, spare: Sequence[int] = ()) -> bool:
        passing = [*self._memory.prefixes.sequences, *(each.sequence for each in self._unheld(entry))]
        return self._memory.fits(entry.sequence, claim, passing, spare)

    def _longest(self, entry: Entry, most: int) -> int:
        """The greatest length, up to `most`, that the held caches leave it room for."""

        def is_too_long(length: int) -> bool:
            return not self._fits_beside_held(entry, replace(entry.claim, length=length))

        return bisect_left(range(1, most), True, key=is_too_long) if is_too_long(most) else most

    def _is_hopeless(self, entry: Entry, length: int) -> bool:
        """Whether no waiting would give it this length. If so, it is answered once its steps are back."""
        if (room := self._longest(entry, length)) == length:
            return False
        if entry.progress and entry.progress.in_flight:
            self.review()
        else:
            entry.room = room
        return True

    def _breaks_promise(self, entry: Entry, claim: Claim) -> bool:
        """Whether held caches, which give nothing back, would leave a request less than it was promised."""
        if entry.started and (claim.length <= entry.promised or not entry.is_held):
            return False
        every = (each for queue in self._queues.values() for each in queue.started)
        others = [each for each in every if each.owed and not each.is_paused and each is not entry]
        owed = [each.owed for each in others if each.is_held]
        # The others can take turns, so the largest of them counts for all.
        owed += sorted(each.owed for each in others if entry.is_held and not each.is_held)[-1:]
        whole = replace(claim, length=max(claim.length, entry.promised))
        return bool(owed) and not self._fits_beside_held(entry, whole, owed)

    def _overtakes(self, entry: Entry) -> bool:
        """Whether a promise to it would prolong the wait of an earlier request."""
        earlier = (pair for pair in self._awaiting.items() if pair[0].request.number < entry.request.number)
        waiting = ((each, replace(claim, source=None)) for each, claim in earlier if not each.is_paused)
        return entry.owed > 0 and not all(self._fits_beside_held(*pair, [entry.owed]) for pair in waiting)

    def _count_sample(self, entry: Entry) -> None:
        entry.samples += 1
        if entry.samples == 1 and len(entry.prompt):
            if entry.lends:
                self._memory.prefixes.lend(
                    Prefix(entry.sequence, entry.prompt, can_rewind=True, adapter=entry.adapter)
                )
            self.review()

    def _observe(self, step: Step, prompt_tokens: int, seconds: float) -> None:
        drafted = sum(segment.drafted for segment in step.segments)
        if prompt_tokens or not drafted:
            self._sizer.observe(prompt_tokens, seconds)
        if not prompt_tokens:
            self._draft_cost.observe(len(step.segments) + drafted, seconds)

    def _can_decode(self, progress: TaskProgress) -> bool:
        return progress.decoding and progress.unknown <= (self._run_ahead and not progress.task.exact)

    def _fill(self, ready: _Ready, active: _Ready) -> dict[Entry, StepSegment]:
        ready.sort(key=lambda pair: pair[0].served)
        first = min(ready, key=lambda pair: self._queues[_key(pair[0])].served)
        ready = [first] if first[0].runs_alone else [pair for pair in ready if not pair[0].runs_alone]
        decoding = sum(progress.decoding for _, progress in active)
        decode = self._decode([pair for pair in ready if not pair[1].prefilling], decoding)
        prefilling = [pair for pair in ready if pair[1].prefilling]
        return decode | self._prefill(prefilling, streams_waiting=decoding > 0)

    def _decode(self, ready: _Ready, decoding: int) -> dict[Entry, StepSegment]:
        share = math.ceil(decoding / self._ranks)  # an equal one for each step in flight keeps all at work
        cost = self._draft_cost.per_token(max(share, 1))
        return {
            entry: progress.next_token(entry.sequence, cost, entry.draft_room)
            for entry, progress in ready[:share]
        }

    def _guess(self, active: _Ready) -> dict[Entry, StepSegment]:
        """Give ranks that would be idle a step of guesses, for one of the replies that are in flight."""
        for entry, progress in sorted(active, key=lambda pair: pair[0].served):
            if progress.task.drafter:
                # A step that is no wider than the one before it is done when that is found wrong.
                most = max(progress.width, self._draft_cost.width(progress.streak, self._ranks))
                if segment := progress.next_guess(entry.sequence, 0.0, entry.draft_room, most):
                    return {entry: segment}
        return {}

    def _prefill(self, ready: _Ready, *, streams_waiting: bool) -> dict[Entry, StepSegment]:
        tokens, rows, segments = self._sizer.budget(streams_waiting), self._max_rows, {}
        for entry, progress in sorted(ready, key=lambda pair: self._queues[_key(pair[0])].prefilled):
            task = progress.task
            if size := task.own_steps:
                if task.reply_from is not None:
                    size = min(size, max(1, task.reply_from - task.start - progress.issued))
                segments[entry] = progress.next_chunk(entry.sequence, size, size)
            elif len(task.prompt) == 1 and task.max_tokens:  # it is a reply's next token in all but name
                segments[entry] = progress.next_chunk(entry.sequence, 1, 1)
            elif tokens > 0 and rows > 0:
                most = min(tokens, self._sizer.overlapping(len(task.prompt), self._ranks))
                segments[entry] = segment = progress.next_chunk(entry.sequence, most, rows)
                tokens, rows = tokens - len(segment.tokens or ()), rows - len(segment.rows)
                self._queues[_key(entry)].prefilled = self._steps + 1
        return segments


def _key(entry: Entry) -> tuple[int, bool]:
    return entry.request.client, entry.is_short
