"""The sampler: it chooses a sequence's next token from its logits, on the device where those are."""

import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from exo_jupyter.engines.base import DeviceArray
from exo_jupyter.protocol.llm.kv_cache import UNKNOWN_TOKEN
from exo_jupyter.protocol.llm.sampling_params import Filters, Sampling

_COLDEST = 1e-5  # below this, dividing by the temperature overflows, and the choice is greedy anyway
_HOPELESS = -20  # the noise spans less than this, so a token so far behind the likeliest is never chosen
_NEVER = float("-inf")
_BY_ROW = {"axis": -1, "keepdims": True}
_ODD_FACTORS = tuple(np.array([[0x9E3779B1], [0x85EBCA6B], [0xC2B2AE35]], np.uint32))
_MOST_ROWS = 32  # sampled in one go. Each takes some ten arrays as long as the vocabulary


def log_softmax(xp: ModuleType, logits: DeviceArray) -> DeviceArray:
    shifted = logits - xp.max(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def log_total(xp: ModuleType, logits: DeviceArray) -> DeviceArray:
    """What `log_softmax` takes from every logit, in fewer passes: it is done for each token."""
    if xp is not np:
        return xp.logsumexp(logits, axis=-1, keepdims=True)
    largest = logits.max()
    weights = logits - largest
    return largest + np.log(np.exp(weights, out=weights).sum())


def likeliest_tokens(xp: ModuleType, logits: DeviceArray, count: int) -> DeviceArray:
    """[..., count], in any order."""
    if count == 1:  # what harnesses ask for, and many times faster
        return logits.argmax(**_BY_ROW)
    return xp.argpartition(-logits, count - 1, axis=-1)[..., :count]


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
        self._begun = prompt[self._filters.reply_from :]  # the reply's tokens that it did not choose itself
        self._counts: DeviceArray = None  # [vocab]: how often each token is in the reply
        self._bias: DeviceArray = None  # [vocab]
        self.newest: DeviceArray = None  # [1]
        self._position = -1  # of the logits that it was chosen from
        cutoffs = (self._filters.typical_p, self._filters.epsilon_cutoff, self._filters.eta_cutoff)
        self.settings = (replace(sampling, seed=0), cutoffs)  # all that `choose` depends on

    def sample(
        self, logits: DeviceArray, position: int, allowed: bytes = b""
    ) -> tuple[DeviceArray, DeviceArray]:
        """From logits [vocab]: the chosen token, then its unordered alternatives; and the logprob of each.

        `allowed` has a bit for each token, lowest first. It limits the choice, and changes no logprob.
        """
        draw = self.draw(logits, position, allowed)
        self.newest, tokens, logprobs = self.choose(logits, draw.candidates, np.array(draw.keys, np.uint32))
        return tokens, logprobs

    def draw(self, logits: DeviceArray, position: int, allowed: bytes) -> "Draw":
        """The part of `sample` that is this sequence's own."""
        possible = self._without_banned(self._masked(logits, allowed), position + 1)
        candidates = self._less_for_counts(self._penalised(self._biased(possible)))
        self._position = position
        digest = hashlib.blake2b(struct.pack("<QQ", self._sampling.seed, position), digest_size=12).digest()
        return Draw(self, logits, candidates, struct.unpack("<3I", digest))

    def choose(
        self, logits: DeviceArray, candidates: DeviceArray, keys: NDArray[np.uint32]
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """The rest of it: the chosen token, and what `sample` returns. On a device it takes many rows."""
        xp = self._xp
        tokens = chosen = self._likeliest_with_noise(candidates, keys)
        if count := min(self._sampling.top_logprobs, logits.shape[-1]):
            tokens = xp.concatenate([tokens, likeliest_tokens(xp, logits, count)], axis=-1)
        theirs = logits[tokens] if xp is np else xp.take_along_axis(logits, tokens, axis=-1)
        return chosen, tokens, theirs - log_total(xp, logits)

    def has_chosen(self, token: int, position: int) -> bool:
        """Whether its last choice was this token, to stand at this position."""
        return self._position + 1 == position and self.newest.tolist() == [token]

    def _masked(self, logits: DeviceArray, allowed: bytes) -> DeviceArray:
        if not allowed:
            return logits
        bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=logits.shape[-1], bitorder="little")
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
        ids, banned = np.array(tokens), np.zeros(logits.shape[-1], np.bool_)
        banned[ids[(ids >= 0) & (ids < len(banned))]] = True
        rest = xp.where(xp.array(banned), _NEVER, logits)
        # A schema may leave nothing else, and comes first.
        return xp.where(xp.max(rest) > _NEVER, rest, logits)

    def _likeliest_with_noise(self, logits: DeviceArray, keys: NDArray[np.uint32]) -> DeviceArray:
        xp, temperature = self._xp, self._sampling.temperature or 0.0
        if temperature < _COLDEST:
            return logits.argmax(**_BY_ROW)
        scaled = (logits - logits.max(**_BY_ROW)) / temperature
        if xp is np:  # on a device, a shape that depends on the values would mean waiting for them
            (tokens,) = (~(scaled < _HOPELESS)).nonzero()
            scaled = _cut_off(xp, self._truncated(scaled[tokens]), self._filters)
            (left,) = (scaled != _NEVER).nonzero()
            if 0 < len(left) < len(tokens):  # noise is the dearest part, and top-p leaves few to need it
                tokens, scaled = tokens[left], scaled[left]
        else:
            tokens = xp.arange(logits.shape[-1], dtype=xp.uint32)
            scaled = _cut_off(xp, self._truncated(scaled), self._filters)
        # The largest of logit + Gumbel noise is an exact sample. Unlike a search in cumulative sums, it
        # rarely changes when logits differ by rounding, as they do between engines.
        return tokens[(scaled + _gumbel(xp, tokens, keys)).argmax(**_BY_ROW)]

    def _biased(self, logits: DeviceArray) -> DeviceArray:
        if not self._filters.bias:
            return logits
        if self._bias is None:
            tokens, amounts = zip(*self._filters.bias, strict=True)
            self._bias = self._by_token(tokens, amounts, logits.shape[-1])
        return logits + self._bias

    def _less_for_counts(self, logits: DeviceArray) -> DeviceArray:
        """Apply the presence and frequency penalties, as OpenAI defines them."""
        sampling = self._sampling
        if not sampling.counts_reply:
            return logits
        if self._counts is None:
            self._counts = self._by_token(self._begun, None, logits.shape[-1])
        else:
            self._counts[self.newest] += 1
        present = self._xp.minimum(self._counts, 1)
        return logits - sampling.frequency_penalty * self._counts - sampling.presence_penalty * present

    def _by_token(self, tokens: Sequence[int], amounts: Sequence[float] | None, width: int) -> DeviceArray:
        """[width]: the sum of each token's amounts, or else its count. A draft may lack the last tokens."""
        return self._xp.array(np.bincount(np.array(tokens, int), amounts, width)[:width].astype(np.float32))

    def _penalised(self, logits: DeviceArray) -> DeviceArray:
        xp, penalty = self._xp, self._sampling.repetition_penalty
        if not penalty or penalty == 1:
            return logits
        if self._seen is None:
            self._seen = xp.zeros(logits.shape[-1], dtype=xp.bool_)
        self._seen[xp.array(self._prompt) if self.newest is None else self.newest] = True
        return xp.where(self._seen, xp.where(logits > 0, logits / penalty, logits * penalty), logits)

    def _truncated(self, scaled: DeviceArray) -> DeviceArray:
        """Apply top-k, top-p and min-p, in that order, to logits whose largest is 0."""
        xp, top_k, top_p, min_p = self._xp, self._sampling.top_k, self._sampling.top_p, self._sampling.min_p
        kept = scaled
        if top_k and 0 < top_k < scaled.shape[-1]:
            kept = xp.partition(scaled, scaled.shape[-1] - top_k, axis=-1)[..., -top_k:]
            scaled = xp.where(scaled >= xp.min(kept, **_BY_ROW), scaled, _NEVER)
        if top_p is not None and top_p < 1:
            ordered = xp.sort(kept, axis=-1)[..., ::-1]
            weights = xp.exp(ordered)
            before = xp.cumsum(weights, axis=-1) - weights
            least = xp.min(xp.where(before < top_p * xp.sum(weights, **_BY_ROW), ordered, 0.0), **_BY_ROW)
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
        order = xp.argsort(distances, axis=-1)
        weights = xp.exp(xp.take_along_axis(logprobs, order, axis=-1))
        is_typical = xp.cumsum(weights, axis=-1) - weights < filters.typical_p
        farthest = xp.max(xp.where(is_typical, xp.take_along_axis(distances, order, axis=-1), 0.0), **_BY_ROW)
        scaled = xp.where(distances <= farthest, scaled, _NEVER)
    for cutoff, follows_entropy in ((filters.epsilon_cutoff, False), (filters.eta_cutoff, True)):
        if 0 < cutoff < 1:
            logprobs, least = log_softmax(xp, scaled), math.log(cutoff)
            if follows_entropy:
                least = xp.minimum(least, least / 2 - _entropy(xp, logprobs))
            scaled = xp.where(logprobs >= xp.minimum(least, xp.max(logprobs, **_BY_ROW)), scaled, _NEVER)
    return scaled


def _entropy(xp: ModuleType, logprobs: DeviceArray) -> DeviceArray:
    return -xp.sum(xp.exp(logprobs) * xp.where(logprobs > _NEVER, logprobs, 0.0), **_BY_ROW)


def _gumbel(xp: ModuleType, tokens: DeviceArray, keys: NDArray[np.uint32]) -> DeviceArray:
    """Noise from integer hashing, so that it is the same on every device, which no library's generator is."""
    bits = tokens.astype(xp.uint32)
    for n, odd in enumerate(_ODD_FACTORS):
        bits = (bits ^ (bits >> 15) ^ xp.asarray(keys[..., n : n + 1])) * xp.asarray(odd)
    uniform = ((bits >> 9).astype(xp.float32) + 0.5) / 2**23  # exact in float32, and never 0 or 1
    return -xp.log(-xp.log(uniform))


class Draw(NamedTuple):
    """A choice that is ready to be made."""

    sampler: Sampler
    logits: DeviceArray
    candidates: DeviceArray  # the logits after masks, the bias and penalties
    keys: tuple[int, ...]  # of the noise


def alike(draws: Mapping[int, Draw]) -> Iterator[dict[int, Draw]]:
    """The groups that can go to `choose_together`."""
    groups = defaultdict(list)
    for key, draw in draws.items():
        groups[draw.sampler.settings].append((key, draw))
    for group in groups.values():
        yield from (dict(group[at : at + _MOST_ROWS]) for at in range(0, len(group), _MOST_ROWS))


def choose_together(xp: ModuleType, draws: Sequence[Draw]) -> list[tuple[DeviceArray, DeviceArray]]:
    """`Sampler.sample` for each, from logits [1, vocab] on a device, in as few operations as one takes."""
    logits = candidates = xp.concatenate([each.logits for each in draws])
    if any(each.candidates is not each.logits for each in draws):
        candidates = xp.concatenate([each.candidates for each in draws])
    found = draws[0].sampler.choose(logits, candidates, np.array([each.keys for each in draws], np.uint32))
    chosen, tokens, logprobs = (xp.split(each.reshape(-1), len(draws)) for each in found)
    for draw, newest in zip(draws, chosen, strict=True):
        draw.sampler.newest = newest
    return list(zip(tokens, logprobs, strict=True))
