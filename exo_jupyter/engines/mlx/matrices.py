"""Finds a shard's matrices by their roles, in any family's code, and reads them back."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.checkpoint.tensor_names import EMBEDDING
from exo_jupyter.engines.mlx.adapters import MlxAdapters
from exo_jupyter.engines.mlx.probes.probe_sites import ProbeSites
from exo_jupyter.engines.mlx.projections import ProjectionFinder, is_linear
from exo_jupyter.engines.mlx.weight_rows import EMBEDDINGS, FOLDED, columns_of, inputs_of, rows_of
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.weights import MATRIX_SITES, MatrixRole, no_matrix
from exo_jupyter.protocol.model_spec import LayerFacts


class _Place(NamedTuple):
    """Where a matrix's rows lie in a module's weight, which is [outputs, inputs]."""

    module: nn.Module
    outputs: NDArray[np.int64] | None = None  # None: the rows are all of its inputs


class MlxMatrices:
    """Does the work of `SupportsWeights`, for what this rank holds. It finds a matrix when first asked."""

    def __init__(
        self,
        finder: ProjectionFinder,
        sites: Mapping[int, ProbeSites],
        facts: Mapping[int, LayerFacts],
        model_type: str,
        adapters: MlxAdapters,
    ) -> None:
        self._adapters = adapters
        self._finder, self._sites, self._facts, self._model_type = finder, sites, facts, model_type
        self._places: dict[tuple[MatrixRole, int], _Place] = {}

    def count(self, role: MatrixRole, layer: int) -> int:
        module, outputs = self._place(role, layer)
        return inputs_of(module) if outputs is None else len(outputs)

    def read(self, role: MatrixRole, layer: int, rows: slice, adapter: str | None) -> Floats:
        module, outputs = self._place(role, layer)
        if not (span := range(self.count(role, layer))[rows]):
            return np.empty((0, self._facts[layer].hidden), np.float32)
        values = columns_of(module, span) if outputs is None else rows_of(module, outputs[rows])
        if adapter is not None:
            update = partial(self._adapters.update, adapter, module, is_embedding=role == "embedding")
            values += np.transpose(update(columns=rows)) if outputs is None else update(rows=outputs[rows])
        return values

    def _place(self, role: MatrixRole, layer: int) -> _Place:
        if (role, layer) not in self._places:
            if isinstance(found := self._find(role, layer), str):
                raise no_matrix(role, layer, found)
            self._places[role, layer] = found
        return self._places[role, layer]

    def _find(self, role: MatrixRole, layer: int) -> _Place | str:
        """Its place, or the reason why it has none."""
        flow, sites, facts = self._finder.flow, self._sites[layer], self._facts[layer]
        if self._model_type in FOLDED:
            return "mlx-lm folds this family's multipliers into its matrices"
        if role == "embedding":
            read = flow.layers[0].weights  # among them any table of positions
            return self._end([*filter(EMBEDDING.search, read)] or read, facts.hidden)
        if role == "unembedding":
            return self._end(flow.head.weights, facts.hidden)
        site = MATRIX_SITES[role]
        if site in ("queries", "keys", "values") and facts.rows == "latent":
            return "it has latent attention, whose queries, keys and values take several matrices in turn"
        if reason := facts.unserved.get(site):
            return reason
        if site in ("heads", "neurons"):
            path = sites.projection if site == "heads" else sites.down_projection
            module = dict(self._finder.model.layers[layer].named_modules())[path]
            if not is_linear(module) or len(module.weight) != facts.hidden:
                return f"its {site} do not reach the residual stream by one plain matrix"
            return _Place(module)
        found = self._finder.find(site, layer)
        if found is None or inputs_of(found.matrix) != facts.hidden:
            return f"its {site} could not be traced to one plain matrix that reads the layer's input"
        return _Place(*found)

    def _end(self, weights: Collection[str], hidden: int) -> _Place | str:
        """The one matrix among these weights that has a row for each token. Further rows are padding."""
        vocab = self._finder.flow.vocab_size
        found = [
            module
            for path, module in self._finder.model.named_modules()
            if f"{path}.weight" in weights and f"{path}.weight" not in self._finder.flow.owners
            if is_linear(module) or isinstance(module, EMBEDDINGS)
            if len(module.weight) >= vocab and inputs_of(module) == hidden
        ]
        if len(found) != 1:
            return "its code reads no single plain matrix with a row for each token there"
        return _Place(found[0], np.arange(vocab))
