"""Splits a result among the parts of its input, through a norm whose scale is frozen. Pure.

No weight is read. The model's own code is run on each part alone, which gives the part's share but for the
scale of a norm, and that is solved for. So every family's norms, multipliers and quantisation are honoured.
Each split is then checked against the whole, and `NotLinear` is raised if the two differ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats

Doubles = NDArray[np.float64]

EXTRA_TRIALS = 3  # beside one for each head
_SATURATED = 0.8  # of a soft cap. Beyond it, undoing the cap magnifies rounding
_DILUTION = 16
_QUIET_TRIES = 8


class NotLinear(Exception):
    """The parts do not add up to the whole. It says by how much."""


def require_equal(whole: Doubles, parts: Doubles, tolerance: float) -> None:
    """Check that `parts`, [parts, hidden], sum to `whole`, within a share of their size."""
    error, size = np.linalg.norm(whole - parts.sum(axis=0)), np.linalg.norm(parts) + np.linalg.norm(whole)
    if not error <= tolerance * size:
        raise NotLinear(f"they are off by {error / (np.linalg.norm(whole) or size):.2%}")


def head_trials(heads: Floats) -> Floats:
    """What `split_heads` needs attention's output for: no head, all, all doubled, and then each alone."""
    alone = np.eye(len(heads), dtype=np.float32)[:, :, None] * heads
    return np.concatenate([[np.zeros_like(heads), heads, 2 * heads], alone])


class HeadShares(NamedTuple):
    """What a layer's attention adds to the residual stream, by its origin."""

    heads: Doubles  # [heads, hidden]
    bias: Doubles  # [hidden]: that of the output projection
    whole: Doubles  # [hidden]


def split_heads(outputs: Floats, tolerance: float) -> HeadShares:
    """`outputs`, [trials, hidden], is what attention adds to the stream for each of `head_trials`."""
    (empty, whole, doubled), alone = np.split(outputs.astype(np.float64), [EXTRA_TRIALS])
    heads, bias = alone - empty, empty
    # A norm after the projection (Gemma 2, OLMo 2) takes back some of a doubling, and gives each trial a
    # factor of its own.
    if np.linalg.norm(doubled + empty - 2 * whole) > tolerance * np.linalg.norm(doubled):
        if empty.any():  # the heads and the bias are half of `doubled`, and half the bias
            bias = 2 * _factors(whole, np.stack([doubled, empty]))[1] * empty
        active = heads.any(axis=1)
        factors = _factors(whole + (active.sum() - 1) * bias, alone[active])
        heads[active] = factors[:, None] * alone[active] - bias
    require_equal(whole, np.vstack([heads, bias]), tolerance)
    return HeadShares(heads, bias, whole)


def _factors(target: Doubles, vectors: Doubles) -> Doubles:
    """The multiples of `vectors` whose sum is nearest to `target`."""
    lengths = np.linalg.norm(vectors, axis=1)
    if not (np.isfinite(lengths).all() and lengths.all()):
        raise NotLinear("some are zero or not finite")
    factors, _, rank, _ = np.linalg.lstsq((vectors / lengths[:, None]).T, target, rcond=1e-4)
    if rank < len(vectors):
        raise NotLinear("they cannot be told apart")
    scaled: Doubles = factors / lengths
    return scaled


@dataclass(frozen=True)
class FrozenHead:
    """A model's final norm and head as a linear map, with the norm's scale as it is for one residual.

    A part is stretched to that residual's spread, so the norm divides both by the same number.

    Attributes:
        unembed: From [rows, hidden] to the logits of some tokens, [rows, tokens].
        cap: The soft cap that those have been through; 0 for none.
        is_centred: Whether the norm subtracts the mean, as LayerNorm does.
        residual: [hidden].
    """

    unembed: Callable[[Doubles], Doubles]
    cap: float
    is_centred: bool
    residual: Doubles

    @cached_property
    def bias(self) -> Doubles:
        """[tokens]: the logits of a residual of zeros, before any cap."""
        bias: Doubles = self._uncapped(self.unembed(np.zeros((1, len(self.residual)))))[0]
        return bias

    def shares(self, parts: Doubles) -> Doubles:
        """[parts, tokens]: what each of `parts`, [parts, hidden], adds to the logits before any cap."""
        sizes, shares = self.sizes(parts), np.zeros((len(parts), len(self.bias)))
        if not len(present := np.flatnonzero(sizes)):
            return shares
        stretched = parts[present] / sizes[present, None]
        logits = self.unembed(stretched)
        found = self._uncapped(logits) - self.bias
        if self.cap and (saturated := np.abs(logits).max(axis=1) > _SATURATED * self.cap).any():
            found[saturated] = self._diluted(stretched[saturated])
        shares[present] = found * sizes[present, None]
        return shares

    def sizes(self, vectors: Doubles) -> Doubles:
        """The spread of each of `vectors`, as a multiple of the residual's."""
        spread = np.std if self.is_centred else np.linalg.norm
        sizes: Doubles = spread(vectors, axis=-1) / spread(self.residual)
        return sizes

    def _uncapped(self, logits: Doubles) -> Doubles:
        with np.errstate(divide="ignore", invalid="ignore"):  # the last check finds what is not finite
            return self.cap * np.arctanh(logits / self.cap) if self.cap else logits

    def _diluted(self, parts: Doubles) -> Doubles:
        """Measure parts whose logits the cap flattens, by how a little of each moves small logits."""
        tries = np.random.default_rng(0).standard_normal((_QUIET_TRIES, len(self.residual)))
        tries /= self.sizes(tries)[:, None]
        quiet = tries[np.abs(self.unembed(tries)).max(axis=1).argmin()]
        mixtures = np.vstack([quiet, quiet + parts / _DILUTION])
        sizes = self.sizes(mixtures)[:, None]
        found: Doubles = (self._uncapped(self.unembed(mixtures / sizes)) - self.bias) * sizes
        return (found[1:] - found[:1]) * _DILUTION


def centring_trials(residual: Doubles) -> Doubles:
    """What `is_centred` needs logits for: zeros, the residual, and that with a constant added."""
    shift = np.copysign(2 * np.sqrt(np.mean(residual**2)), residual.mean())
    return np.stack([np.zeros_like(residual), residual, residual + shift])


def is_centred(logits: Doubles) -> bool:
    """Whether the final norm subtracts the mean. Then a constant changes nothing; otherwise, much."""
    empty, plain, shifted = logits
    return bool(np.linalg.norm(shifted - plain) < 0.1 * np.linalg.norm(plain - empty))
