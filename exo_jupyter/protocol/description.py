"""What a checkpoint's config means. The survey reads it once, and every engine builds from this."""

from typing import Any

from exo_jupyter.protocol.wire import Message, Record


class Llama3Scaling(Message, frozen=True):
    """Slows down the pairs that make few turns within the original context."""

    factor: float
    original_context: float
    few_turns: float
    many_turns: float


class YarnScaling(Message, frozen=True):
    """Slows pairs down as Llama 3's scaling does, but with a ramp that is linear in the pair's index."""

    factor: float
    original_context: float
    few_turns: float
    many_turns: float
    truncate: bool  # whether the ramp begins and ends at whole pairs


class LinearScaling(Message, frozen=True):
    factors: tuple[float, ...]  # one for all pairs, or one for each as in LongRoPE
    turning: float = 1.0  # the share of the pairs that turn at all


class NtkScaling(Message, frozen=True):
    """Raises the base so that the last pair is `alpha` times slower."""

    alpha: float


Scaling = Llama3Scaling | YarnScaling | LinearScaling | NtkScaling


class Rope(Record, frozen=True):
    """One layer's rotary position embedding."""

    base: float
    fraction: float = 1.0  # of a head's dimensions that it covers
    scaling: Scaling | None = None
    amplitude: float = 1.0  # of the cosines and sines
    limit: int = 0  # beyond this many positions its frequencies would change; 0 if they never do


class Description(Record, frozen=True):
    """A config as read. For a type that transformers lacks, the settings are as written, and little else."""

    model_type: str
    settings: dict[str, Any]  # of the text decoder, with transformers' defaults and in its spelling
    wrapper: dict[str, Any] = {}  # those of a multimodal model around the decoder
    defaults: dict[str, Any] = {}  # transformers' own, for each setting that it declares
    aliases: dict[str, str] = {}  # other names of settings
    legacy: dict[str, Any] = {}  # as written: what transformers turned into other settings, or dropped
    windows: tuple[int, ...] = ()  # for each layer, the positions that a token sees; 0 for all
    ropes: tuple[Rope | None, ...] = ()  # for each layer
    context: int | None = None  # the longest sequence that it was built for, where the config says
    context_reason: str = ""  # why that is less than the config states, with a remedy
    tied: bool = False  # whether the embedding also serves as the head
    warning: str = ""

    @property
    def config(self) -> dict[str, Any]:
        """Every setting under each of its names, the decoder's before the wrapper's."""
        aliased = {alias: self.settings[name] for alias, name in self.aliases.items()}
        return self.wrapper | self.legacy | self.settings | aliased
