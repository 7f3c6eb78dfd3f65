"""What is shown the sites of a pass, as MLX arrays."""

from collections.abc import Sequence
from typing import Protocol

import mlx.core as mx
import numpy as np

from exo_jupyter.engines.attention_weights import KeyColumns
from exo_jupyter.engines.base import Probe
from exo_jupyter.engines.mlx.boundary import to_host
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Site


class Visitor(Protocol):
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

    def visit(self, site: Site, layer: int, values: mx.array) -> mx.array:
        """`values` is [tokens, *LayerFacts.shape(site)], in the type that the model computes it in."""

    def score(self, layer: int, scores: mx.array, columns: KeyColumns) -> mx.array:
        """`scores` is float32 [heads, queries, columns]. A masked place is -inf, and must stay so."""

    def attend(self, layer: int, weights: mx.array, columns: KeyColumns) -> mx.array:
        """`weights` is laid out as the scores are. A masked place is 0."""


class HostVisitor:
    """Takes each site to the host for a `Probe`, and brings back its edits."""

    differentiates = False

    def __init__(self, probe: Probe) -> None:
        self.points, self.queries = probe.points, probe.queries
        self._probe = probe

    def visit(self, site: Site, layer: int, values: mx.array) -> mx.array:
        edited = self._probe.visit(site, layer, to_host(values.astype(mx.float32)))
        if edited is None:
            return values
        if edited.shape != values.shape:
            raise RequestError(
                f"The site {site!r} of layer {layer} has the shape {list(values.shape)}, "
                f"and cannot be replaced by {list(edited.shape)}."
            )
        return mx.array(np.ascontiguousarray(edited))

    def score(self, layer: int, scores: mx.array, columns: KeyColumns) -> mx.array:
        edited = columns.score(self._probe, layer, to_host(scores))
        return scores if edited is None else mx.array(np.ascontiguousarray(edited))

    def attend(self, layer: int, weights: mx.array, columns: KeyColumns) -> mx.array:
        columns.attend(self._probe, layer, to_host(weights))
        return weights
