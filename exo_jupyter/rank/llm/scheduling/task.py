"""What a request hands to the scheduler, and how far that has come. Pure."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from exo_jupyter.protocol.messages.step import Readout, StepSegment
from exo_jupyter.rank.llm.scheduling.speculative import LONGEST_DRAFT, Drafter


@dataclass(frozen=True)
class Task:
    """Tokens to run on a sequence, and what to read from them."""

    prompt: Sequence[int]
    readout: Readout = "logits"
    rows: Sequence[int] = ()  # ascending indices into the prompt, where logits are wanted
    targets: Sequence[int] = ()  # for "score": the token after each one of the prompt
    max_tokens: int = 0  # how many to sample
    start: int = 0  # the position of prompt[0]
    reread: bool = False
    most_tokens: float = math.inf  # of the prompt, in one step
    exact: bool = False  # a sampled token is never run before rank 0 has seen it
    allowed: bytes = b""  # for its first sample, as in StepSegment
    drafter: Drafter | None = None  # it knows the sequence up to the end of the prompt
    # To run alone, unbatched: the fixed size of its prefill chunks, in tokens. With 0 it shares its steps.
    own_steps: int = 0
    # With steps of its own, tokens from this position on run one at a time, as a reply's do.
    reply_from: int | None = None
    alternatives: int = 0  # as in StepSegment


@dataclass(eq=False)
class TaskProgress:
    """Cuts a task into segments, and follows their results.

    Several segments of a reply may be in flight, each going on from the guesses before it. A wrong guess
    takes back all that was issued after it, and makes those segments void.
    """

    task: Task
    issued: int = 0  # tokens that steps have been issued for
    in_flight: int = 0  # segments
    returned: int = 0  # samples that have come back
    newest: int = 0  # the last of them
    guesses: list[int] = field(default_factory=list)  # the tokens issued after it
    void: int = 0  # this many of the oldest segments in flight
    streak: int = 0  # guesses that were right, in a row
    width: int = 1  # the tokens of the last segment that decoded
    _declined: float = math.inf  # the cost at which the drafter had nothing to add to `guesses`

    @property
    def prefilling(self) -> bool:
        return self.issued < len(self.task.prompt)

    @property
    def samples_issued(self) -> int:
        return self.issued - len(self.task.prompt) + 1

    @property
    def decoding(self) -> bool:
        return not self.prefilling and self.samples_issued < self.task.max_tokens

    @property
    def unknown(self) -> int:
        """How many samples have been issued, and have not come back."""
        return self.samples_issued - self.returned

    @property
    def is_complete(self) -> bool:
        return not (self.prefilling or self.decoding or self.in_flight)

    @property
    def added(self) -> int:
        """How many tokens the steps issued so far add to the sequence."""
        return 0 if self.task.reread else self.issued

    @property
    def length(self) -> int:
        """The position of the next token to be issued."""
        return self.task.start + self.issued

    def reach(self, tokens: int) -> int:
        """The sequence's length after the prompt, or after this many more sampled tokens. 0 for a reread."""
        task, prompt = self.task, len(self.task.prompt)
        most = prompt + max(task.max_tokens - 1, 0)
        return 0 if task.reread else task.start + min(most, max(prompt, self.issued + tokens))

    def next_chunk(self, sequence: int, most_tokens: int, most_rows: int) -> StepSegment:
        task, begin = self.task, self.issued
        end = min(len(task.prompt), begin + int(min(most_tokens, task.most_tokens)))
        rows = task.rows[bisect_left(task.rows, begin) : bisect_left(task.rows, end)]
        if len(rows) > most_rows:
            rows, end = rows[:most_rows], rows[most_rows]
        self.issued = end
        return StepSegment(
            sequence,
            task.start + begin,
            tuple(task.prompt[begin:end]),
            task.readout,
            rows=tuple(row - begin for row in rows),
            targets=tuple(task.targets[row] for row in rows) if task.targets else (),
            reread=task.reread,
            allowed=task.allowed if rows else b"",
            alternatives=task.alternatives,
        )

    def next_token(self, sequence: int, draft_cost: float, room: int) -> StepSegment:
        """The newest token with a draft of the next ones. `room` is the length that the sequence may reach.

        Running ahead, it is the token that is on its way, unless a draft is in sight: that gains more.
        """
        if not self.unknown:
            self.guesses = self._draft(draft_cost, min(self._fitting(room) - 1, LONGEST_DRAFT))
            return self._decoding(sequence, (self.newest, *self.guesses))
        return self.next_guess(sequence, draft_cost, room, LONGEST_DRAFT) or self._decoding(sequence, None)

    def next_guess(self, sequence: int, draft_cost: float, room: int, most: int) -> StepSegment | None:
        """Guesses that go on from the segments in flight, if the drafter has any."""
        is_open = self.returned > 0 and self.unknown == len(self.guesses) + 1
        if not (is_open and (draft := self._draft(draft_cost, min(self._fitting(room), most)))):
            return None
        self.guesses += draft
        return self._decoding(sequence, tuple(draft), assumed=True)

    def receive(self, tokens: Sequence[int]) -> bool:
        """Take the samples of the oldest segment. Returns whether the ranks must rewind to `length`."""
        self.returned, self.newest, self._declined = self.returned + len(tokens), tokens[-1], math.inf
        if drafter := self.task.drafter:
            for token in tokens:
                drafter.add(token)
        guessed, self.guesses = self.guesses[: len(tokens)], self.guesses[len(tokens) :]
        if guessed == list(tokens[: len(guessed)]):
            self.streak = self.streak + len(guessed) if guessed else 0
            return False
        self.issued -= self.unknown
        self.guesses, self.void, self.streak = [], self.in_flight, 0
        return True

    def _fitting(self, room: int) -> int:
        """How many more tokens may be issued."""
        return min(self.task.max_tokens - self.samples_issued, room - self.length)

    def _draft(self, cost: float, most: int) -> list[int]:
        """A drafter may be dear, so it is not asked again what it has declined."""
        if not (self.task.drafter and most > 0 and cost < self._declined):
            return []
        draft = self.task.drafter.draft(cost, most, tuple(self.guesses))
        self._declined = math.inf if draft else cost
        return draft

    def _decoding(
        self, sequence: int, tokens: tuple[int, ...] | None, *, assumed: bool = False
    ) -> StepSegment:
        start, self.width = self.length, len(tokens) if tokens else 1
        self.issued += self.width
        rows = tuple(range(self.width))
        return StepSegment(sequence, start, tokens, "sample", rows, drafted=self.width - 1, assumed=assumed)
