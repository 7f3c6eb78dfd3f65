"""The `cpu` engine: one shard's program, and the KV caches of its sequences."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise

from exo_jupyter.engines.base import (
    DeviceArray,
    Engine,
    OnProgress,
    Segment,
    Shard,
    SupportsAdapters,
    SupportsCacheAccess,
    SupportsProbes,
    SupportsSwap,
    SupportsTensorParallel,
    SupportsWeights,
    TensorSlice,
)
from exo_jupyter.engines.checkpoint.adapter import Adapter
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cpu.adapter import CpuAdapter, ShardLayout
from exo_jupyter.engines.cpu.cache_access import CacheAccess
from exo_jupyter.engines.cpu.experts import ExpertMlp
from exo_jupyter.engines.cpu.forward import run_layers
from exo_jupyter.engines.cpu.interpreter import Interpreter
from exo_jupyter.engines.cpu.kv_cache.sequence_cache import SequenceCache
from exo_jupyter.engines.cpu.kv_cache.slots import HeadGrid, Slots
from exo_jupyter.engines.cpu.loading.precision import Precision
from exo_jupyter.engines.cpu.loading.weight_reader import WeightReader
from exo_jupyter.engines.cpu.loading.weights import Matrix, ShardWeights
from exo_jupyter.engines.cpu.matrices import CpuMatrices
from exo_jupyter.engines.cpu.native import Kernels
from exo_jupyter.engines.cpu.program import Program
from exo_jupyter.engines.cpu.segment_state import SegmentState
from exo_jupyter.engines.cpu.survey import accept
from exo_jupyter.engines.cpu.target import CompileTarget
from exo_jupyter.engines.cpu.tensor_parallel import kept, kv_heads, narrowed, reordered
from exo_jupyter.engines.cpu.thread_pool import ThreadPool
from exo_jupyter.protocol.arrays import Boundary, Floats, Tensor
from exo_jupyter.protocol.errors import LoadError, RequestError
from exo_jupyter.protocol.llm.held_rows import HeadMask, HeldRows
from exo_jupyter.protocol.llm.weights import MatrixRole
from exo_jupyter.protocol.model_spec import LayerFacts, Site


class CpuEngine(
    Engine,
    SupportsAdapters,
    SupportsCacheAccess,
    SupportsProbes,
    SupportsSwap,
    SupportsTensorParallel,
    SupportsWeights,
):
    """Runs a decoder as compiled kernels. It checks all that it is asked: they check no bounds."""

    name = "cpu"

    def __init__(self, checkpoint: Checkpoint, shard: Shard, report: OnProgress) -> None:
        try:
            self._spec = spec = accept(checkpoint, shard.dtype)
        except Unsupported as reason:
            raise LoadError(f'The cpu engine cannot run this model: {reason}. Use engine="mlx".') from None
        if shard.threads < 1 or not 0 <= shard.layers.start < shard.layers.stop <= spec.n_layers:
            raise ValueError(f"A shard needs a thread and some of the {spec.n_layers} layers: {shard}")
        if shard.cache_bits not in (None, 16, 8):
            raise ValueError(f"A cache has 16 or 8 bits, or as many as the activations: {shard}")
        self._layers = shard.layers
        portion = shard.share.portion if shard.share else None
        self._peers = shard.share.peers if shard.share else None
        own = narrowed(spec, portion) if portion else spec
        self._vocabulary = range(*portion.vocabulary) if portion else range(spec.vocab)
        heads = kv_heads(spec, portion) if portion else range(spec.kv_heads)
        self._slice = portion and TensorSlice(0, spec.kv_heads, heads)
        windows = tuple(spec.windows[layer] for layer in shard.layers)
        self._grid = HeadGrid(shard.layers, heads, (spec.n_layers, spec.kv_heads), windows)
        whole = spec.shapes(shard.layers)
        shapes = {name: whole[name] for name in own.shapes(shard.layers)}
        slices = kept(spec, portion) if portion else reordered(spec)
        precision = Precision(shard.dtype, CompileTarget.current())
        weights = ShardWeights(
            WeightReader(checkpoint, shapes, spec.packings(checkpoint), slices, precision, report)
        )
        pool = ThreadPool(Kernels(report), shard.threads)
        self._program = Program(own, shard.layers, weights, shard.cache_bits, whole=spec if portion else None)
        self._interpreter = Interpreter(own, self._program, pool)
        self._blocks = self._interpreter.blocks
        self.weight_bytes = weights.nbytes
        self._matrices = CpuMatrices(spec, portion, weights.matrices)
        self._caches: dict[int, SequenceCache] = {}
        self._adapters: dict[str, CpuAdapter] = {}
        self._layout = ShardLayout(spec, shard, slices, weights.matrices)

    def load_adapter(self, name: str, adapter: Adapter) -> None:
        self._adapters[name] = CpuAdapter(adapter, self._layout)
        self.weight_bytes += self._adapters[name].nbytes

    def forward(self, segments: Sequence[Segment]) -> list[Boundary | DeviceArray | Exception]:
        if len({segment.sequence for segment in segments}) < len(segments):
            raise ValueError("A batch has two segments of one sequence.")
        results: dict[int, Boundary | Floats | Exception] = {}
        batch: dict[int, SegmentState] = {}
        for index, segment in enumerate(segments):
            try:
                batch[index] = self._prepare(segment)
            except Exception as error:
                if self._peers and not isinstance(error, RequestError):
                    raise
                results[index] = error
        try:
            if batch:
                results.update(zip(batch, self._run(list(batch.values())), strict=True))
        except MemoryError as error:
            results.update(dict.fromkeys(batch, error))
        return [results[index] for index in range(len(segments))]

    def free(self, sequence: int) -> None:
        if cache := self._caches.pop(sequence, None):
            cache.release()

    def cache_bytes(self, sequence: int | None = None) -> int:
        if sequence is None:
            return self._blocks.nbytes
        return self._caches[sequence].nbytes if sequence in self._caches else 0

    def layer_facts(self, layer: int) -> LayerFacts:
        spec = self._spec
        window, mlp = spec.windows[self._layers[self._index(layer)]], spec.mlps[layer]
        experts = mlp.experts if isinstance(mlp, ExpertMlp) else 0
        unserved: dict[Site, str] = {}
        if experts:
            unserved["neurons"] = 'its MLP is a mixture of experts (use "router" or "mlp_output")'
        else:
            unserved["router"] = 'its MLP is dense, with no experts (use "neurons")'
        if spec.parallel:
            unserved["residual_mid"] = "its attention and its MLP run side by side, on the same input"
        return LayerFacts(
            rows="keys",
            holds=f"keys and values of the last {window} tokens" if window else "keys and values",
            hidden=spec.hidden,
            heads=spec.heads,
            head_dim=spec.head_dim,
            kv_heads=spec.kv_heads,
            window=window,
            unserved=unserved,
            key_dim=spec.head_dim,
            neurons=0 if experts else mlp.inner,
            experts=experts,
        )

    def unembed(self, residuals: Floats, adapter: str | None = None) -> DeviceArray:
        if residuals.shape[1:] != (self._spec.hidden,):
            raise RequestError(f"Residuals must be [rows, {self._spec.hidden}], not {list(residuals.shape)}.")
        return self._interpreter.logits(residuals, [self._adapter(adapter)] * len(residuals))

    def matrix_slice(self, role: MatrixRole, layer: int) -> TensorSlice:
        return self._matrices.slice_of(role, layer)

    def matrix(
        self, role: MatrixRole, layer: int, rows: slice = slice(None), adapter: str | None = None
    ) -> Floats:
        return self._matrices.read(role, layer, rows, self._adapter(adapter))

    def cache_slices(self, layer: int) -> Mapping[str, TensorSlice]:
        return dict.fromkeys(("keys", "values"), self._slice) if self._slice else {}

    def fork(self, source: int, target: int, length: int) -> None:
        self._replace(target, self._cache(source).fork(length))

    def rewind(self, sequence: int, length: int) -> None:
        self._cache(sequence).rewind(length)

    def evict(self, sequence: int, positions: Sequence[int], heads: HeadMask | None = None) -> None:
        with self._freeing(sequence, MemoryError):
            self._access(sequence).evict(positions, heads)

    def read(self, sequence: int, layer: int) -> dict[str, Tensor]:
        return self._access(sequence).read(self._index(layer))

    def norms(self, sequence: int, layer: int) -> tuple[Floats, Floats]:
        return self._access(sequence).norms(self._index(layer))

    def create(
        self, sequence: int, length: int, positions: Sequence[int], heads: HeadMask | None = None
    ) -> None:
        self._replace(sequence, SequenceCache.holding(self._blocks, self._grid, length, positions, heads))

    def write(self, sequence: int, layer: int, tensors: Mapping[str, Tensor]) -> None:
        self._access(sequence).write(self._index(layer), tensors)

    def swap_out(self, sequence: int, keep: int) -> None:
        with self._freeing(sequence, Exception):
            self._cache(sequence, may_be_swapped=True).swap_out(keep)

    def swap_in(self, sequence: int) -> None:
        with self._freeing(sequence, Exception):
            self._cache(sequence, may_be_swapped=True).swap_in()

    @contextmanager
    def _freeing(self, sequence: int, failure: type[Exception]) -> Iterator[None]:
        try:
            yield
        except failure:
            self.free(sequence)
            raise

    def _replace(self, sequence: int, cache: SequenceCache) -> None:
        self.free(sequence)
        self._caches[sequence] = cache

    def _cache(self, sequence: int, *, may_be_swapped: bool = False) -> SequenceCache:
        if sequence not in self._caches:
            raise RequestError(f"Sequence {sequence} has no cache on this rank.")
        if self._caches[sequence].is_swapped and not may_be_swapped:
            raise RequestError(f"The cache of sequence {sequence} is swapped out.")
        return self._caches[sequence]

    def _adapter(self, name: str | None) -> CpuAdapter | None:
        self.check_adapter(name, self._adapters)
        return None if name is None else self._adapters[name]

    def _access(self, sequence: int) -> CacheAccess:
        return CacheAccess(self._interpreter, self._cache(sequence))

    def _index(self, layer: int) -> int:
        if layer not in self._layers:
            raise RequestError(
                f"Layer {layer} is not on the rank with {self._layers[0]} to {self._layers[-1]}."
            )
        return layer - self._layers.start

    def _prepare(self, segment: Segment) -> SegmentState:
        adapter = self._adapter(segment.adapter)
        inputs = self._inputs(segment, adapter)
        if not all(0 <= row < len(inputs) for row in segment.rows):
            raise RequestError(f"Logits were asked for outside a segment of {len(inputs)} tokens.")
        if segment.depth is not None and (segment.rows or segment.depth <= self._layers.start):
            raise RequestError(
                f"A segment that stops after {segment.depth} layers has no logits, "
                f"and must reach layer {self._layers.start} on this rank."
            )
        if segment.start == 0 and not segment.reread:
            self._replace(segment.sequence, SequenceCache(self._blocks, Slots(self._grid, HeldRows())))
        cache = self._cache(segment.sequence) if segment.sequence in self._caches else None
        length = cache.length if cache else 0
        fits = 0 <= segment.start <= length - len(inputs) if segment.reread else segment.start == length
        if cache is None or not fits:
            action = f"reread {len(inputs)} tokens" if segment.reread else "go on"
            raise RequestError(
                f"Sequence {segment.sequence} cannot {action} at position {segment.start}: "
                f"its cache holds {length} tokens."
            )
        depth = min(segment.depth or self._layers.stop, self._layers.stop)
        return SegmentState(self._interpreter, segment, cache, inputs, depth, adapter)

    def _inputs(self, segment: Segment, adapter: CpuAdapter | None) -> Floats:
        spec, count = self._spec, len(segment.tokens)
        if count == 0:
            raise RequestError("A segment needs at least one token.")
        if spec.positions and not 0 <= segment.start <= spec.positions - count:
            raise RequestError(
                f"This model has learned {spec.positions} positions, "
                f"too few for {segment.start + count} tokens. Shorten the text."
            )
        if self._program.embedding:
            tokens = [int(token) for token in segment.tokens]
            if outside := [token for token in tokens if not 0 <= token < spec.vocab]:
                raise RequestError(f"Token id {outside[0]} is outside the vocabulary of {spec.vocab} tokens.")
            return self._embedded(self._program.embedding, tokens, segment.start, adapter)
        tensors = segment.hidden.tensors if segment.hidden else ()
        if (shapes := [tuple(tensor.shape) for tensor in tensors]) != [(1, count, spec.hidden)]:
            raise RequestError(
                f"Layer {self._layers.start} needs a hidden state of the shape {(1, count, spec.hidden)}, "
                f"but received {shapes}."
            )
        return tensors[0].floats().reshape(count, spec.hidden)

    def _embedded(
        self, embedding: Matrix, tokens: Sequence[int], start: int, adapter: CpuAdapter | None
    ) -> Floats:
        """In a tensor split, one term of a sum: zeros for tokens that other ranks hold."""
        held = self._vocabulary
        indices = [token - held.start if token in held else 0 for token in tokens]
        inputs = embedding.rows(indices)
        if adapter and (update := adapter.factors.get("embedding")):
            inputs += update.rows(indices)
        for row, token in enumerate(tokens):
            if token not in held:
                inputs[row] = 0
        if self._spec.embedding_scale != 1:
            inputs *= self._spec.embedding_scale
        if self._program.positions and held.start == 0:
            inputs += self._program.positions.rows(range(start, start + len(tokens)))
        return inputs

    def _run(self, batch: list[SegmentState]) -> list[Boundary | Floats | Exception]:
        run_layers(self._interpreter, batch, self._peers)
        sound = [work for work in batch if work.error is None]
        outputs = iter(self._outputs(sound) if sound else ())
        for work in sound:
            if not work.segment.reread:
                work.cache.length += len(work.tokens)
        return [next(outputs) if work.error is None else work.error for work in batch]

    def _outputs(self, batch: list[SegmentState]) -> Sequence[Boundary | Floats]:
        if self._program.head is None:
            return [Boundary((Tensor.of(work.state[None].copy()),)) for work in batch]
        residuals = [work.state[row] for work in batch for row in work.segment.rows]
        logits = self._interpreter.logits(
            residuals, [work.adapter for work in batch for _ in work.segment.rows]
        )
        edges = accumulate((len(work.segment.rows) for work in batch), initial=0)
        return [logits[begin:end] for begin, end in pairwise(edges)]
