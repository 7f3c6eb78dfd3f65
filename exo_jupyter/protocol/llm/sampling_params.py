"""The settings of sampling that a caller and a model's card can state, and those that only a model has."""

from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.wire import Record

_RANGES = {"temperature": (0, 1000), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (0.01, 100)}
SETTINGS = (*_RANGES, "top_k")


class Filters(Record, frozen=True):
    """The tokens that a model's generation config rules out for one reply. None of them changes a logprob."""

    suppressed: tuple[int, ...] = ()
    delayed: tuple[tuple[tuple[int, ...], int], ...] = ()  # tokens, and the length that they must wait for
    bad_words: tuple[tuple[int, ...], ...] = ()  # of two tokens or more
    no_repeat_ngram_size: int = 0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0

    @property
    def looks_back(self) -> bool:
        """Whether they depend on the tokens so far."""
        return bool(self.bad_words or self.no_repeat_ngram_size)


def checked_setting(check: Checks, name: str, value: object) -> int | float:
    return check.real(name, value, *_RANGES[name]) if name in _RANGES else check.whole(name, value, 0, 10**9)
