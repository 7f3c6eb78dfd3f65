"""Decides when a draft model runs for a reply, what it reads and how far it guesses. Pure."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from exo_jupyter.protocol.model_spec import DRAFT_CHUNK
from exo_jupyter.rank.llm.scheduling.draft_cost import Pace
from exo_jupyter.rank.llm.scheduling.speculative import (
    LEAST_GAIN,
    LONGEST_DRAFT,
    NgramDrafter,
    best_length,
)

# How often a guess is right, until that has been seen: in all, and by fifths of the draft's confidence.
_HOPED_RATE = 0.75
_PRIORS = (0.2, 0.4, 0.55, 0.8, 0.95)
_PRIOR_GUESSES = 4  # what those count for
_INHERITED_GUESSES = 12  # and what earlier replies count for
_FADING = 0.98  # of earlier guesses, at each new one

_FIRST_TOKENS = 4  # are always read, since attention rests on them
_LEAST_READ = 64  # tokens
_READING_SHARE = 0.3  # of the time that drafts are expected to save, for reading more than the least
_USUAL_REPLY = 128  # tokens that a reply is expected to go on for, or as many as it has if that is more
_ALONE_SECONDS, _ALONE_STEPS = 0.5, 4  # the longer is how long it may read at once, while no other waits
_PASS_TOKENS = 4  # take little longer than one

_TRIAL_SHARE = 0.02  # of the time, for finding out whether a draft that did not pay does now
_TRIAL_GUESSES = 16


class Guess(NamedTuple):
    token: int
    confidence: float | None  # the draft model's probability for it; None if it came from elsewhere
    seconds: float = 0.0  # that it took


class DraftCache(Protocol):
    """One reply's KV cache in the draft model.

    Attributes:
        capacity: The most tokens that it holds.
    """

    capacity: int

    def is_available(self) -> bool:
        """False while other replies have all the memory, and once the draft has failed."""

    def unread(self, text: Sequence[int]) -> int:
        """How many tokens `guess` would have to run."""

    def guess(self, text: Sequence[int], sequence: Sequence[int]) -> Guess | None:
        """What follows `text`, which stands for the whole `sequence`. None if the draft fails."""


class Duration:
    """The seconds that something takes, which a few slow times do not change."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=9)
        self.usual = self.least = 0.0

    def observe(self, seconds: float) -> None:
        self.least = min(self.least, seconds) if self._recent else seconds
        self._recent.append(seconds)
        self.usual = sorted(self._recent)[(len(self._recent) - 1) // 2]

    def hope(self) -> None:
        """Forget all but the best, since what made it slow may be over."""
        self._recent.clear()
        self.observe(self.least)


@dataclass
class Acceptance:
    """How often a draft model's guess is right, if those before it were."""

    # Counts of guesses, for each band of confidence.
    _right: list[float] = field(default_factory=lambda: [0.0] * len(_PRIORS))
    _seen: list[float] = field(default_factory=lambda: [0.0] * len(_PRIORS))

    def inherited(self) -> "Acceptance":
        """Where a new reply starts from, whose own guesses soon count for more."""
        weight = _INHERITED_GUESSES / max(_INHERITED_GUESSES, sum(self._seen))
        return Acceptance([weight * each for each in self._right], [weight * each for each in self._seen])

    @property
    def rate(self) -> float:
        return (sum(self._right) + _PRIOR_GUESSES * _HOPED_RATE) / (sum(self._seen) + _PRIOR_GUESSES)

    def rate_at(self, confidence: float) -> float:
        return self._rate_in(_band(confidence))

    def surplus(self, chance: float, price: float) -> float:
        """The tokens that one more guess is expected to yield beyond its `price`, if a poor one is dropped.

        `chance` is that of all before it being right.
        """
        weights = [seen + _PRIOR_GUESSES / len(_PRIORS) for seen in self._seen]
        gains = (weight * max(0, chance * self._rate_in(band) - price) for band, weight in enumerate(weights))
        return sum(gains) / sum(weights)

    def observe(self, confidence: float, is_right: bool) -> None:
        self._right = [_FADING * count for count in self._right]
        self._seen = [_FADING * count for count in self._seen]
        self._right[_band(confidence)] += is_right
        self._seen[_band(confidence)] += 1

    def _rate_in(self, band: int) -> float:
        return (self._right[band] + _PRIOR_GUESSES * _PRIORS[band]) / (self._seen[band] + _PRIOR_GUESSES)


def _band(confidence: float) -> int:
    return min(int(confidence * len(_PRIORS)), len(_PRIORS) - 1)


@dataclass
class DraftRecord:
    """What all replies have shown of a draft model."""

    guessing: Duration = field(default_factory=Duration)  # one token
    reading: Duration = field(default_factory=Duration)  # each of many
    acceptance: Acceptance = field(default_factory=Acceptance)
    trial_seconds: float = 0.0  # that may be spent on a draft that is not expected to pay

    def note(self, tokens: int, seconds: float) -> None:
        """Learn from a pass. One of middling length tells neither time."""
        if tokens <= _PASS_TOKENS:
            self.guessing.observe(seconds)
        elif tokens >= 4 * _PASS_TOKENS:
            self.reading.observe(seconds / tokens)


class ModelDrafter:
    """Drafts with a small model, or by prompt lookup where that promises more.

    The model reads nothing until it is expected to pay, and then only as much of the end of a long text as
    is worth the time. So its cost does not grow with the prompt, and nor does its cache.
    """

    def __init__(
        self,
        history: Sequence[int],
        limit: int,
        cache: DraftCache,
        record: DraftRecord,
        pace: Callable[[], Pace],
    ) -> None:
        """`limit` is the length that a draft may take the sequence to."""
        self._lookup = NgramDrafter(history, limit)
        self._tokens = list(history)
        self._begun, self._limit = len(history), limit
        self._cache, self._record, self._pace = cache, record, pace
        self._acceptance = record.acceptance.inherited()
        self._guesses: list[Guess] = []  # of what follows `_tokens`
        self._skipped: int | None = None  # tokens after the first few that the model does not read

    def add(self, token: int) -> None:
        self._lookup.add(token)
        self._tokens.append(token)
        self._record.trial_seconds += _TRIAL_SHARE * self._pace().seconds
        if self._guesses:
            guess, *rest = self._guesses
            self._guesses = rest if guess.token == token else []
            if guess.confidence is not None:  # it counts even if it was never verified
                self._acceptance.observe(guess.confidence, guess.token == token)
                self._record.acceptance.observe(guess.confidence, guess.token == token)

    def draft(self, cost: float, most: int, assumed: Sequence[int] = ()) -> list[int]:
        looked_up, rival = self._lookup.propose(cost, most, assumed)
        most, pace = min(most, LONGEST_DRAFT, self._limit - len(self._tokens) - len(assumed)), self._pace()
        if most < 1 or not pace.seconds:
            return looked_up
        record, reading_share = self._record, _READING_SHARE
        gain = _gain(self._acceptance.rate, cost + record.guessing.usual / pace.seconds, most)
        if gain <= LEAST_GAIN and not looked_up and (hoped := self._begin_trial(cost, most, pace)):
            gain, reading_share = hoped, 0.0
        if gain <= rival or not self._cache.is_available():
            return looked_up
        if [guess.token for guess in self._guesses[: len(assumed)]] != list(assumed):
            self._guesses = [Guess(token, None) for token in assumed]
        ahead = min(self._limit - len(self._tokens), max(_USUAL_REPLY, len(self._tokens) - self._begun))
        saving = ahead * pace.seconds * (1 / (rival if looked_up else 1) - 1 / gain)
        if not self._catch_up(saving, reading_share, pace):
            return looked_up
        return self._guessed(len(assumed), most, gain * cost, gain / pace.seconds) or looked_up

    def _begin_trial(self, cost: float, most: int, pace: Pace) -> float:
        """Forget what spoke against the draft, if time allows. Returns the gain hoped for, or 0."""
        record = self._record
        each = record.guessing.usual + cost * pace.seconds
        if record.trial_seconds < _LEAST_READ * record.reading.usual + _TRIAL_GUESSES * each:
            return 0.0
        if (gain := _gain(_HOPED_RATE, cost + record.guessing.least / pace.seconds, most)) <= LEAST_GAIN:
            return 0.0
        record.trial_seconds, self._acceptance = 0.0, Acceptance()
        record.guessing.hope()
        record.reading.hope()
        return gain

    def _catch_up(self, saving: float, share: float, pace: Pace) -> bool:
        """Read for a while, if that takes less than `saving` seconds in all. Returns whether it can guess."""
        cache, each, length = self._cache, self._record.reading.usual, len(self._tokens) + len(self._guesses)
        wanted = min(max(_LEAST_READ, int(share * saving / each)), cache.capacity // 2)
        skipped = self._skipped
        if (
            skipped is None
            or length - skipped >= cache.capacity
            or cache.unread(self._text(skipped)) > 2 * wanted
        ):
            skipped = max(0, min(length - wanted, len(self._tokens) - _FIRST_TOKENS - 1))
        text = self._text(skipped)
        unread = cache.unread(text)
        if len(text) >= cache.capacity or (unread > _PASS_TOKENS and unread * each > saving):
            return False
        self._skipped = skipped
        # With other streams it takes no longer than its own part of a step, so that they hardly notice.
        seconds = max(_ALONE_SECONDS, _ALONE_STEPS * pace.seconds) if pace.streams == 1 else pace.seconds
        at_once = min(max(_PASS_TOKENS, int(seconds / each)), DRAFT_CHUNK)
        if unread > at_once:
            self._pass(text[: len(text) - unread + at_once])
        return unread <= at_once

    def _guessed(self, first: int, most: int, price: float, tokens_per_second: float) -> list[int]:
        """The guesses from `first` on, for as long as each is expected to yield more than `price` tokens."""
        chance, guesses = 1.0, self._guesses
        for index in range(first + most):
            if index == len(guesses):
                surplus = self._acceptance.surplus(chance, price)
                is_worth_it = not index or surplus > self._record.guessing.usual * tokens_per_second
                text = self._text(self._skipped or 0)
                if not (is_worth_it and len(text) <= self._cache.capacity and (guess := self._pass(text))):
                    return [each.token for each in guesses[first:index]]
                guesses.append(guess)
            if (confidence := guesses[index].confidence) is not None:
                chance *= self._acceptance.rate_at(confidence)
            if chance <= price:
                return [each.token for each in guesses[first:index]]
        return [each.token for each in guesses[first : first + most]]

    def _text(self, skipped: int) -> list[int]:
        """What the model is to have read."""
        guessed = (guess.token for guess in self._guesses)
        return [*self._tokens[:_FIRST_TOKENS], *self._tokens[_FIRST_TOKENS + skipped :], *guessed]

    def _pass(self, text: Sequence[int]) -> Guess | None:
        tokens = self._cache.unread(text)
        if guess := self._cache.guess(text, [*self._tokens, *(each.token for each in self._guesses)]):
            self._record.note(tokens, guess.seconds)
        return guess


def _gain(rate: float, cost: float, most: int) -> float:
    return best_length(itertools.repeat(rate, most), cost)[1]
