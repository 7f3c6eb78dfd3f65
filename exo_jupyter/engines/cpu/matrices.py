"""Reads a shard's matrices back from the kernels' layout, by their roles."""

from collections.abc import Mapping

import numpy as np

from exo_jupyter.engines.base import TensorSlice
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

    def read(self, role: MatrixRole, layer: int, rows: slice) -> Floats:
        spec, layout, span = self._spec, self._spec.layout, range(self._count(role, layer))[rows]
        if not span:
            return np.empty((0, spec.hidden), np.float32)
        match role:
            case "embedding":
                return self._held[layout.embedding].rows(span)
            case "unembedding":
                return self._held[spec.head].rows(span)
            case "output":
                return self._matrix(layer, layout.output).columns(span, spec.hidden)
            case "mlp_output":
                return self._matrix(layer, spec.mlps[layer].down).columns(span, spec.hidden)
        part = _QKV.index(role)
        if len(layout.qkv) > 1:
            return self._matrix(layer, layout.qkv[part]).rows(span)
        # Whatever its order in the checkpoint, a fused one is held as all queries, then keys, then values.
        before = sum(self._count(each, layer) for each in _QKV[:part])
        return self._matrix(layer, layout.qkv[0]).rows(range(before + span.start, before + span.stop))

    def _count(self, role: MatrixRole, layer: int) -> int:
        return len(self.slice_of(role, layer).indices)

    def _matrix(self, layer: int, module: str) -> Matrix:
        return self._held[f"{self._spec.layout.layers}.{layer}.{module}.weight"]
