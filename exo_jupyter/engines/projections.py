"""Finds which outputs of which matrix become a layer's queries, keys and values, in any family's code.

An engine runs the layer on one token at position 0, where RoPE turns nothing, and without its norms. Its
matrices give made-up outputs: random numbers in one pass, and in a second the same numbers, each times a
label of its own. What attention then gets has whole labels as its ratios only if each entry is one output, at
most scaled. No weight is computed with, and no other rank takes part.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.attention_weights import KeyColumns
from exo_jupyter.engines.visitor import Array
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.model_spec import Site

Matrix = TypeVar("Matrix")  # as an engine holds one

_LABEL_UNIT = 2.0**-17  # keeps the outputs below any bound that a model clips them to
_LABEL_ERROR = 0.1  # rounding leaves about a tenth of this


class Projection(NamedTuple, Generic[Matrix]):
    """Some outputs of a matrix, in the order in which they are used."""

    matrix: Matrix
    outputs: NDArray[np.int64]


@dataclass
class MadeUpOutputs(Generic[Matrix]):
    """Stands in for a layer's matrices during one pass."""

    is_labelled: bool
    labels: list[tuple[Matrix, range]] = field(default_factory=list)

    def of(self, matrix: Matrix, count: int, *, reads_input: bool) -> Floats:
        """The `count` outputs of the next product. They are NaN unless it reads the layer's input."""
        first = self.labels[-1][1].stop if self.labels else 1
        span = range(first, first + count)
        self.labels.append((matrix, span))
        values = np.random.default_rng(first).uniform(1, 2, count)
        if not reads_input:
            values[:] = np.nan
        elif self.is_labelled:
            values *= np.array(span) * _LABEL_UNIT
        return values.astype(np.float32)


class Witness(Generic[Array]):
    """A `Visitor` of one site."""

    queries = ()
    differentiates = False

    def __init__(self, site: Site, layer: int, edit: Callable[[Array], Array]) -> None:
        self.points, self._edit = frozenset({(site, layer)}), edit

    def visit(self, site: Site, layer: int, values: Array) -> Array:
        return self._edit(values)

    def score(self, layer: int, scores: Array, columns: KeyColumns) -> Array:
        return scores

    def attend(self, layer: int, weights: Array, columns: KeyColumns) -> Array:
        return weights


class Found(Exception):
    """Leaves the model's code with an array."""


def leave_with(array: Array) -> Array:
    raise Found(array)


def find_projection(run: Callable[[MadeUpOutputs[Matrix]], Floats | None]) -> Projection[Matrix] | None:
    """`run` makes one pass, and gives a site's values. None if they are not some outputs of one matrix."""
    labelled = MadeUpOutputs[Matrix](is_labelled=True)
    try:
        with_labels, without = run(labelled), run(MadeUpOutputs(is_labelled=False))
    except Exception:  # its code cannot do without the earlier layers, such as for their keys
        return None
    if with_labels is None or without is None:
        return None
    with np.errstate(all="ignore"):
        labels = (with_labels / without).ravel() / _LABEL_UNIT
        if not (np.abs(labels - labels.round()) < _LABEL_ERROR).all():
            return None
    whole = labels.round().astype(np.int64)
    for matrix, span in labelled.labels:
        if span.start <= whole.min() and whole.max() < span.stop:
            return Projection(matrix, whole - span.start)
    return None
