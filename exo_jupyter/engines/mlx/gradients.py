"""Passes a gradient back through a shard with `mx.vjp`, one block of layers at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import mlx.core as mx
import numpy as np
import psutil
from mlx.utils import tree_flatten

from exo_jupyter.engines.backpropagation import Crossing, Edit, GradientVisitor, LayerBlocks
from exo_jupyter.engines.base import GradientProbe, Pullback, Shard
from exo_jupyter.engines.cuts import PASSES, LeafPath
from exo_jupyter.engines.gradient_limit import LayerCost, Room
from exo_jupyter.engines.intercept import Model
from exo_jupyter.engines.mlx import boundary
from exo_jupyter.engines.mlx.adapter_rows import adapted
from exo_jupyter.engines.mlx.boundary import leaves, map_arrays, to_host
from exo_jupyter.engines.mlx.dataflow import Dataflow, ties_of
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import SequenceCaches
from exo_jupyter.engines.mlx.loading.dtypes import is_float
from exo_jupyter.engines.mlx.parallel.pipeline_parallel import Keeper, PipelineStage, sent_shapes, unread
from exo_jupyter.engines.mlx.probes.prober import Prober
from exo_jupyter.engines.mlx.tape import on_host, pull_back
from exo_jupyter.protocol.arrays import Boundary, Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import LayerFacts


class Backpropagator:
    """Does the work of `SupportsGradients`."""

    def __init__(
        self,
        model: Model,
        flow: Dataflow,
        shard: Shard,
        facts: Mapping[int, LayerFacts],
        stage: PipelineStage,
        prober: Prober,
        *,
        own_code: bool,
    ) -> None:
        self._flow, self._stage, self._prober = flow, stage, prober
        self._cost_of = cache(partial(_layer_cost, model, flow, facts))
        self._blocks = LayerBlocks(shard, ties_of(flow), partial(_crossing, flow), own_code=own_code)

    def check(self, tokens: int, *, routed: bool) -> None:
        self._blocks.check(tokens, self._cost_of, _room(), routed=routed)

    def keeper(self, sequence: int, tokens: Sequence[int], adapter: str | None) -> Keeper:
        """For the next chunk of a sequence."""
        return self._blocks.keeper(sequence, tokens, adapter, self._pack)

    def free(self, sequence: int) -> None:
        self._blocks.free(sequence)

    def backward(
        self,
        sequence: int,
        layer: int,
        caches: SequenceCaches,
        probe: GradientProbe,
        gradients: Sequence[Floats],
    ) -> Pullback:
        """Through the block that has `layer`. `caches` are new."""
        block, tokens = self._blocks.block_of(layer), mx.array(self._blocks.kept[sequence].tokens)
        visitor = GradientVisitor(probe, block, tokens.size, _detour)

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
        depth, tokens = self._blocks.edges[-1], mx.array(self._blocks.kept[sequence].tokens)
        caches.outline(1, [0], None)  # afm7's loop takes keys from a cache, so it needs some

        def run(received: object) -> list[mx.array]:
            logits = columns(self._stage.rerun_head(tokens, caches, received, rows))
            return [GradientVisitor(probe, range(0), 0, _detour).visit("logits", depth - 1, logits)]

        return self._pull_back(sequence, depth, run, ())

    def _pull_back(
        self, sequence: int, start: int, run: Callable[[object], list[mx.array]], gradients: Sequence[Floats]
    ) -> Pullback:
        received = self._input(sequence, start)
        inputs = self._differentiable(start, received)

        def run_on(arrays: list[mx.array]) -> list[mx.array]:
            by_place = dict(zip(inputs, arrays, strict=True))
            with adapted([self._blocks.kept[sequence].adapter]):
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

    def _pack(self, depth: int, result: object) -> Boundary:
        return boundary.pack(result, unread(self._flow, depth - 1))

    def _input(self, sequence: int, start: int) -> object:
        if start == 0:
            return None
        return boundary.unpack(self._blocks.input_of(sequence, start), self._flow.results[start - 1][0])

    def _differentiable(self, depth: int, result: object) -> dict[LeafPath, mx.array]:
        """The arrays of a layer's result by which later layers have a gradient."""
        left_out = unread(self._flow, depth - 1) if depth else ()
        arrays = ((place, x) for place, x in leaves(result) if isinstance(x, mx.array))
        return {place: x for place, x in arrays if is_float(x.dtype) and place not in left_out}


def _detour(values: mx.array, forward: Edit, backward: Edit) -> mx.array:
    def through(edit: Edit, array: mx.array) -> mx.array:
        result = edit(to_host(array))
        return array if result is None else mx.array(np.ascontiguousarray(result))

    return on_host(values.astype(mx.float32), partial(through, forward), partial(through, backward))


def _crossing(flow: Dataflow, cut: int) -> Crossing:
    prefill, decode = (sent_shapes(flow, cut - 1, result) for result in flow.results[cut - 1])
    return Crossing(PASSES[0], prefill, decode)


def _layer_cost(
    model: Model, flow: Dataflow, facts: Mapping[int, LayerFacts], layer: int, routed: bool
) -> LayerCost:
    weights = tree_flatten(model.layers[layer].parameters())
    matrices = [w.shape for name, w in weights if name.endswith("weight") and w.ndim > 1]
    state = sum(use.cost.fixed for use in flow.caches if layer in use.layers)
    return LayerCost.of(matrices, state, facts[layer], routed)


def _room() -> Room:
    """A Mac's GPU has no memory of its own."""
    free = psutil.virtual_memory().available
    return Room(int(min(free, mx.device_info().get("free_memory", free))), mx.default_device() == mx.cpu)
