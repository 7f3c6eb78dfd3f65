"""Passes a gradient back through a shard, one block of layers at a time.

The forward pass keeps only each block's input. A block then runs again on the whole sequence, with fresh
caches, while MLX records it. So one block's activations are all that is ever held.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import prod

import mlx.core as mx
import numpy as np

from exo_jupyter.engines.attention_weights import KeyColumns
from exo_jupyter.engines.base import GradientProbe, Pullback, Shard
from exo_jupyter.engines.mlx import boundary
from exo_jupyter.engines.mlx.adapter_rows import adapted
from exo_jupyter.engines.mlx.boundary import LeafPath, leaves, map_arrays, to_host
from exo_jupyter.engines.mlx.dataflow import PASSES, Dataflow, ties_of
from exo_jupyter.engines.mlx.gradient_limit import LayerCost, longest_prompt
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import SequenceCaches
from exo_jupyter.engines.mlx.loading.dtypes import is_float
from exo_jupyter.engines.mlx.parallel.pipeline_parallel import Keeper, PipelineStage, sent_shapes, unread
from exo_jupyter.engines.mlx.probes.prober import Prober
from exo_jupyter.engines.mlx.tape import on_host, pull_back
from exo_jupyter.protocol.arrays import Boundary, Floats, Tensor
from exo_jupyter.protocol.errors import NO_GRADIENTS_AS_LOADED, RequestError
from exo_jupyter.protocol.model_spec import Site


@dataclass
class _Kept:
    """What the forward pass of one sequence has left."""

    adapter: str | None
    tokens: list[int] = field(default_factory=list)
    inputs: dict[int, list[Boundary]] = field(default_factory=dict)  # by a block's first layer: each chunk's


class Backpropagator:
    """Keeps the inputs of a shard's blocks, and differentiates the blocks.

    A block lies between two places where a pipeline could cut, so it is nearly always one layer. The head is
    a block too, and has the number that a further layer would.
    """

    def __init__(
        self,
        flow: Dataflow,
        shard: Shard,
        cost_of: Callable[[int, bool], LayerCost],
        stage: PipelineStage,
        prober: Prober,
        *,
        own_code: bool,
    ) -> None:
        self._flow, self._shard, self._cost_of, self._own_code = flow, shard, cost_of, own_code
        self._stage, self._prober = stage, prober
        self._kept: dict[int, _Kept] = {}  # by sequence
        layers, self._ties = shard.layers, ties_of(flow)
        cuts = (cut for cut in range(max(1, layers.start), layers.stop + 1) if cut not in self._ties)
        self._axes = {cut: axes for cut in cuts if (axes := _token_axes(flow, cut - 1)) is not None}
        self._edges = [0] * (layers.start == 0) + list(self._axes)  # of the blocks

    def check(self, tokens: int, *, routed: bool) -> None:
        """As `SupportsGradients.check_gradient`."""
        if self._own_code:
            raise RequestError(
                "This model has no gradients: its checkpoint's own code might cut them unseen."
            )
        for edge in {self._shard.layers.start, self._shard.layers.stop}.difference(self._edges):
            what = self._ties.get(edge, "pass on values that belong to no single token")
            raise RequestError(f"This model has no gradients: its layers {what}, so none can run by itself.")
        if self._shard.cache_bits:
            raise RequestError(
                "A gradient cannot pass through the rounding of cache_bits.", code=NO_GRADIENTS_AS_LOADED
            )
        blocks = [[self._cost_of(layer, routed) for layer in range(*ends)] for ends in pairwise(self._edges)]
        kept = sum(4 * prod(shape) for cut in self._axes for shape in sent_shapes(self._flow, cut - 1))
        if tokens > (longest := longest_prompt(blocks, kept)):
            or_else = ", or leave out the router, for which all experts run" * routed
            raise RequestError(
                f"The prompt has {tokens:,} tokens, and a gradient can take {longest:,} here. Each layer "
                "runs on all of them at once, within half of the free memory and without holding up other "
                f"requests for long. Shorten it{or_else}."
            )

    def keeper(self, sequence: int, tokens: Sequence[int], adapter: str | None) -> Keeper:
        """For the next chunk of a sequence. It is to be given each layer's result, with its depth."""
        kept = self._kept.setdefault(sequence, _Kept(adapter))
        kept.tokens += tokens

        def keep(depth: int, result: object) -> None:
            if depth in self._axes:
                kept.inputs.setdefault(depth, []).append(boundary.pack(result, unread(self._flow, depth - 1)))

        return keep

    def free(self, sequence: int) -> None:
        self._kept.pop(sequence, None)

    def backward(
        self,
        sequence: int,
        layer: int,
        caches: SequenceCaches,
        probe: GradientProbe,
        gradients: Sequence[Floats],
    ) -> Pullback:
        """Through the block that has `layer`. `caches` are new."""
        index = bisect.bisect(self._edges, layer)
        block = range(*self._edges[index - 1 : index + 1])
        tokens = mx.array(self._kept[sequence].tokens)
        visitor = _Recorder(probe, block, tokens.size)

        def run(received: object) -> list[mx.array]:
            with self._prober.attached(visitor, caches, tokens.size):
                result = self._stage.rerun(block, tokens, caches, received)
            return list(self._differentiable(block.stop, result).values())

        return self._pull_back(sequence, block.start, run, gradients)

    def backward_head(
        self,
        sequence: int,
        rows: Sequence[int],
        caches: SequenceCaches,
        probe: GradientProbe,
        columns: Callable[[mx.array], mx.array],
    ) -> Pullback:
        """Through the head, for some `rows`. `columns` takes this rank's of the logits."""
        depth, tokens = self._edges[-1], mx.array(self._kept[sequence].tokens)
        caches.outline(1, [0], None)  # afm7's loop takes keys from a cache, so it needs some

        def run(received: object) -> list[mx.array]:
            logits = columns(self._stage.rerun_head(tokens, caches, received, rows))
            return [_Recorder(probe, range(0), 0).visit("logits", depth - 1, logits)]

        return self._pull_back(sequence, depth, run, ())

    def _pull_back(
        self, sequence: int, start: int, run: Callable[[object], list[mx.array]], gradients: Sequence[Floats]
    ) -> Pullback:
        received = self._input(sequence, start)
        inputs = self._differentiable(start, received)

        def run_on(arrays: list[mx.array]) -> list[mx.array]:
            by_place = dict(zip(inputs, arrays, strict=True))
            with adapted([self._kept[sequence].adapter]):
                return run(map_arrays(by_place.get, received))

        try:
            found = pull_back(run_on, list(inputs.values()), list(map(mx.array, gradients)))
            return Pullback(start, tuple(to_host(each.astype(mx.float32)) for each in found))
        except ValueError as error:
            if "vjp" not in str(error).lower():
                raise
            raise RequestError(
                f"This model has no gradients on this device: layer {start} uses an operation that MLX "
                f"cannot differentiate. {error}"
            ) from None
        finally:
            mx.clear_cache()

    def _input(self, sequence: int, start: int) -> object:
        if start == 0:
            return None
        chunks = self._kept[sequence].inputs[start]
        by_array = zip(self._axes[start], zip(*(each.tensors for each in chunks), strict=True), strict=True)
        tensors = tuple(_joined(parts, axis) for axis, parts in by_array)
        return boundary.unpack(Boundary(tensors, chunks[0].layout), self._flow.results[start - 1][0])

    def _differentiable(self, depth: int, result: object) -> dict[LeafPath, mx.array]:
        """The arrays of a layer's result by which later layers have a gradient."""
        left_out = unread(self._flow, depth - 1) if depth else ()
        arrays = ((place, x) for place, x in leaves(result) if isinstance(x, mx.array))
        return {place: x for place, x in arrays if is_float(x.dtype) and place not in left_out}


class _Recorder:
    """A `Visitor` that shows a probe each of its sites in some layers, and later the site's gradient."""

    differentiates = True

    def __init__(self, probe: GradientProbe, layers: range, tokens: int) -> None:
        self.points = frozenset(
            point for point in probe.points if point[1] in layers and point[0] != "logits"
        )
        self.queries = range(tokens)
        self._probe = probe

    def visit(self, site: Site, layer: int, values: mx.array) -> mx.array:
        def through(method: Callable[[Site, int, Floats], Floats | None], array: mx.array) -> mx.array:
            result = method(site, layer, to_host(array))
            return array if result is None else mx.array(np.ascontiguousarray(result))

        probe = self._probe
        return on_host(
            values.astype(mx.float32), partial(through, probe.visit), partial(through, probe.backward)
        )

    def score(self, layer: int, scores: mx.array, columns: KeyColumns) -> mx.array:
        return self._visit_pairs("scores", layer, scores, columns)

    def attend(self, layer: int, weights: mx.array, columns: KeyColumns) -> mx.array:
        return self._visit_pairs("attention", layer, weights, columns)

    def _visit_pairs(self, site: Site, layer: int, pairs: mx.array, columns: KeyColumns) -> mx.array:
        if not np.array_equal(columns.positions, [self.queries]):
            raise RequestError(f"Layer {layer} reorders its keys, so {site!r} has no gradient there.")
        return self.visit(site, layer, pairs.swapaxes(0, 1)).swapaxes(0, 1)


def _token_axes(flow: Dataflow, layer: int) -> list[int | None] | None:
    """The axis of tokens in each array that `layer` passes on. None if its chunks cannot be joined."""
    axes: list[int | None] = []
    prefill, decode = (sent_shapes(flow, layer, result) for result in flow.results[layer])
    for long, short in zip(prefill, decode, strict=False):
        sizes = list(zip(long, short, strict=False))
        if long and [pair for pair in sizes if pair[0] != pair[1]] != [PASSES]:
            return None
        axes.append(sizes.index(PASSES) if long else None)
    return axes if len(prefill) == len(decode) else None


def _joined(chunks: Sequence[Tensor], axis: int | None) -> Tensor:
    """A single number is the position at which a chunk starts."""
    if axis is None:
        return chunks[0]
    return Tensor.of(np.concatenate([each.raw() for each in chunks], axis), chunks[0].dtype)
