"""The options of sampling, each declared once, as a field of `Sampling`.

The checks of arguments, the flags, the OpenAI routes, model cards and generation_config.json all follow from
those fields. A new option needs its field, its effect in the sampler, and a parameter of `Model.generate`.
"""

from dataclasses import dataclass
from typing import Annotated, get_type_hints

from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.wire import Record


@dataclass(frozen=True)
class SamplingOption:
    """What one option accepts, and how its flag is described. Without a `placeholder` it has no flag."""

    kind: type[int] | type[float]
    low: float
    high: float
    placeholder: str = ""
    help: str = ""
    model_may_set: bool = True  # whether a card or generation_config.json may state its default

    def checked(self, check: Checks, name: str, value: object) -> int | float:
        if self.kind is int:
            return check.whole(name, value, int(self.low), int(self.high))
        return check.real(name, value, self.low, self.high)


class Sampling(Record, frozen=True):
    """How the tokens of one reply are chosen.

    None stands for the model's default, which rank 0 fills in. If the model has none, the option is off.
    """

    seed: Annotated[
        int, SamplingOption(int, 0, 2**64 - 1, "N", "the same seed gives the same reply", model_may_set=False)
    ]
    temperature: Annotated[
        float | None,
        SamplingOption(float, 0, 1000, "T", "0 always takes the likeliest token (default: the model's)"),
    ] = None
    top_p: Annotated[
        float | None,
        SamplingOption(float, 0, 1, "P", "sample among the likeliest tokens that add up to this probability"),
    ] = None
    top_k: Annotated[
        int | None,
        SamplingOption(
            int, -1, 10**9, "K", "sample among this many of the likeliest tokens; 0 or -1 for all"
        ),
    ] = None
    min_p: Annotated[
        float | None,
        SamplingOption(float, 0, 1, "P", "drop tokens below this share of the likeliest one's probability"),
    ] = None
    repetition_penalty: Annotated[
        float | None, SamplingOption(float, 0.01, 100, "X", "above 1, discourages tokens that have occurred")
    ] = None
    top_logprobs: Annotated[int, SamplingOption(int, 0, 100, model_may_set=False)] = 0
    presence_penalty: Annotated[
        float,
        SamplingOption(
            float, -100, 100, "X", "taken from the logit of each token in the reply so far", False
        ),
    ] = 0.0
    frequency_penalty: Annotated[
        float,
        SamplingOption(float, -100, 100, "X", "likewise, for each time that the token has occurred", False),
    ] = 0.0

    @property
    def counts_reply(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)


SAMPLING_OPTIONS: dict[str, SamplingOption] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Sampling, include_extras=True).items()
}
MODEL_OPTIONS = {name: option for name, option in SAMPLING_OPTIONS.items() if option.model_may_set}


class Filters(Record, frozen=True):
    """What else steers one reply's choices: its logit bias, and the model's generation config.

    None of them changes a logprob.
    """

    suppressed: tuple[int, ...] = ()
    delayed: tuple[tuple[tuple[int, ...], int], ...] = ()  # tokens, and the length that they must wait for
    bad_words: tuple[tuple[int, ...], ...] = ()  # of two tokens or more
    no_repeat_ngram_size: int = 0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    bias: tuple[tuple[int, float], ...] = ()  # tokens, and what is added to the logit of each
    reply_from: int = 0  # the presence and frequency penalties count the tokens from this position on

    @property
    def looks_back(self) -> bool:
        """Whether they depend on the tokens so far."""
        return bool(self.bad_words or self.no_repeat_ngram_size)
