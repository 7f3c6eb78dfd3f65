"""Reads a shard's matrices back from the kernels' layout, by their roles."""

from collections.abc import Mapping

import numpy as np

from exo_jupyter.engines.base import TensorSlice
from exo_jupyter.engines.checkpoint.adapter import Place
from exo_jupyter.engines.cpu.adapter import CpuAdapter, Factors
from exo_jupyter.engines.cpu.loading.weights import Matrix
from exo_jupyter.engines.cpu.mlp import DenseMlp
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.engines.cpu.tensor_parallel import kv_heads
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.weights import MatrixRole, no_matrix
from exo_jupyter.protocol.model_spec import Portion

_QKV: tuple[MatrixRole, ...] = ("query", "key", "value")


class CpuMatrices:
    """Does the work of `SupportsWeights`. `spec` is the whole model's, even in a tensor split."""

    def __init__(self, spec: Spec, portion: Portion | None, held: Mapping[str, Matrix]) -> None:
        self._spec, self._held = spec, held
        self._portion = portion or Portion((0, spec.heads), (0, spec.mlp_units), (0, spec.vocab))

    def slice_of(self, role: MatrixRole, layer: int) -> TensorSlice:
        spec, portion = self._spec, self._portion
        match role:
            case "embedding" | "unembedding":
                units, count, unit = range(*portion.vocabulary), spec.vocab, 1
            case "query" | "output":
                units, count, unit = range(*portion.heads), spec.heads, spec.head_dim
            case "key" | "value":
                units, count, unit = kv_heads(spec, portion), spec.kv_heads, spec.head_dim
            case "mlp_output":
                if not isinstance(mlp := spec.mlps[layer], DenseMlp):
                    raise no_matrix(role, layer, "its MLP is a mixture of experts")
                units, count, unit = range(*portion.mlp), spec.mlp_units, mlp.inner // spec.mlp_units
        return TensorSlice(0, count * unit, range(units.start * unit, units.stop * unit))

    def read(self, role: MatrixRole, layer: int, rows: slice, adapter: CpuAdapter | None) -> Floats:
        hidden, span = self._spec.hidden, range(self._count(role, layer))[rows]
        if not span:
            return np.empty((0, hidden), np.float32)
        place, first = self._place(role, layer)
        span = range(first + span.start, first + span.stop)

        def part(matrix: Matrix | Factors) -> Floats:
            return matrix.columns(span, hidden) if role in ("output", "mlp_output") else matrix.rows(span)

        values = part(self._held[self._spec.matrix_at(place)])
        return values + part(adapter.factors[place]) if adapter and place in adapter.factors else values

    def _place(self, role: MatrixRole, layer: int) -> tuple[Place, int]:
        """The matrix that has a role's rows, and the first of them."""
        layout = self._spec.layout
        match role:
            case "embedding":
                return "embedding", 0
            case "unembedding":
                return "head", 0
            case "output":
                return (layer, layout.output), 0
            case "mlp_output":
                return (layer, self._spec.mlps[layer].down), 0
        part = _QKV.index(role)
        if len(layout.qkv) > 1:
            return (layer, layout.qkv[part]), 0
        # Whatever its order in the checkpoint, a fused one is held as all queries, then keys, then values.
        return (layer, layout.qkv[0]), sum(self._count(each, layer) for each in _QKV[:part])

    def _count(self, role: MatrixRole, layer: int) -> int:
        return len(self.slice_of(role, layer).indices)
