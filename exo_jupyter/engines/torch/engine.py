"""The `torch` engine: one shard of transformers' own model, and its sequences."""

from collections.abc import Mapping, Sequence

import torch

from exo_jupyter.engines.base import (
    DeviceArray,
    Engine,
    GradientProbe,
    OnProgress,
    Pullback,
    Segment,
    Shard,
    SupportsCacheAccess,
    SupportsGradients,
    SupportsProbes,
    SupportsSwap,
    SupportsWeights,
    TensorSlice,
)
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cuts import check_range
from exo_jupyter.engines.torch.absent_weights import mark_absent
from exo_jupyter.engines.torch.dataflow import structure_of
from exo_jupyter.engines.torch.dry_run import as_refusal, dry_run
from exo_jupyter.engines.torch.gradients.backpropagator import Backpropagator
from exo_jupyter.engines.torch.kv_cache.store import CacheStore
from exo_jupyter.engines.torch.lens import Lens
from exo_jupyter.engines.torch.loading.devices import default_device, memory_on
from exo_jupyter.engines.torch.loading.skeleton import decoder_layers, skeleton
from exo_jupyter.engines.torch.loading.weights import read_parameters
from exo_jupyter.engines.torch.matrices import TorchMatrices
from exo_jupyter.engines.torch.pipeline_parallel import PipelineStage, weights_of
from exo_jupyter.engines.torch.probes.probe_sites import find_sites
from exo_jupyter.engines.torch.probes.prober import Prober
from exo_jupyter.engines.torch.recurrence import step_mixers
from exo_jupyter.engines.torch.runner import ShardRunner
from exo_jupyter.engines.torch.scratch_passes import ScratchPasses
from exo_jupyter.protocol.arrays import Boundary, Floats, Tensor
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.llm.held_rows import HeadMask
from exo_jupyter.protocol.llm.weights import MatrixRole
from exo_jupyter.protocol.model_spec import LayerFacts


class TorchEngine(
    Engine, SupportsCacheAccess, SupportsGradients, SupportsProbes, SupportsSwap, SupportsWeights
):
    """Runs transformers' model code on the CPU, CUDA or MPS. Logits come to the host to be sampled."""

    name = "torch"

    def __init__(self, checkpoint: Checkpoint, shard: Shard, report: OnProgress) -> None:
        torch.set_num_threads(shard.threads)
        device = self._device = default_device()
        try:
            with as_refusal():
                found = dry_run(checkpoint, shard.dtype, shard.trust_remote_code, shard.layers)
                model = skeleton(checkpoint, shard.dtype, shard.trust_remote_code)
            check_range(structure_of(found.flow), shard.layers)
            self._store = CacheStore(found.layout, model, shard.layers, device, shard.cache_bits)
            names = weights_of(found.flow, shard.layers)
            self.weight_bytes = read_parameters(model, checkpoint, names, device, report)
        except Unsupported as reason:
            raise LoadError(
                f"The torch engine cannot run the model in {checkpoint.folder}: {reason}."
            ) from None
        mark_absent(model, device)
        if found.manner.stepwise:
            step_mixers(model)
        self._stage = PipelineStage(model, found.flow)
        self._prober = Prober(
            decoder_layers(model), find_sites(found.model, found.flow, found.layout, shard.layers)
        )
        passes = ScratchPasses(model, found.flow, self._stage, self._store, self._prober, device)
        self._lens = Lens(passes, checkpoint.description.context)
        facts = {layer: self.layer_facts(layer) for layer in shard.layers}
        self._matrices = TorchMatrices(passes, facts)
        self._gradients = Backpropagator(passes, shard, facts, found.layout.costs(shard.cache_bits))
        self._runner = ShardRunner(
            self._stage,
            found.flow,
            self._store,
            shard.layers,
            device,
            found.manner,
            self._prober,
            self._gradients,
        )

    def forward(self, segments: Sequence[Segment]) -> list[Boundary | DeviceArray | Exception]:
        with torch.no_grad():
            return self._runner.forward(segments)

    def free(self, sequence: int) -> None:
        self._gradients.free(sequence)
        self._store.free(sequence)

    def fork(self, source: int, target: int, length: int) -> None:
        self._store.fork(source, target, length)

    def rewind(self, sequence: int, length: int) -> None:
        self._store.rewind(sequence, length)

    def layer_facts(self, layer: int) -> LayerFacts:
        return self._prober.sites[layer].added_to(self._store.facts(layer))

    def unembed(self, residuals: Floats, adapter: str | None = None) -> DeviceArray:
        return self._lens.logits(residuals)

    def matrix_slice(self, role: MatrixRole, layer: int) -> TensorSlice:
        count = self._matrices.count(role, layer)
        return TensorSlice(0, count, range(count))

    def matrix(
        self, role: MatrixRole, layer: int, rows: slice = slice(None), adapter: str | None = None
    ) -> Floats:
        return self._matrices.read(role, layer, rows)

    def check_gradient(self, tokens: int, *, routed: bool = False) -> None:
        self._gradients.check(tokens, routed=routed)

    def backward(
        self, sequence: int, layer: int, probe: GradientProbe, gradients: Sequence[Floats]
    ) -> Pullback:
        return self._gradients.backward(sequence, layer, probe, gradients)

    def backward_head(self, sequence: int, rows: Sequence[int], probe: GradientProbe) -> Pullback:
        return self._gradients.backward_head(sequence, rows, probe)

    def cache_bytes(self, sequence: int | None = None) -> int:
        return self._store.nbytes(sequence)

    def device_memory(self) -> tuple[int, int]:
        return memory_on(self._device)

    def evict(self, sequence: int, positions: Sequence[int], heads: HeadMask | None = None) -> None:
        with self._store.access(sequence) as cache:
            cache.evict(positions, heads)

    def read(self, sequence: int, layer: int) -> dict[str, Tensor]:
        with self._store.access(sequence) as cache:
            return cache.read(layer)

    def norms(self, sequence: int, layer: int) -> tuple[Floats, Floats]:
        with self._store.access(sequence) as cache:
            return cache.norms(layer)

    def create(
        self, sequence: int, length: int, positions: Sequence[int], heads: HeadMask | None = None
    ) -> None:
        self._store.create(sequence, length, positions, heads)

    def write(self, sequence: int, layer: int, tensors: Mapping[str, Tensor]) -> None:
        with self._store.access(sequence) as cache:
            cache.write(layer, tensors)

    def swap_out(self, sequence: int, keep: int) -> None:
        self._store.swap(sequence, out=True)

    def swap_in(self, sequence: int) -> None:
        self._store.swap(sequence, out=False)
