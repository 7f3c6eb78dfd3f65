"""The `mlx` engine: one shard, its sequences, and the housekeeping of mlx-lm's generation loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import maybe_set_recommended_wired_limit
from numpy.typing import NDArray

from exo_jupyter.engines.base import (
    DeviceArray,
    Engine,
    GradientProbe,
    OnProgress,
    Pullback,
    Segment,
    Shard,
    SupportsAdapters,
    SupportsCacheAccess,
    SupportsGradients,
    SupportsProbes,
    SupportsSwap,
    SupportsTensorParallel,
    SupportsWeights,
    TensorSlice,
)
from exo_jupyter.engines.checkpoint.adapter import Adapter
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cuts import check_range
from exo_jupyter.engines.layer_sites import MIXING_HEAD
from exo_jupyter.engines.mlx.adapter_rows import adapted
from exo_jupyter.engines.mlx.adapters import MlxAdapters
from exo_jupyter.engines.mlx.batching import BatchedPasses, split
from exo_jupyter.engines.mlx.blas import use_blas, widen_on_cpu
from exo_jupyter.engines.mlx.boundary import to_host
from exo_jupyter.engines.mlx.cache_tensors import contents_of
from exo_jupyter.engines.mlx.dataflow import structure_of, trace
from exo_jupyter.engines.mlx.describe import can_evict, describe
from exo_jupyter.engines.mlx.gradients import Backpropagator
from exo_jupyter.engines.mlx.kv_cache.lanes import Lanes
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import CachePlan, HeadPlace, SequenceCaches, arrays_of
from exo_jupyter.engines.mlx.kv_cache.store import CacheStore
from exo_jupyter.engines.mlx.loading.architecture import as_load_error
from exo_jupyter.engines.mlx.loading.weights import LazyModel
from exo_jupyter.engines.mlx.matrices import MlxMatrices
from exo_jupyter.engines.mlx.parallel.dense_slices import is_dense
from exo_jupyter.engines.mlx.parallel.pipeline_parallel import PipelineStage, caches_of
from exo_jupyter.engines.mlx.parallel.tensor_parallel import ModelSlice
from exo_jupyter.engines.mlx.probes.probe_sites import find_sites
from exo_jupyter.engines.mlx.probes.prober import Prober, Unembedding, host_visitor
from exo_jupyter.engines.mlx.projections import ProjectionFinder
from exo_jupyter.engines.mlx.trials import batch_edges, check_cache_bits, maskable_by_head
from exo_jupyter.protocol.arrays import Boundary, Floats, Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.held_rows import HeadMask
from exo_jupyter.protocol.llm.weights import MatrixRole
from exo_jupyter.protocol.model_spec import LayerFacts

# In tokens of a sequence. No result depends on a shadow, so its graph grows until it is evaluated.
_SETTLE_EVERY = 32
# A cache that grows leaves buffers of sizes that are never asked for again.
_CLEAR_EVERY = 256
# A longer segment already has enough rows to pay for reading the weights.
_LONGEST_SHARED = 32

Result = Boundary | DeviceArray | Exception


class MlxEngine(
    Engine,
    SupportsAdapters,
    SupportsCacheAccess,
    SupportsGradients,
    SupportsProbes,
    SupportsSwap,
    SupportsTensorParallel,
    SupportsWeights,
):
    """Runs mlx-lm's model code. It keeps to the thread's default stream, so that sampling needs no fence."""

    name = "mlx"
    xp = mx
    asynchronous = True

    def __init__(self, checkpoint: Checkpoint, shard: Shard, report: OnProgress) -> None:
        own_code = bool(checkpoint.config.get("model_file"))
        # Every head in mlx-lm works on each position by itself. A model's own code may not.
        rowwise_head = not own_code
        with as_load_error(checkpoint):
            lazy = LazyModel(checkpoint, shard.dtype, shard.trust_remote_code)
            dense = is_dense(lazy.model)  # it goes by the layers' classes, which hooks replace
            self._slice = shard.share and ModelSlice(lazy.model, shard.share, plain_head=rowwise_head)
            widen_on_cpu(lazy.model)
            flow = trace(lazy.model)
        check_range(structure_of(flow), shard.layers)
        check_cache_bits(lazy.model, flow, shard.cache_bits)
        self._contents = contents_of(flow, lazy.model.layers)
        sites_by_layer = find_sites(lazy.model, flow, self._contents, shard.layers)
        maskable = maskable_by_head(lazy.model, flow)
        self._facts = {
            layer: describe(self._contents[layer], sites, flow, checkpoint.config, maskable)
            for layer, sites in sites_by_layer.items()
        }
        self._layers = shard.layers
        self._can_evict = can_evict(self._contents, flow, checkpoint.config)
        edges = batch_edges(lazy.model, flow) if self._can_evict else set()
        self._has_lanes = {shard.layers.start, shard.layers.stop} <= edges
        layouts = [use.layout for use in flow.caches]
        plan = CachePlan(layouts, *caches_of(flow, shard.layers), shard.cache_bits, dict(self._head_places()))
        self._store = CacheStore(partial(make_prompt_cache, lazy.model), plan)
        self._prober = Prober(lazy.model, sites_by_layer, self._contents)
        self._unembedding = Unembedding(lazy.model, flow) if rowwise_head and not flow.head.tokens else None
        self._stage = PipelineStage(lazy.model, flow, shard.layers, rowwise_head=rowwise_head)
        self._gradients = Backpropagator(
            lazy.model, flow, shard, self._facts, self._stage, self._prober, own_code=own_code
        )
        finder = ProjectionFinder(lazy.model, flow, self._stage, self._prober, self._store.new_caches)
        self._adapters = MlxAdapters(
            lazy.model, checkpoint, flow, shard.layers, self._stage, self._slice, self._store.new_caches
        )
        self._matrices = MlxMatrices(
            finder, sites_by_layer, self._facts, checkpoint.model_type, self._adapters
        )
        if self._stage.is_last:
            lazy.require_known_head()
        maybe_set_recommended_wired_limit()  # or macOS may page the weights out between steps
        self.weight_bytes = lazy.read(self._stage.weights, report)
        # A model's own code may keep what belongs to one pass in its modules.
        self._batching = None if own_code else BatchedPasses(lazy.model, dense=dense)
        use_blas(lazy.model, self._stage.weights)
        if self._slice:
            self._slice.add_sums()

    def load_adapter(self, name: str, adapter: Adapter) -> None:
        self.weight_bytes += self._adapters.load(name, adapter)

    def forward(self, segments: Sequence[Segment]) -> list[Result]:
        with self._joined():
            return self._forward(segments)

    def check_gradient(self, tokens: int, *, routed: bool = False) -> None:
        self._gradients.check(tokens, routed=routed)

    def backward(
        self, sequence: int, layer: int, probe: GradientProbe, gradients: Sequence[Floats]
    ) -> Pullback:
        with self._joined():
            return self._gradients.backward(sequence, layer, self._store.new_caches(), probe, gradients)

    def backward_head(self, sequence: int, rows: Sequence[int], probe: GradientProbe) -> Pullback:
        with self._joined():
            caches = self._store.new_caches()
            return self._gradients.backward_head(sequence, rows, caches, probe, self._columns)

    def free(self, sequence: int) -> None:
        self._gradients.free(sequence)
        self._store.free(sequence)

    def cache_bytes(self, sequence: int | None = None) -> int:
        return self._store.nbytes(sequence)

    def device_memory(self) -> tuple[int, int]:
        return mx.get_active_memory(), mx.get_peak_memory()

    def submit(self, arrays: Sequence[DeviceArray]) -> None:
        mx.async_eval(list(arrays))

    def fetch(self, array: DeviceArray) -> NDArray[Any]:
        return to_host(array)

    def layer_facts(self, layer: int) -> LayerFacts:
        return self._slice.whole(layer, self._facts[layer]) if self._slice else self._facts[layer]

    def unembed(self, residuals: Floats, adapter: str | None = None) -> DeviceArray:
        reason = self._facts[max(self._facts)].unserved.get("residual")
        if reason or self._unembedding is None:
            raise RequestError(f"This model has no logit lens: {reason or MIXING_HEAD}.")
        with self._adapted(adapter):
            return self._columns(self._unembedding.logits(residuals))

    def matrix_slice(self, role: MatrixRole, layer: int) -> TensorSlice:
        held = self._matrices.count(role, layer)
        if self._slice:
            return self._slice.matrix_slice(role, layer, self._facts[layer], held)
        return TensorSlice(0, held, range(held))

    def matrix(
        self, role: MatrixRole, layer: int, rows: slice = slice(None), adapter: str | None = None
    ) -> Floats:
        self.check_adapter(adapter, self._adapters.names)
        return self._matrices.read(role, layer, rows, adapter)

    def cache_slices(self, layer: int) -> Mapping[str, TensorSlice]:
        return self._slice.cache_slices(self._contents[layer]) if self._slice else {}

    def fork(self, source: int, target: int, length: int) -> None:
        self._store.fork(source, target, length)

    def rewind(self, sequence: int, length: int) -> None:
        caches = self._store.to_change(sequence)
        before = caches.nbytes
        caches.rewind(length)
        if caches.nbytes < before:
            mx.eval(caches.arrays())
            mx.clear_cache()

    def evict(self, sequence: int, positions: Sequence[int], heads: HeadMask | None = None) -> None:
        self._store.to_change(sequence).evict(positions, heads)
        self._store.release()

    def read(self, sequence: int, layer: int) -> dict[str, Tensor]:
        return self._contents[layer].read(self._store.to_read(sequence))

    def norms(self, sequence: int, layer: int) -> tuple[Floats, Floats]:
        return self._contents[layer].norms(self._store.to_read(sequence))

    def create(
        self, sequence: int, length: int, positions: Sequence[int], heads: HeadMask | None = None
    ) -> None:
        self._store.compact()
        caches = self._store.new_caches()
        caches.outline(length, positions, heads)
        self._store.add(sequence, caches)

    def write(self, sequence: int, layer: int, tensors: Mapping[str, Tensor]) -> None:
        self._contents[layer].write(self._store.to_change(sequence), tensors)

    def swap_out(self, sequence: int, keep: int) -> None:
        with self._freed_on_failure(sequence):
            self._store.to_change(sequence).swap_out()
        self._store.release()

    def swap_in(self, sequence: int) -> None:
        with self._freed_on_failure(sequence):
            self._store.compact()
            self._store.to_change(sequence).swap_in()

    @contextmanager
    def _freed_on_failure(self, sequence: int) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.free(sequence)
            raise

    def _joined(self) -> AbstractContextManager[None]:
        return self._slice.joined() if self._slice else nullcontext()

    def _adapted(self, *adapters: str | None) -> AbstractContextManager[None]:
        """For a call of the model whose sequences have these."""
        for name in adapters:
            self.check_adapter(name, self._adapters.names)
        return adapted(adapters)

    def _columns(self, logits: mx.array) -> mx.array:
        return self._slice.columns(logits) if self._slice else logits

    def _head_places(self) -> Iterator[tuple[int, HeadPlace]]:
        for layer, facts in self._facts.items():
            main, part = self._contents[layer].main, self.cache_slices(layer).get("keys")
            if main and "evict_heads" not in facts.unable:
                heads = part.indices if part else range(facts.kv_heads)
                yield main.index, HeadPlace(layer, heads, part.size if part else facts.kv_heads)

    def _forward(self, segments: Sequence[Segment]) -> list[Result]:
        by_sequence = {each.sequence: each for each in segments}
        candidates = segments if self._has_lanes and len(segments) > 1 else ()
        spares = {each.sequence: each.spare for each in candidates if self._fits_a_lane(each)}
        try:
            batches = self._store.arrange(by_sequence, spares)
        except Exception as error:
            if self._slice:  # the other slices would wait for this one
                raise
            return [error] * len(segments)
        together: list[Callable[[], dict[int, Result]]] = []
        for lanes in batches:
            together.append(partial(self._attempt, [by_sequence.pop(each) for each in lanes.members], lanes))
        apart: list[Callable[[], dict[int, Result]]] = []
        for each in by_sequence.values():
            # A probe patches MLX itself while it runs, and would see the others' arrays.
            can_share = each.probe is None and len(each.tokens) <= _LONGEST_SHARED
            (together if can_share else apart).append(partial(self._attempt, [each]))
        if self._batching and len(together) > 1:
            done = self._batching.run(together) + [run() for run in apart]
        else:
            done = [run() for run in together + apart]
        results = {sequence: result for some in done for sequence, result in some.items()}
        return [results[each.sequence] for each in segments]

    def _fits_a_lane(self, segment: Segment) -> bool:
        """Whether it is a plain decode step. One that is amiss in any way must run, and fail, by itself."""
        return (
            segment.probe is None
            and segment.depth is None
            and (segment.adapter is None or segment.adapter in self._adapters.names)
            and not (segment.reread or segment.for_gradient)
            and _is_one_token(segment.tokens)
            and 0 < segment.start == self._store.length(segment.sequence)
            and not self._store.is_by_head(segment.sequence)
            and (not self._stage.is_last or list(segment.rows) == [0])
            and self._stage.can_join(segment.hidden)
        )

    def _attempt(self, segments: Sequence[Segment], lanes: Lanes | None = None) -> dict[int, Result]:
        """One call of the model: for the members of `lanes`, or else for one segment."""
        results: Sequence[Result]
        try:
            with self._adapted(*(each.adapter for each in segments)):
                results = self._decode(segments, lanes) if lanes else [self._run(*segments)]
        except Exception as error:
            if self._slice and not isinstance(error, RequestError):
                raise
            results = [error] * len(segments)
        return {each.sequence: result for each, result in zip(segments, results, strict=True)}

    def _decode(self, segments: Sequence[Segment], lanes: Lanes) -> list[Result]:
        tokens = _joined([each.tokens for each in segments])
        results = self._stage.decode(tokens, lanes, [each.hidden for each in segments if each.hidden])
        if self._stage.is_last:
            results = split(self._columns(results), list(range(1, len(segments))), axis=0)
        if lanes.steps % _SETTLE_EVERY == 0:
            mx.async_eval(arrays_of(lanes.single))
        if lanes.steps % _CLEAR_EVERY == 0:
            mx.clear_cache()
        return list(results)

    def _run(self, segment: Segment) -> Boundary | DeviceArray:
        caches = self._caches(segment)
        if segment.probe is None:
            return self._compute(segment, caches)
        undone = nullcontext() if segment.reread else caches.undone_on_failure()
        with undone, self._prober.attached(host_visitor(segment.probe), caches, len(segment.tokens)):
            return self._compute(segment, caches)

    def _compute(self, segment: Segment, caches: SequenceCaches) -> Boundary | DeviceArray:
        tokens = segment.tokens
        if not isinstance(tokens, mx.array):
            tokens = mx.array(np.asarray(tokens, np.int32))
        keep = None
        if segment.for_gradient:
            keep = self._gradients.keeper(segment.sequence, segment.tokens, segment.adapter)
        result: Boundary | DeviceArray
        if segment.depth is not None and segment.depth <= self._layers.stop:
            self._stage.run_to(segment.depth, tokens, caches, segment.hidden, keep)
            result, lazy = mx.zeros((0, 0)) if self._stage.is_last else Boundary(()), False
        elif self._stage.is_last:
            _check_rows(segment.rows, tokens.size)
            result = self._columns(self._stage.logits(tokens, caches, segment.hidden, segment.rows, keep))
            lazy = len(segment.rows) > 0
        else:
            result = self._stage.hidden(tokens, caches, segment.hidden, keep)
            lazy = tokens.size == 1  # a recurrent state can wait for the step that reads it
        if segment.reread:
            return result
        if not lazy:
            mx.eval(caches.arrays())
        elif _crossed(segment.start, caches.length, _SETTLE_EVERY):
            mx.async_eval(caches.arrays())
        if (not lazy and tokens.size > 1) or _crossed(segment.start, caches.length, _CLEAR_EVERY):
            mx.clear_cache()
        return result

    def _caches(self, segment: Segment) -> SequenceCaches:
        if segment.reread:
            return self._as_before(segment)
        if segment.start == 0:
            self._store.add(segment.sequence, self._store.new_caches())
        if (length := self._store.length(segment.sequence)) != segment.start:
            raise ValueError(
                f"Sequence {segment.sequence} has run {length} tokens, "
                f"so it cannot go on at position {segment.start}."
            )
        return self._store.to_change(segment.sequence)

    def _as_before(self, segment: Segment) -> SequenceCaches:
        """Caches to throw away. Code that counts rows can only be given those that precede the segment."""
        if self._can_evict and len(segment.tokens) > 1:
            stop = segment.start + len(segment.tokens)
            return self._store.to_read(segment.sequence).for_reread(segment.start, stop)
        if segment.start == 0:
            return self._store.new_caches()
        caches = self._store.to_read(segment.sequence).copy()
        caches.rewind(segment.start)
        return caches


def _is_one_token(tokens: Sequence[int] | DeviceArray) -> bool:
    if isinstance(tokens, mx.array):
        return bool(tokens.shape == (1,) and mx.issubdtype(tokens.dtype, mx.integer))
    return len(tokens) == 1 and isinstance(tokens[0], int | np.integer) and bool(0 <= tokens[0] < 2**31)


def _joined(tokens: list[Sequence[int] | DeviceArray]) -> mx.array:
    """One operation, which evaluates none of them: those on the host take the type of the others."""
    dtype = next((each.dtype for each in tokens if isinstance(each, mx.array)), mx.int32)
    return mx.concatenate([x if isinstance(x, mx.array) else mx.array([int(x[0])], dtype) for x in tokens])


def _check_rows(rows: Sequence[int], tokens: int) -> None:
    """MLX does not check indices."""
    if len(rows) > 0 and not 0 <= rows[0] <= rows[-1] < tokens:
        raise ValueError(f"Rows {rows[0]} to {rows[-1]} are not within a segment of {tokens} tokens.")


def _crossed(before: int, after: int, period: int) -> bool:
    return before // period != after // period
