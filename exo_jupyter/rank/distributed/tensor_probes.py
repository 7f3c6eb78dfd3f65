"""Lets one probe, on rank 0, see and edit whole activations while every rank computes a slice."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.base import Probe
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import Failure, RequestError, request_failure
from exo_jupyter.protocol.messages.step import ProbePoints, Values
from exo_jupyter.protocol.model_spec import LayerFacts, Site
from exo_jupyter.rank.distributed.collectives import Collectives

_HEADS = msgspec.msgpack.Decoder(Tensor)
_EDITED: msgspec.msgpack.Decoder[Values | Failure | None] = msgspec.msgpack.Decoder(Values | Failure | None)


class LeaderProbe:
    """Rank 0's `Probe`. It tells the others what replaces each site, or the error that all then raise."""

    def __init__(self, probe: Probe, collectives: Collectives, describe: Callable[[int], LayerFacts]) -> None:
        self._probe, self._collectives, self._describe = probe, collectives, describe
        self.points, self.queries = probe.points, probe.queries

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        parts = self._gather(layer, values, axis=1) if site == "heads" else [values]
        edited = self._shared(lambda: self._probe.visit(site, layer, np.concatenate(parts, axis=1)))
        if edited is None or len(parts) == 1:
            self._collectives.broadcast(None if edited is None else Values(Tensor.of(edited)))
            return edited
        own, *others = np.split(edited, np.cumsum([part.shape[1] for part in parts[:-1]]), axis=1)
        for rank, heads in enumerate(others, 1):
            self._collectives.send(rank, Values(Tensor.of(heads)))
        return own

    def attend(self, layer: int, weights: Floats, positions: NDArray[np.integer[Any]]) -> None:
        parts = self._gather(layer, weights, axis=0)
        self._shared(lambda: self._probe.attend(layer, np.concatenate(parts), positions))
        self._collectives.broadcast(None)

    def _gather(self, layer: int, own: Floats, axis: int) -> list[Floats]:
        others = [each.floats() for each in self._collectives.gather(_HEADS)]
        undivided = own.shape[axis] == self._describe(layer).heads  # a model's code may leave a layer whole
        return [own] if undivided else [own, *others]

    def _shared(self, call: Callable[[], Floats | None]) -> Floats | None:
        try:
            return call()
        except Exception as error:
            failure = request_failure(error, 0)
        self._collectives.broadcast(failure)
        raise RequestError(failure.message)


class FollowerProbe:
    """The `Probe` of the other ranks."""

    def __init__(self, where: ProbePoints, collectives: Collectives) -> None:
        self._collectives = collectives
        self.points, self.queries = where.points, where.queries

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        if site == "heads":
            self._collectives.send(0, Tensor.of(values))
        return self._edited()

    def attend(self, layer: int, weights: Floats, positions: NDArray[np.integer[Any]]) -> None:
        self._collectives.send(0, Tensor.of(weights))
        self._edited()

    def _edited(self) -> Floats | None:
        edited = self._collectives.receive(0, _EDITED)
        if isinstance(edited, Failure):
            raise RequestError(edited.message)
        return edited.values.floats() if edited else None
