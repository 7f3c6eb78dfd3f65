"""One row of the results, and the inputs that sections share."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, ClassVar

import numpy as np

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
NAMES = {SMALL: "135M", MEDIUM: "360M", LARGE: "1.7B", GRANITE_MOE: "Granite MoE", OLMO: "OLMo 2"}
PROMPT_TOKENS, NEW_TOKENS = 256, 64
PLAIN: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "reuse": False, "speculate": False}


@dataclass(frozen=True)
class Figure:
    HEADER: ClassVar[str] = "| Measure | Ours | Against | Ratio | Target | |\n|---|--:|--:|--:|---|---|"

    name: str
    ours: float
    against: float
    at_least: float = 0
    at_most: float = math.inf

    def __str__(self) -> str:
        ratio = self.ours / self.against
        met = self.at_least <= ratio <= self.at_most
        target = f"at least {self.at_least:g}" if self.at_most == math.inf else f"at most {self.at_most:g}"
        if self.at_least > 0 and self.at_most < math.inf:
            target = f"{self.at_least:g} to {self.at_most:g}"
        verdict = (
            (target, "met" if met else "MISSED") if self.at_least or self.at_most < math.inf else ("", "")
        )
        cells = (self.name, _number(self.ours), _number(self.against), f"{ratio:.2f}", *verdict)
        return f"| {' | '.join(cells)} |"


@dataclass(frozen=True)
class Note:
    """A row that has only words."""

    text: str

    def __str__(self) -> str:
        return f"| {self.text} | | | | | |"


def _number(value: float) -> str:
    return f"{value:.2g}" if 0 < abs(value) < 1 else f"{value:,.1f}"


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(100, 40_000), k=count)


def medians(runs: Sequence[Sequence[float]]) -> list[float]:
    """Of each quantity, over the rounds."""
    return [median(column) for column in zip(*runs, strict=True)]


def rates_of(prompt_tokens: int, times: Sequence[float]) -> tuple[float, float]:
    """Tokens a second in prefill and in decoding, from the clock at the start and at each new token."""
    return prompt_tokens / (times[1] - times[0]), token_rate(times[1:])


def token_rate(times: Sequence[float]) -> float:
    """Tokens a second, from the clock at each of them."""
    return (len(times) - 1) / (times[-1] - times[0])


def divergences(reference: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """The KL divergence from `reference` in nats, for each row of logits."""
    expected, found = _log_softmax(reference), _log_softmax(logits)
    return (np.exp(expected) * (expected - found)).sum(axis=-1)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def size_of(source: str) -> str:
    return NAMES[source]
