"""What the last rank makes of logits. Work is begun on the device first, and fetched later."""

import hashlib
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np
from msgspec.structs import replace

from exo_jupyter.engines.base import DeviceArray, Engine
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.llm.kv_cache import UNKNOWN_TOKEN
from exo_jupyter.protocol.llm.sampling_params import Filters, Sampling
from exo_jupyter.protocol.messages.step import Sampled, StepSegment, Unembed, Values

_COLDEST = 1e-5  # below this, dividing by the temperature overflows, and the choice is greedy anyway
_HOPELESS = -20  # the noise spans less than this, so a token so far behind the likeliest is never chosen
_NEVER = float("-inf")


def log_softmax(xp: ModuleType, logits: DeviceArray) -> DeviceArray:
    shifted = logits - xp.max(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def _log_total(xp: ModuleType, logits: DeviceArray) -> DeviceArray:
    """What `log_softmax` takes from every logit, in fewer passes: it is done for each token."""
    if xp is not np:
        return xp.logsumexp(logits)
    largest = logits.max()
    weights = logits - largest
    return largest + np.log(np.exp(weights, out=weights).sum())


class Sampler:
    """One sequence's sampler. Its choices depend only on the logits, the seed and the position."""

    def __init__(
        self, xp: ModuleType, sampling: Sampling, prompt: Sequence[int] = (), filters: Filters | None = None
    ) -> None:
        self._xp = xp
        self._sampling = sampling
        self._prompt = [token for token in prompt if token != UNKNOWN_TOKEN]
        self._filters = filters or Filters()
        # Each unknown token gets a negative id of its own, so that it matches nothing.
        known = (-1 - at if token == UNKNOWN_TOKEN else token for at, token in enumerate(prompt))
        self._history = list(known) if self._filters.looks_back else []
        self._seen: DeviceArray = None  # [vocab] bool: the tokens of the prompt and the reply
        self.newest: DeviceArray = None  # [1]

    def sample(
        self, logits: DeviceArray, position: int, allowed: bytes = b""
    ) -> tuple[DeviceArray, DeviceArray]:
        """From logits [vocab]: the chosen token, then its unordered alternatives; and the logprob of each.

        `allowed` has a bit for each token, lowest first. It limits the choice, and changes no logprob.
        """
        xp = self._xp
        candidates = self._without_banned(self._masked(logits, allowed), position + 1)
        self.newest = self._choose(self._penalised(candidates), position)
        tokens = self.newest
        if count := min(self._sampling.top_logprobs, logits.shape[0]):
            likeliest = xp.argpartition(-logits, count - 1)[:count]
            tokens = xp.concatenate([tokens, likeliest])
        return tokens, logits[tokens] - _log_total(xp, logits)

    def _masked(self, logits: DeviceArray, allowed: bytes) -> DeviceArray:
        if not allowed:
            return logits
        bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=logits.shape[0], bitorder="little")
        return self._xp.where(self._xp.array(bits.view(np.bool_)), logits, _NEVER)

    def _without_banned(self, logits: DeviceArray, length: int) -> DeviceArray:
        xp, filters = self._xp, self._filters
        tokens = [
            *filters.suppressed,
            *(t for each, until in filters.delayed if length < until for t in each),
        ]
        if filters.looks_back:
            self._history += [] if self.newest is None else self.newest.tolist()
            tokens += _completing(filters, self._history)
        if not tokens:
            return logits
        ids, banned = np.array(tokens), np.zeros(logits.shape, np.bool_)
        banned[ids[(ids >= 0) & (ids < len(banned))]] = True
        rest = xp.where(xp.array(banned), _NEVER, logits)
        return xp.where(
            xp.max(rest) > _NEVER, rest, logits
        )  # a schema may leave nothing else, and comes first

    def _choose(self, logits: DeviceArray, position: int) -> DeviceArray:
        xp, temperature = self._xp, self._sampling.temperature or 0.0
        if temperature < _COLDEST:
            return xp.argmax(logits, keepdims=True)
        scaled = (logits - xp.max(logits)) / temperature
        if xp is np:  # on a device, a shape that depends on the values would mean waiting for them
            tokens = np.flatnonzero(~(scaled < _HOPELESS))
            scaled = scaled[tokens]
        else:
            tokens = xp.arange(logits.shape[0], dtype=xp.uint32)
        # The largest of logit + Gumbel noise is an exact sample. Unlike a search in cumulative sums, it
        # rarely changes when logits differ by rounding, as they do between engines.
        scores = _cut_off(xp, self._truncated(scaled), self._filters) + _gumbel(
            xp, tokens, self._sampling.seed, position
        )
        return tokens[xp.argmax(scores, keepdims=True)]

    def _penalised(self, logits: DeviceArray) -> DeviceArray:
        xp, penalty = self._xp, self._sampling.repetition_penalty
        if not penalty or penalty == 1:
            return logits
        if self._seen is None:
            self._seen = xp.zeros(logits.shape, dtype=xp.bool_)
        self._seen[xp.array(self._prompt) if self.newest is None else self.newest] = True
        return xp.where(self._seen, xp.where(logits > 0, logits / penalty, logits * penalty), logits)

    def _truncated(self, scaled: DeviceArray) -> DeviceArray:
        """Apply top-k, top-p and min-p, in that order, to logits whose largest is 0."""
        xp, top_k, top_p, min_p = self._xp, self._sampling.top_k, self._sampling.top_p, self._sampling.min_p
        kept = scaled
        if top_k and top_k < scaled.shape[0]:
            kept = xp.partition(scaled, scaled.shape[0] - top_k)[-top_k:]
            scaled = xp.where(scaled >= xp.min(kept), scaled, _NEVER)
        if top_p is not None and top_p < 1:
            ordered = xp.sort(kept)[::-1]
            weights = xp.exp(ordered)
            before = xp.cumsum(weights) - weights
            least = xp.min(xp.where(before < top_p * xp.sum(weights), ordered, 0.0))
            scaled = xp.where(scaled >= least, scaled, _NEVER)
        if min_p:
            scaled = xp.where(xp.exp(scaled) >= min_p, scaled, _NEVER)
        return scaled


def _completing(filters: Filters, history: list[int]) -> list[int]:
    """The tokens that would complete a bad word, or an n-gram that `history` already has."""
    tokens = [word[-1] for word in filters.bad_words if tuple(history[1 - len(word) :]) == word[:-1]]
    if 0 < (size := filters.no_repeat_ngram_size) <= len(history):
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(history), size)
        tokens += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1].tolist()
    return tokens


def _cut_off(xp: ModuleType, scaled: DeviceArray, filters: Filters) -> DeviceArray:
    """Apply typical, epsilon and eta sampling, in that order, each to what the one before has left."""
    if filters.typical_p < 1:
        logprobs = log_softmax(xp, scaled)
        distances = xp.abs(logprobs + _entropy(xp, logprobs))
        order = xp.argsort(distances)
        weights = xp.exp(logprobs[order])
        farthest = xp.max(xp.where(xp.cumsum(weights) - weights < filters.typical_p, distances[order], 0.0))
        scaled = xp.where(distances <= farthest, scaled, _NEVER)
    for cutoff, follows_entropy in ((filters.epsilon_cutoff, False), (filters.eta_cutoff, True)):
        if 0 < cutoff < 1:
            logprobs, least = log_softmax(xp, scaled), math.log(cutoff)
            if follows_entropy:
                least = xp.minimum(least, least / 2 - _entropy(xp, logprobs))
            scaled = xp.where(logprobs >= xp.minimum(least, xp.max(logprobs)), scaled, _NEVER)
    return scaled


def _entropy(xp: ModuleType, logprobs: DeviceArray) -> DeviceArray:
    return -xp.sum(xp.exp(logprobs) * xp.where(logprobs > _NEVER, logprobs, 0.0))


def _gumbel(xp: ModuleType, tokens: DeviceArray, seed: int, position: int) -> DeviceArray:
    """Noise from integer hashing, so that it is the same on every device, which no library's generator is."""

    def word(value: int) -> DeviceArray:
        return xp.array([value], dtype=xp.uint32)

    bits = tokens.astype(xp.uint32)
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=12).digest()
    for key, odd in zip(struct.unpack("<3I", digest), (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35), strict=True):
        bits = (bits ^ (bits >> 15) ^ word(key)) * word(odd)
    uniform = ((bits >> 9).astype(xp.float32) + 0.5) / 2**23  # exact in float32, and never 0 or 1
    return -xp.log(-xp.log(uniform))


@dataclass(frozen=True)
class PendingReadout:
    """What will be reported of a slice, while it is still on the device."""

    values: DeviceArray
    tokens: DeviceArray = None  # for a sample


def read(
    engine: Engine, part: StepSegment, logits: DeviceArray, sampler: Sampler | None
) -> PendingReadout | Sampled:
    xp = engine.xp
    if part.drafted:
        return _verified(engine, part, logits, sampler)
    if part.readout == "sample":
        return sample(engine, sampler, logits[0], part.start + part.rows[0], part.allowed)
    if part.readout == "score":
        targets = xp.array(part.targets)[:, None]
        return PendingReadout(xp.take_along_axis(log_softmax(xp, logits), targets, axis=-1)[:, 0])
    return PendingReadout(logits)


def sample(
    engine: Engine, sampler: Sampler | None, logits: DeviceArray, position: int, allowed: bytes
) -> PendingReadout:
    assert sampler
    tokens, logprobs = sampler.sample(logits, position, allowed)
    engine.submit([tokens, logprobs])
    return PendingReadout(logprobs, tokens)


def fetch(engine: Engine, reading: PendingReadout) -> Sampled | Values:
    return (
        Values(Tensor.of(engine.fetch(reading.values)))
        if reading.tokens is None
        else _sampled(engine, reading)
    )


def _verified(engine: Engine, part: StepSegment, logits: DeviceArray, sampler: Sampler | None) -> Sampled:
    """Each token is chosen just as it would be alone, so a draft changes only how soon it is known."""
    assert part.tokens
    samples = []
    for row, guess in enumerate([*part.tokens[1:], None]):
        samples.append(_sampled(engine, sample(engine, sampler, logits[row], part.start + row, b"")))
        if samples[-1].token != guess:
            break
    return replace(samples[0], further=tuple(samples[1:]))


def _sampled(engine: Engine, reading: PendingReadout) -> Sampled:
    chosen, *others = zip(
        engine.fetch(reading.tokens).tolist(), engine.fetch(reading.values).tolist(), strict=True
    )
    if math.isnan(chosen[1]):
        raise RequestError(
            "The model's logits are not finite. If 16-bit activations overflowed, load it with "
            "dtype='float32'; otherwise an edit is too large, or its weights are damaged."
        )
    return Sampled(*chosen, alternatives=tuple(sorted(others, key=lambda other: (-other[1], other[0]))))


def likeliest(engine: Engine, command: Unembed) -> list[Found]:
    """The logit lens: tokens and their probabilities, each [rows, top_k], the likeliest first."""
    xp, count = engine.xp, command.top_k
    logits = engine.unembed(command.residuals.floats())
    chosen = xp.argpartition(logits, logits.shape[-1] - count, axis=-1)[:, -count:]
    logprobs = engine.fetch(xp.take_along_axis(log_softmax(xp, logits), chosen, axis=-1))
    tokens = engine.fetch(chosen).astype(np.int64)
    order = np.lexsort((tokens, -logprobs))
    arrays = {"tokens": tokens, "probs": np.exp(logprobs)}
    return [Found(name, 0, Tensor.of(np.take_along_axis(each, order, -1))) for name, each in arrays.items()]
