"""The operations that multiply some columns by a matrix."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from exo_jupyter.engines.cpu.loading.weights import Matrix, ShardWeights
from exo_jupyter.engines.cpu.records import PANEL, Kind, Operation, address, padded


def projection(matrix: Matrix, source: int, rounded: int, target: int, bias: int = 0) -> Iterator[Operation]:
    (panels, lines, _), stored = matrix.panels.shape, matrix.storage.code
    if matrix.storage.rounds:
        yield Operation(Kind.ROUND, source, rounded, matrix.depth, stored=stored)
        source = rounded
    yield Operation(Kind.PROJECT, source, target, panels * PANEL, address(matrix.panels), lines, stored, bias)


def projections(
    weights: ShardWeights, modules: Sequence[str], source: int, rounded: int, target: int, transposed: bool
) -> Iterator[Operation]:
    """Of one input to adjacent columns. Neighbours of one storage become one matrix."""
    adapt = Operation(Kind.ADAPT, source, target, len(modules), first=len(weights.matrices))
    for _, neighbours in groupby(modules, lambda module: weights.storage(f"{module}.weight", transposed)):
        fused = list(neighbours)
        matrix = weights.matrix([f"{module}.weight" for module in fused], transposed)
        bias = 0
        if f"{fused[0]}.bias" in weights:
            bias = address(weights.vector([f"{module}.bias" for module in fused]))
        yield from projection(matrix, source, rounded, target, bias)
        target += len(matrix.panels) * PANEL
    yield adapt


def rounded_width(depth: int) -> int:
    """At most, two numbers to a column, and two columns more for each group, which has at least 32."""
    return padded(depth // 2 + depth // 16)
