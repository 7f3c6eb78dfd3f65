"""What an engine needs to pass a gradient back through a shard, whatever differentiates its layers.

The forward pass keeps only the input of each block of layers. A block then runs again on the whole sequence,
with fresh caches, while its array library records it. So one block's activations are all that is ever held.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, Generic, NamedTuple, cast

import numpy as np

from exo_jupyter.engines.attention_weights import KeyColumns
from exo_jupyter.engines.base import GradientProbe, Shard
from exo_jupyter.engines.gradient_limit import LayerCost, Room, check_length
from exo_jupyter.engines.visitor import Array
from exo_jupyter.protocol.arrays import Boundary, Floats, Tensor
from exo_jupyter.protocol.errors import NO_GRADIENTS_AS_LOADED, RequestError
from exo_jupyter.protocol.model_spec import Site

Shapes = Sequence[tuple[int, ...]]
Edit = Callable[[Floats], Floats | None]  # on the host. None leaves the values as they are


class Crossing(NamedTuple):
    """The shapes of the tensors of a Boundary, in a pass of several tokens and in a later pass of one."""

    tokens: int
    prefill: Shapes
    decode: Shapes

    def token_axes(self) -> list[int | None] | None:
        """The axis of tokens in each; a single number has none. None if their chunks cannot be joined."""
        axes: list[int | None] = []
        for long, short in zip(self.prefill, self.decode, strict=False):
            sizes = list(zip(long, short, strict=False))
            if long and [pair for pair in sizes if pair[0] != pair[1]] != [(self.tokens, 1)]:
                return None
            axes.append(sizes.index((self.tokens, 1)) if long else None)
        return axes if len(self.prefill) == len(self.decode) else None


@dataclass
class KeptSequence:
    """What the forward pass of one sequence has left."""

    adapter: str | None
    tokens: list[int] = field(default_factory=list)
    inputs: dict[int, list[Boundary]] = field(default_factory=dict)  # by a block's first layer: each chunk's


class LayerBlocks:
    """Divides a shard into blocks, and keeps their inputs.

    A block lies between two places where a pipeline could cut, so it is nearly always one layer. The head is
    a block too, and has the number that a further layer would.

    Attributes:
        edges: Where each block begins, and where the last ends.
        kept: By sequence.
    """

    def __init__(
        self, shard: Shard, ties: Mapping[int, str], crossing: Callable[[int], Crossing], *, own_code: bool
    ) -> None:
        """`ties` has the illegal cuts, each with what its layers do. `crossing` is asked of the others."""
        self._shard, self._ties, self._own_code = shard, ties, own_code
        layers = shard.layers
        cuts = {cut: crossing(cut) for cut in range(max(1, layers.start), layers.stop + 1) if cut not in ties}
        self._axes = {cut: axes for cut in cuts if (axes := cuts[cut].token_axes()) is not None}
        self._token_bytes = sum(4 * prod(shape) for cut in self._axes for shape in cuts[cut].decode)
        self.edges = [0] * (layers.start == 0) + list(self._axes)
        self.kept: dict[int, KeptSequence] = {}

    def check(
        self, tokens: int, cost_of: Callable[[int, bool], LayerCost], room: Room, *, routed: bool
    ) -> None:
        """As `SupportsGradients.check_gradient`. `cost_of` is given a layer, and `routed`."""
        if self._own_code:
            raise no_gradients("its checkpoint's own code might cut them unseen")
        for edge in {self._shard.layers.start, self._shard.layers.stop}.difference(self.edges):
            what = self._ties.get(edge, "pass on values that belong to no single token")
            raise no_gradients(f"its layers {what}, so none can run by itself")
        if self._shard.cache_bits:
            raise RequestError(
                "A gradient cannot pass through the rounding of cache_bits.", code=NO_GRADIENTS_AS_LOADED
            )
        blocks = [[cost_of(layer, routed) for layer in range(*ends)] for ends in pairwise(self.edges)]
        check_length(tokens, blocks, self._token_bytes, room, routed=routed)

    def keeper(
        self,
        sequence: int,
        tokens: Sequence[int],
        adapter: str | None,
        pack: Callable[[int, object], Boundary],
    ) -> Callable[[int, object], None]:
        """For the next chunk of a sequence. It is to be given each depth, and the result there to `pack`."""
        kept = self.kept.setdefault(sequence, KeptSequence(adapter))
        kept.tokens += tokens

        def keep(depth: int, result: object) -> None:
            if depth in self._axes:
                kept.inputs.setdefault(depth, []).append(pack(depth, result))

        return keep

    def free(self, sequence: int) -> None:
        self.kept.pop(sequence, None)

    def block_of(self, layer: int) -> range:
        index = bisect.bisect(self.edges, layer)
        return range(*self.edges[index - 1 : index + 1])

    def input_of(self, sequence: int, start: int) -> Boundary:
        """What the block that begins at `start`, which is not 0, was given for the whole sequence."""
        chunks = self.kept[sequence].inputs[start]
        by_array = zip(self._axes[start], zip(*(each.tensors for each in chunks), strict=True), strict=True)
        return Boundary(tuple(_joined(parts, axis) for axis, parts in by_array), chunks[0].layout)


class GradientVisitor(Generic[Array]):
    """A `Visitor` that shows a probe each of its sites in some layers, and later the site's gradient."""

    differentiates = True

    def __init__(
        self, probe: GradientProbe, layers: range, tokens: int, detour: Callable[[Array, Edit, Edit], Array]
    ) -> None:
        """`detour` takes an array through one edit, and in the backward pass its gradient through another."""
        self.points = frozenset(
            point for point in probe.points if point[1] in layers and point[0] != "logits"
        )
        self.queries = range(tokens)
        self._probe, self._detour = probe, detour

    def visit(self, site: Site, layer: int, values: Array) -> Array:
        probe = self._probe
        return self._detour(values, partial(probe.visit, site, layer), partial(probe.backward, site, layer))

    def score(self, layer: int, scores: Array, columns: KeyColumns) -> Array:
        return self._visit_pairs("scores", layer, scores, columns)

    def attend(self, layer: int, weights: Array, columns: KeyColumns) -> Array:
        return self._visit_pairs("attention", layer, weights, columns)

    def _visit_pairs(self, site: Site, layer: int, pairs: Any, columns: KeyColumns) -> Array:
        if not np.array_equal(columns.positions, [self.queries]):
            raise RequestError(f"Layer {layer} reorders its keys, so {site!r} has no gradient there.")
        by_query: Any = self.visit(site, layer, pairs.swapaxes(0, 1))
        return cast(Array, by_query.swapaxes(0, 1))


def no_gradients(reason: str) -> RequestError:
    """The refusal of all of a model's gradients. `reason` is a clause."""
    return RequestError(f"This model has no gradients: {reason}.")


def _joined(chunks: Sequence[Tensor], axis: int | None) -> Tensor:
    """A single number is the position at which a chunk starts."""
    if axis is None:
        return chunks[0]
    return Tensor.of(np.concatenate([each.raw() for each in chunks], axis), chunks[0].dtype)
