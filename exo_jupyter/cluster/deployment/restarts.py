"""Decides whether a model that has lost a rank is launched again, and what its users are told."""

import time

from exo_jupyter.protocol.errors import ExoError, LoadError, RankError
from exo_jupyter.protocol.timeouts import timeouts
from exo_jupyter.protocol.units import counted

_FORGIVEN_SECONDS = 600  # after running this long, a model has all its restarts again
_MOST_EXPLAINED = 8  # losses with no token between them. After that, the ranks themselves are at fault


class Restarts:
    """Counts a model's relaunches against the number that its `restarts` option allows.

    Attributes:
        total: How often the model has been relaunched.
        loss: The last loss of a rank.
    """

    def __init__(self, name: str, allowed: int) -> None:
        self._name = name
        self._allowed = allowed
        self._counted: list[ExoError] = []  # the recent losses and refusals that have each used one up
        self.total = 0
        self._explained = self._tokens = 0  # losses since the model had generated this many tokens
        self._ready_since: float | None = None
        self._lost_at = 0.0
        self.loss: RankError | None = None

    def note_ready(self) -> None:
        self._ready_since = time.monotonic()

    def note_intended(self, reason: str) -> None:
        """Ranks that were stopped on purpose use up none of the restarts that are allowed."""
        self.loss, self._lost_at = RankError(reason), time.monotonic()
        self._ready_since, self._counted = None, []
        self.total += 1

    def after_loss(self, loss: RankError, tokens: int, *, is_explained: bool) -> RankError | None:
        """The error that ends the model, or None if it is to be relaunched.

        A loss that is explained by a request, which is not run again, uses up no restart. `tokens` counts all
        that the model has generated.
        """
        self.loss, self._lost_at = loss, time.monotonic()
        if self._ready_since is not None and self._lost_at - self._ready_since > _FORGIVEN_SECONDS:
            self._counted = []
        self._ready_since = None
        self._explained, self._tokens = self._explained * (tokens == self._tokens) + is_explained, tokens
        if is_explained and self._allowed and self._explained <= _MOST_EXPLAINED:
            self.total += 1
            return None
        return self._use_one(loss, str(loss))

    def refund(self, loss: RankError) -> None:
        """Gives back the restart that an earlier loss used up, now that a request explains it."""
        if loss in self._counted and self._explained < _MOST_EXPLAINED:
            self._counted.remove(loss)

    def after_refusal(self, error: LoadError, *, hosts_absent: bool) -> RankError | None:
        """The same for a relaunch that started no ranks. Waiting for a host uses up no restart."""
        what = f"{self.loss}\nIt could not be relaunched. {error}"
        if hosts_absent:
            return None if time.monotonic() - self._lost_at < timeouts().absence else self._final(what)
        return self._use_one(error, what)

    def notice(self) -> str:
        headline = str(self.loss).partition("\n")[0]
        is_counted = self.loss in self._counted
        count = f"{len(self._counted)} of {self._allowed}" if is_counted else "another request was the cause"
        return f"{headline} Restarting {self._name!r} ({count}); this request will carry on."

    def _use_one(self, cause: ExoError, what: str) -> RankError | None:
        if len(self._counted) >= self._allowed:
            return self._final(what)
        self._counted.append(cause)
        self.total += 1
        return None

    def _final(self, what: str) -> RankError:
        after = f" after {counted(len(self._counted), 'restart')}" if self._counted else ""
        message = f"The model {self._name!r} has failed{after}: load it again. {what}"
        assert self.loss
        return RankError(message, self.loss.rank, self.loss.host)
