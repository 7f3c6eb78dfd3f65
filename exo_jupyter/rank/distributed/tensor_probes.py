"""Lets one probe, on rank 0, see and edit whole activations while every rank computes a slice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.base import GradientProbe, Probe
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import Failure, RequestError, request_failure
from exo_jupyter.protocol.messages.step import ProbePoints, Values
from exo_jupyter.protocol.model_spec import PAIR_SITES, LayerFacts, Site
from exo_jupyter.rank.distributed.collectives import Collectives

_PART = msgspec.msgpack.Decoder(Tensor)
_EDITED: msgspec.msgpack.Decoder[Values | Failure | None] = msgspec.msgpack.Decoder(Values | Failure | None)
_DIVIDED: tuple[Site, ...] = ("queries", "keys", "values", "heads", "neurons")  # along their second axis


class _Parts(NamedTuple):
    """Every rank's array at one site, in their order."""

    arrays: list[Floats]
    axis: int
    size: int  # of the whole, along that axis

    @property
    def is_divided(self) -> bool:
        """A model's own code may leave a layer whole."""
        return int(self.arrays[0].shape[self.axis]) < self.size

    @property
    def copies(self) -> int:
        """Ranks that outnumber the key-value heads share them, neighbour with neighbour."""
        return sum(int(each.shape[self.axis]) for each in self.arrays) // self.size

    def joined(self) -> Floats:
        return np.concatenate(self.arrays[:: self.copies], self.axis) if self.is_divided else self.arrays[0]

    def cut(self, whole: Floats) -> list[Floats]:
        """The inverse of `joined`, for a site that is divided."""
        edges = np.cumsum([each.shape[self.axis] for each in self.arrays[:-1]])
        return np.split(np.repeat(whole, self.copies, self.axis), edges, self.axis)


class LeaderProbe:
    """Rank 0's `Probe`. It tells the others what replaces each site, or the error that all then raise."""

    def __init__(self, probe: Probe, collectives: Collectives, describe: Callable[[int], LayerFacts]) -> None:
        self._probe, self._collectives, self._describe = probe, collectives, describe
        self.points, self.queries = probe.points, probe.queries

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        parts = _Parts([values], 1, values.shape[1])
        if site in _DIVIDED:
            parts = self._gather(values, 1, self._describe(layer).shape(site)[0])
        return self._edit(parts, lambda whole: self._probe.visit(site, layer, whole))

    def score(self, layer: int, scores: Floats, positions: NDArray[np.integer[Any]]) -> Floats | None:
        parts = self._gather(scores, 0, self._describe(layer).heads)
        return self._edit(parts, lambda whole: self._probe.score(layer, whole, positions))

    def attend(self, layer: int, weights: Floats, positions: NDArray[np.integer[Any]]) -> None:
        parts = self._gather(weights, 0, self._describe(layer).heads)
        self._edit(parts, lambda whole: self._probe.attend(layer, whole, positions))

    def _gather(self, own: Floats, axis: int, size: int) -> _Parts:
        return _Parts([own, *(each.floats() for each in self._collectives.gather(_PART))], axis, size)

    def _edit(self, parts: _Parts, visit: Callable[[Floats], Floats | None]) -> Floats | None:
        with _sharing_errors(self._collectives):
            edited = visit(parts.joined())
        if edited is None or not parts.is_divided:
            self._collectives.broadcast(None if edited is None else Values(Tensor.of(edited)))
            return edited
        own, *others = parts.cut(edited)
        for rank, part in enumerate(others, 1):
            self._collectives.send(rank, Values(Tensor.of(part)))
        return own


class FollowerProbe:
    """The `Probe` of the other ranks."""

    def __init__(self, where: ProbePoints, collectives: Collectives) -> None:
        self._collectives = collectives
        self.points, self.queries = where.points, where.queries

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        return self._edited(values if site in _DIVIDED else None)

    def score(self, layer: int, scores: Floats, positions: NDArray[np.integer[Any]]) -> Floats | None:
        return self._edited(scores)

    def attend(self, layer: int, weights: Floats, positions: NDArray[np.integer[Any]]) -> None:
        self._edited(weights)

    def _edited(self, part: Floats | None) -> Floats | None:
        if part is not None:
            self._collectives.send(0, Tensor.of(part))
        return _received(self._collectives)


class LeaderGradientProbe:
    """Rank 0's `GradientProbe`. Ranks that hold copies of a value each have a term of its gradient."""

    def __init__(
        self, probe: GradientProbe, collectives: Collectives, describe: Callable[[int], LayerFacts]
    ) -> None:
        self._probe, self._collectives, self._describe = probe, collectives, describe
        self.points = probe.points

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        parts, copies = self._gather(site, layer, values)
        with _sharing_errors(self._collectives):
            edited = self._probe.visit(site, layer, np.concatenate(parts[::copies], axis=1))
        return self._scatter(edited, parts[::copies], lambda piece: [piece] * copies)

    def backward(self, site: Site, layer: int, gradient: Floats) -> Floats | None:
        parts, copies = self._gather(site, layer, gradient)
        sums = [np.sum(parts[first : first + copies], axis=0) for first in range(0, len(parts), copies)]
        with _sharing_errors(self._collectives):
            edited = self._probe.backward(site, layer, np.concatenate(sums, axis=1))
        return self._scatter(edited, sums, lambda piece: [piece, *[np.zeros_like(piece)] * (copies - 1)])

    def _gather(self, site: Site, layer: int, own: Floats) -> tuple[list[Floats], int]:
        """Every rank's part, and how many neighbours hold the same."""
        parts, facts = (
            [own, *(each.floats() for each in self._collectives.gather(_PART))],
            self._describe(layer),
        )
        whole = facts.heads if site in PAIR_SITES else facts.shape(site)[0]
        return parts, 1 if site == "logits" else sum(each.shape[1] for each in parts) // whole

    def _scatter(
        self, whole: Floats | None, like: list[Floats], shares: Callable[[Floats], list[Floats]]
    ) -> Floats | None:
        if whole is None:
            self._collectives.broadcast(None)
            return None
        pieces = np.split(whole, np.cumsum([each.shape[1] for each in like[:-1]], dtype=int), axis=1)
        own, *others = (share for piece in pieces for share in shares(piece))
        for rank, share in enumerate(others, 1):
            self._collectives.send(rank, Values(Tensor.of(share)))
        return own


class FollowerGradientProbe:
    """The `GradientProbe` of the other ranks."""

    def __init__(self, points: frozenset[tuple[Site, int]], collectives: Collectives) -> None:
        self.points, self._collectives = points, collectives

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        self._collectives.send(0, Tensor.of(values))
        return _received(self._collectives)

    def backward(self, site: Site, layer: int, gradient: Floats) -> Floats | None:
        return self.visit(site, layer, gradient)


@contextmanager
def _sharing_errors(collectives: Collectives) -> Iterator[None]:
    """On rank 0, while the others wait for an edit."""
    try:
        yield
    except Exception as error:
        collectives.broadcast(failure := request_failure(error, 0))
        raise RequestError(failure.message) from None


def _received(collectives: Collectives) -> Floats | None:
    edited = collectives.receive(0, _EDITED)
    if isinstance(edited, Failure):
        raise RequestError(edited.message)
    return edited.values.floats() if edited else None
