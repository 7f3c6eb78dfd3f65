"""The operations that multiply some columns by a matrix."""

from collections.abc import Iterator

from exo_jupyter.engines.cpu.loading.weights import Matrix
from exo_jupyter.engines.cpu.records import PANEL, Kind, Operation, address, padded


def projection(matrix: Matrix, source: int, rounded: int, target: int, bias: int = 0) -> Iterator[Operation]:
    (panels, lines, _), stored = matrix.panels.shape, matrix.storage.code
    if matrix.storage.rounds:
        yield Operation(Kind.ROUND, source, rounded, matrix.depth, stored=stored)
        source = rounded
    yield Operation(Kind.PROJECT, source, target, panels * PANEL, address(matrix.panels), lines, stored, bias)


def rounded_width(depth: int) -> int:
    """Two integers to a column, and two columns more for each group, which has at least 32."""
    return padded(depth // 2 + depth // 16)
