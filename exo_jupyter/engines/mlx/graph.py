"""Which lazy arrays depend on which, found without evaluating any."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import mlx.core as mx

# MLX prints each operation after all that it depends on: a label, then its input and output edges.
_LINE = re.compile(r'^(?:\{ \d+ \[label ?="([^"]*)".*|"(\w+)" -> \d+|\d+ -> "(\w+)")$', re.MULTILINE)

_Graph = dict[str, list[str]]  # the inputs of each unevaluated array, by the names that MLX makes up


def dependencies(groups: Sequence[Sequence[mx.array]], sources: Sequence[mx.array]) -> list[set[int]]:
    """For each group of arrays, the indices of the `sources` that it is computed from.

    The search stops at a source: what that is computed from does not count.
    """
    graph, names, _ = _export([*sources, *chain.from_iterable(groups)])
    reach: dict[str, int] = {}  # bit sets of sources
    for index, name in enumerate(islice(names, len(sources))):
        reach[name] = reach.get(name, 0) | 1 << index
    for name, inputs in graph.items():
        if name not in reach:
            reach[name] = _union(reach, inputs)
    return [set(_bits(_union(reach, islice(names, len(group))))) for group in groups]


def unreached(arrays: Sequence[mx.array], sources: Sequence[mx.array]) -> list[int]:
    """The indices of the `sources` that none of `arrays` is computed from."""
    graph, names, _ = _export([*sources, *arrays])
    of_sources = list(islice(names, len(sources)))
    reached = _ancestors(graph, names)
    return [index for index, name in enumerate(of_sources) if name not in reached]


def operations_between(source: mx.array, result: mx.array) -> list[str]:
    """The names of the operations by which `result` is computed from `source`, in their order."""
    graph, names, made_by = _export([source, result])
    start, end = names
    after = {start}
    for name, inputs in graph.items():
        if not after.isdisjoint(inputs):
            after.add(name)
    before = _ancestors(graph, [end])
    return [made_by[name] for name in graph if name in after and name in before and name != start]


def operations(array: mx.array) -> list[str]:
    """The names of the operations that `array` still waits for."""
    dot = io.StringIO()
    mx.export_to_dot(dot, array)
    return re.findall(r'\[label ?="([^"]*)"', dot.getvalue())


def _export(arrays: list[mx.array]) -> tuple[_Graph, Iterator[str], dict[str, str]]:
    """The graph behind `arrays`, in topological order, their names in it, and what makes each array.

    Naming them by keyword would stop at 1,024. As the inputs of one operation they are listed in order.
    """
    dot = io.StringIO()
    mx.export_to_dot(dot, bundle=mx.depends(mx.array(0), arrays))
    graph: _Graph = {}
    made_by: dict[str, str] = {}
    inputs: list[str] = []
    operation = ""
    # Edges are taken in order, not by the operation's id, which all calls of a compiled function share.
    for label, consumed, produced in _LINE.findall(dot.getvalue()):
        if consumed:
            inputs.append(consumed)
        elif produced:
            graph[produced], made_by[produced] = inputs, operation
        else:
            inputs, operation = [], label
    return graph, iter(graph.pop("bundle")[1:]), made_by


def _ancestors(graph: _Graph, names: Iterable[str]) -> set[str]:
    reached = set(names)
    for name in reversed(graph):
        if name in reached:
            reached.update(graph[name])
    return reached


def _union(reach: dict[str, int], names: Iterable[str]) -> int:
    bits = 0
    for name in names:
        bits |= reach.get(name, 0)
    return bits


def _bits(value: int) -> Iterator[int]:
    while value:
        lowest = value & -value
        yield lowest.bit_length() - 1
        value ^= lowest
