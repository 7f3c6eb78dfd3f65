"""Finds a shard's matrices by their roles, in any family's code, and reads them back."""

from collections.abc import Mapping
from functools import partial

import mlx.nn as nn
import numpy as np

from exo_jupyter.engines.checkpoint.tensor_names import EMBEDDING
from exo_jupyter.engines.matrices import Matrices, MatrixPlace
from exo_jupyter.engines.mlx.adapters import MlxAdapters
from exo_jupyter.engines.mlx.probes.probe_sites import ProbeSites
from exo_jupyter.engines.mlx.projections import ProjectionFinder, is_linear
from exo_jupyter.engines.mlx.weight_rows import EMBEDDINGS, FOLDED, columns_of, inputs_of, rows_of
from exo_jupyter.engines.projections import Projection
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.weights import MatrixRole
from exo_jupyter.protocol.model_spec import LayerFacts, Site


class MlxMatrices(Matrices[nn.Module]):
    """Does the work of `SupportsWeights`, for what this rank holds."""

    def __init__(
        self,
        finder: ProjectionFinder,
        sites: Mapping[int, ProbeSites],
        facts: Mapping[int, LayerFacts],
        model_type: str,
        adapters: MlxAdapters,
    ) -> None:
        super().__init__(facts, finder.flow.vocab_size)
        self._finder, self._sites, self._model_type, self._adapters = finder, sites, model_type, adapters

    def read(self, role: MatrixRole, layer: int, rows: slice, adapter: str | None) -> Floats:
        module, outputs = self._place(role, layer)
        if not (span := range(self.count(role, layer))[rows]):
            return np.empty((0, self._facts[layer].hidden), np.float32)
        values = columns_of(module, span) if outputs is None else rows_of(module, outputs[rows])
        if adapter is not None:
            update = partial(self._adapters.update, adapter, module, is_embedding=role == "embedding")
            values += np.transpose(update(columns=rows)) if outputs is None else update(rows=outputs[rows])
        return values

    def _find(self, role: MatrixRole, layer: int) -> MatrixPlace[nn.Module] | str:
        if self._model_type in FOLDED:
            return "mlx-lm folds this family's multipliers into its matrices"
        return super()._find(role, layer)

    def _shape(self, matrix: nn.Module) -> tuple[int, int]:
        return len(matrix.weight), inputs_of(matrix)

    def _at_end(self, role: MatrixRole) -> list[nn.Module]:
        flow = self._finder.flow
        weights = flow.head.weights
        if role == "embedding":
            read = flow.layers[0].weights  # among them any table of positions
            weights = set(filter(EMBEDDING.search, read)) or read
        return [
            module
            for path, module in self._finder.model.named_modules()
            if f"{path}.weight" in weights and f"{path}.weight" not in flow.owners
            if is_linear(module) or isinstance(module, EMBEDDINGS)
        ]

    def _reading(self, site: Site, layer: int) -> nn.Module | None:
        path = self._sites[layer].projection if site == "heads" else self._sites[layer].down_projection
        module = dict(self._finder.model.layers[layer].named_modules())[path]
        return module if is_linear(module) else None

    def _making(self, site: Site, layer: int) -> Projection[nn.Module] | None:
        return self._finder.find(site, layer)
