"""What a request hands to the scheduler, and how far that has come. Pure."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from exo_jupyter.protocol.messages.step import Readout, StepSegment
from exo_jupyter.rank.llm.scheduling.speculative import Drafter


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
    most_rows: float = math.inf  # in one step
    exact: bool = False  # a sampled token is never run before rank 0 has seen it
    allowed: bytes = b""  # for its first sample, as in StepSegment
    drafter: Drafter | None = None  # it knows the sequence up to the end of the prompt
    # To run alone, unbatched: the fixed size of its prefill chunks, in tokens. With 0 it shares its steps.
    own_steps: int = 0
    # With steps of its own, tokens from this position on run one at a time, as a reply's do.
    reply_from: int | None = None


@dataclass(eq=False)
class TaskProgress:
    """Cuts a task into segments, and follows their results."""

    task: Task
    issued: int = 0  # tokens that steps have been issued for
    in_flight: int = 0  # segments
    returned: int = 0  # samples that have come back
    newest: int = 0  # the last of them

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
    def is_complete(self) -> bool:
        return not (self.prefilling or self.decoding or self.in_flight)

    @property
    def added(self) -> int:
        """How many tokens the steps issued so far add to the sequence."""
        return 0 if self.task.reread else self.issued

    def reach(self, tokens: int) -> int:
        """The sequence's length after the prompt, or after this many more sampled tokens. 0 for a reread."""
        task, prompt = self.task, len(self.task.prompt)
        most = prompt + max(task.max_tokens - 1, 0)
        return 0 if task.reread else task.start + min(most, max(prompt, self.issued + tokens))

    def draft(self, cost: float, room: float = math.inf) -> list[int]:
        """`room` is the length that the sequence may reach."""
        task = self.task
        most = min(task.max_tokens - self.samples_issued, room - task.start - self.issued) - 1
        return task.drafter.draft(cost, int(most)) if task.drafter else []

    def next_chunk(self, sequence: int, most_tokens: int, most_rows: int) -> StepSegment:
        task, begin = self.task, self.issued
        end, most_rows = min(len(task.prompt), begin + most_tokens), int(min(most_rows, task.most_rows))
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
        )

    def next_token(self, sequence: int, draft_cost: float, room: int) -> StepSegment:
        """The newest token with a draft of the next ones or, running ahead, the token that is on its way."""
        known = self.samples_issued == self.returned
        draft = self.draft(draft_cost, room) if known else []
        start, rows = self.task.start + self.issued, tuple(range(1 + len(draft)))
        self.issued += len(rows)
        tokens = (self.newest, *draft) if known else None
        return StepSegment(sequence, start, tokens, "sample", rows, drafted=len(draft))

    def receive(self, tokens: Sequence[int], drafted: int) -> None:
        self.issued -= drafted + 1 - len(tokens)
        self.returned += len(tokens)
        self.newest = tokens[-1]
        if drafter := self.task.drafter:
            for token in tokens:
                drafter.add(token)
