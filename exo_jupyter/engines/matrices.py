"""Finds a shard's matrices by their roles, for an engine that runs any family's code."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.projections import Matrix, Projection
from exo_jupyter.protocol.llm.weights import MATRIX_SITES, MatrixRole, no_matrix
from exo_jupyter.protocol.model_spec import LayerFacts, Site


class MatrixPlace(NamedTuple, Generic[Matrix]):
    """Where the rows of a role lie in a matrix, which is [outputs, inputs]."""

    matrix: Matrix
    outputs: NDArray[np.int64] | None = None  # None: the rows are all of its inputs


class Matrices(ABC, Generic[Matrix]):
    """Finds a matrix when it is first asked for, or refuses it. An engine says how to look in its code."""

    def __init__(self, facts: Mapping[int, LayerFacts], vocab_size: int) -> None:
        self._facts, self._vocab_size = facts, vocab_size
        self._places: dict[tuple[MatrixRole, int], MatrixPlace[Matrix]] = {}

    def count(self, role: MatrixRole, layer: int) -> int:
        """Of the rows that this rank holds."""
        matrix, outputs = self._place(role, layer)
        return self._shape(matrix)[1] if outputs is None else len(outputs)

    @abstractmethod
    def _shape(self, matrix: Matrix) -> tuple[int, int]:
        """Its numbers of outputs and of inputs."""

    @abstractmethod
    def _at_end(self, role: MatrixRole) -> list[Matrix]:
        """Those that may be the embedding, or the unembedding."""

    @abstractmethod
    def _reading(self, site: Site, layer: int) -> Matrix | None:
        """The one whose input is "heads" or "neurons"."""

    @abstractmethod
    def _making(self, site: Site, layer: int) -> Projection[Matrix] | None:
        """The outputs that become "queries", "keys" or "values"."""

    def _place(self, role: MatrixRole, layer: int) -> MatrixPlace[Matrix]:
        if (role, layer) not in self._places:
            if isinstance(found := self._find(role, layer), str):
                raise no_matrix(role, layer, found)
            self._places[role, layer] = found
        return self._places[role, layer]

    def _find(self, role: MatrixRole, layer: int) -> MatrixPlace[Matrix] | str:
        """Its place, or the reason why it has none."""
        facts = self._facts[layer]
        if (site := MATRIX_SITES.get(role)) is None:
            return self._by_token(role, facts.hidden)
        if site in ("queries", "keys", "values") and facts.rows == "latent":
            return "it has latent attention, whose queries, keys and values take several matrices in turn"
        if reason := facts.unserved.get(site):
            return reason
        if site in ("heads", "neurons"):
            matrix = self._reading(site, layer)
            if matrix is None or self._shape(matrix)[0] != facts.hidden:
                return f"its {site} do not reach the residual stream by one plain matrix"
            return MatrixPlace(matrix)
        found = self._making(site, layer)
        if found is None or self._shape(found.matrix)[1] != facts.hidden:
            return f"its {site} could not be traced to one plain matrix that reads the layer's input"
        return MatrixPlace(*found)

    def _by_token(self, role: MatrixRole, hidden: int) -> MatrixPlace[Matrix] | str:
        """The one matrix at that end that has a row for each token. Further rows are padding."""
        shapes = ((each, *self._shape(each)) for each in self._at_end(role))
        found = [each for each, rows, width in shapes if rows >= self._vocab_size and width == hidden]
        if len(found) != 1:
            return "its code reads no single plain matrix with a row for each token there"
        return MatrixPlace(found[0], np.arange(self._vocab_size))
