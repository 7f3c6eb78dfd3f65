"""What is shown the sites of a pass, as arrays of the library that runs the model."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from exo_jupyter.engines.attention_weights import KeyColumns
from exo_jupyter.engines.base import Probe
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Site

Array = TypeVar("Array")


class Visitor(Protocol[Array]):
    """Reads and replaces one segment's activations.

    If a method returns the very array that it was given, nothing changes by a bit. If it returns another, of
    the same shape, the model goes on from that one by differentiable operations.
    """

    # Whether gradients are taken of what it returns. An expert whose weight is 0 has one, so all then run.
    differentiates: bool

    @property
    def points(self) -> frozenset[tuple[Site, int]]:
        """As a `Probe` has them."""

    @property
    def queries(self) -> Sequence[int]:
        """As a `Probe` has them."""

    def visit(self, site: Site, layer: int, values: Array) -> Array:
        """`values` is [tokens, *LayerFacts.shape(site)], in the type that the model computes it in."""

    def score(self, layer: int, scores: Array, columns: KeyColumns) -> Array:
        """`scores` is float32 [heads, queries, columns]. A masked place is -inf, and must stay so."""

    def attend(self, layer: int, weights: Array, columns: KeyColumns) -> Array:
        """`weights` is laid out as the scores are. A masked place is 0."""


class HostVisitor(Generic[Array]):
    """Takes each site to the host for a `Probe`, in float32, and brings back its edits."""

    differentiates = False

    def __init__(
        self, probe: Probe, to_host: Callable[[Array], Floats], to_device: Callable[[Floats], Array]
    ) -> None:
        self.points, self.queries = probe.points, probe.queries
        self._probe, self._to_host, self._to_device = probe, to_host, to_device

    def visit(self, site: Site, layer: int, values: Array) -> Array:
        shown = self._to_host(values)
        edited = self._probe.visit(site, layer, shown)
        if edited is None:
            return values
        if edited.shape != shown.shape:
            raise RequestError(
                f"The site {site!r} of layer {layer} has the shape {list(shown.shape)}, "
                f"and cannot be replaced by {list(edited.shape)}."
            )
        return self._to_device(np.ascontiguousarray(edited))

    def score(self, layer: int, scores: Array, columns: KeyColumns) -> Array:
        edited = columns.score(self._probe, layer, self._to_host(scores))
        return scores if edited is None else self._to_device(np.ascontiguousarray(edited))

    def attend(self, layer: int, weights: Array, columns: KeyColumns) -> Array:
        columns.attend(self._probe, layer, self._to_host(weights))
        return weights
