"""Finds a shard's matrices by their roles, in any family's code, and reads them back."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.checkpoint.tensor_names import EMBEDDING
from exo_jupyter.engines.mlx.boundary import to_host
from exo_jupyter.engines.mlx.probes.probe_sites import ProbeSites
from exo_jupyter.engines.mlx.projections import ProjectionFinder, is_linear
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.weights import MATRIX_SITES, MatrixRole, no_matrix
from exo_jupyter.protocol.model_spec import LayerFacts

_FOLDED = ("falcon_h1",)  # mlx-lm multiplies their weights while loading, and converts them so
_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)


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
    ) -> None:
        self._finder, self._sites, self._facts, self._model_type = finder, sites, facts, model_type
        self._places: dict[tuple[MatrixRole, int], _Place] = {}

    def count(self, role: MatrixRole, layer: int) -> int:
        module, outputs = self._place(role, layer)
        return _inputs(module) if outputs is None else len(outputs)

    def read(self, role: MatrixRole, layer: int, rows: slice) -> Floats:
        module, outputs = self._place(role, layer)
        if not (span := range(self.count(role, layer))[rows]):
            return np.empty((0, self._facts[layer].hidden), np.float32)
        if outputs is not None:
            return _unpacked(module, [part[mx.array(outputs[rows])] for part in _parts(module)])
        group, inputs = getattr(module, "group_size", 1), _inputs(module)
        start, stop = span.start // group * group, -(-span.stop // group) * group
        parts = [p[:, start * p.shape[1] // inputs : stop * p.shape[1] // inputs] for p in _parts(module)]
        return np.ascontiguousarray(_unpacked(module, parts)[:, span.start - start : span.stop - start].T)

    def _place(self, role: MatrixRole, layer: int) -> _Place:
        if (role, layer) not in self._places:
            if isinstance(found := self._find(role, layer), str):
                raise no_matrix(role, layer, found)
            self._places[role, layer] = found
        return self._places[role, layer]

    def _find(self, role: MatrixRole, layer: int) -> _Place | str:
        """Its place, or the reason why it has none."""
        flow, sites, facts = self._finder.flow, self._sites[layer], self._facts[layer]
        if self._model_type in _FOLDED:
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
        if found is None or _inputs(found.matrix) != facts.hidden:
            return f"its {site} could not be traced to one plain matrix that reads the layer's input"
        return _Place(*found)

    def _end(self, weights: Collection[str], hidden: int) -> _Place | str:
        """The one matrix among these weights that has a row for each token. Further rows are padding."""
        vocab = self._finder.flow.vocab_size
        found = [
            module
            for path, module in self._finder.model.named_modules()
            if f"{path}.weight" in weights and f"{path}.weight" not in self._finder.flow.owners
            if is_linear(module) or isinstance(module, _EMBEDDINGS)
            if len(module.weight) >= vocab and _inputs(module) == hidden
        ]
        if len(found) != 1:
            return "its code reads no single plain matrix with a row for each token there"
        return _Place(found[0], np.arange(vocab))


def _parts(module: nn.Module) -> list[mx.array]:
    return [module[name] for name in ("weight", "scales", "biases") if module.get(name) is not None]


def _inputs(module: nn.Module) -> int:
    return int(module.scales.shape[1] * module.group_size if "scales" in module else module.weight.shape[1])


def _unpacked(module: nn.Module, parts: list[mx.array]) -> Floats:
    """The weights that some of a module's `_parts` stand for."""
    wide = [part.astype(mx.float32) if mx.issubdtype(part.dtype, mx.floating) else part for part in parts]
    if "scales" not in module:
        return to_host(wide[0])
    packing = {name: getattr(module, name) for name in ("group_size", "bits", "mode")}
    return to_host(mx.dequantize(*wide, dtype=mx.float32, **packing))
