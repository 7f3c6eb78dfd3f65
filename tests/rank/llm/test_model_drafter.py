"""When a draft model runs, with a simulated one and simulated times. A step without a draft takes 1 s."""

import random
from dataclasses import dataclass, field

import pytest

from exo_jupyter.rank.llm.scheduling.draft_cost import DraftCost, Pace
from exo_jupyter.rank.llm.scheduling.model_drafter import DraftRecord, Guess, ModelDrafter

PROSE = list(range(100, 20_000))  # nothing in it can be looked up
COST = 0.08


@dataclass
class Draft:
    """It knows `truth`, but for the positions at which it is wrong or unsure."""

    truth: list
    is_right: object = lambda position: True
    confidence: object = lambda position: 0.7
    pass_seconds: float = 0.06
    token_seconds: float = 0.02
    capacity: int = 1024
    held: list = field(default_factory=list)
    passes: list = field(default_factory=list)  # the seconds of each

    def is_available(self):
        return True

    def unread(self, text):
        pairs = list(zip(self.held, text[:-1], strict=False))
        return len(text) - next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))

    def guess(self, text, sequence):
        assert len(text) <= self.capacity
        self.passes.append(max(self.pass_seconds, self.token_seconds * self.unread(text)))
        self.held, at = list(text), len(sequence)
        is_right = self.is_right(at) and text[-1] == self.truth[at - 1]
        return Guess(self.truth[at] if is_right else -at, self.confidence(at), self.passes[-1])

    def drafter(self, prompt, new, pace=Pace(1.0, 1)):  # noqa: B008
        record = DraftRecord()
        record.guessing.observe(self.pass_seconds)
        record.reading.observe(self.token_seconds)
        return ModelDrafter(self.truth[:prompt], prompt + new, self, record, lambda: pace)


def play(draft, prompt=256, new=300, cost=COST, **options):
    """Returns the speed against none, and the drafts by their positions."""
    drafter, at, seconds, drafts = draft.drafter(prompt, new, **options), prompt, 0.0, {}
    while at < prompt + new:
        drafts[at] = guesses = drafter.draft(cost, prompt + new - at - 1)
        seconds += 1 + cost * len(guesses)
        for guess in [*guesses, None]:
            drafter.add(draft.truth[at])
            at += 1
            if guess != draft.truth[at - 1]:
                break
    return new / (seconds + sum(draft.passes)), drafts


def by_chance(rate):
    return lambda position: random.Random(position).random() < rate


def test_a_good_draft_pays_and_a_long_text_costs_it_no_more():
    for prompt in (256, 10_000):
        assert play(Draft(PROSE, by_chance(0.7)), prompt)[0] > 1.6
    assert play(Draft(PROSE, by_chance(0.7), capacity=64), new=600)[0] > 1.5


def test_it_stops_where_it_is_unsure():
    sure = by_chance(0.75)
    _, drafts = play(Draft(PROSE, sure, lambda at: 0.9 if sure(at) else 0.1), new=600)
    later = [guess for at, guesses in drafts.items() if at > 500 for guess in guesses]
    assert len(later) > 200
    assert min(later) > 0


def test_wrong_guesses_cost_little_and_the_draft_is_back_when_they_are_right_again():
    assert play(Draft(PROSE, by_chance(0.02)), new=1000)[0] > 0.97
    _, drafts = play(Draft(PROSE, lambda at: at > 400), new=1000)
    assert not any(drafts[at] for at in range(300, 400))
    assert sum(at > 900 for at in drafts) < 60


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        ({"pass_seconds": 0.8}, {}),
        ({"token_seconds": 0.05}, {"new": 4}),  # reading takes longer than the reply
        ({}, {"cost": DraftCost().per_token(16), "pace": Pace(0.3, 16)}),
    ],
)
def test_a_draft_that_cannot_pay_never_runs(draft, options):
    assert play(Draft(PROSE, **draft), **options)[0] == 1


def test_a_copy_is_left_to_lookup():
    draft = Draft(PROSE[:600] * 2, by_chance(0.7))
    assert play(draft, 620)[0] > 5
    assert not draft.passes


def test_beside_other_streams_it_reads_a_little_at_a_time():
    draft = Draft(PROSE)
    assert play(draft, pace=Pace(0.6, 2))[0] > 2
    assert max(draft.passes) <= 0.6


def test_it_continues_after_guesses_in_flight_and_guesses_nothing_twice():
    draft = Draft(PROSE, confidence=lambda at: 0.95)
    drafter = draft.drafter(20, 100)
    assert drafter.draft(COST, 2) == drafter.draft(COST, 2) == PROSE[20:22]
    assert drafter.draft(0.0, 2, PROSE[20:22]) == PROSE[22:24]
    drafter.add(PROSE[20])
    assert drafter.draft(0.0, 2, PROSE[21:22]) == PROSE[22:24]
    assert len(draft.passes) == 4
    assert drafter.draft(0.0, 1, [PROSE[21], 7]) == [-23]  # after a guess that was not its own
