"""The graph of the calls in a dry run: which call made each tensor, and from what."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from exo_jupyter.engines.torch.probes.watcher import NOWHERE, Call, Place, Slot

# Calls that keep the numbers of their first argument in their order, and calls that also move or pick them.
_CASTS = {"to", "float", "type", "type_as", "contiguous", "clone", "dropout"}
RESHAPING = frozenset({*_CASTS, "view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"})
REARRANGING = RESHAPING | {"transpose", "permute", "mT", "expand", "repeat_interleave", "getitem"}


class Tap(NamedTuple):
    """A tensor that a call takes or gives."""

    place: Place
    slot: Slot | None = None  # None for the result


@dataclass(eq=False)
class Node:
    """A tensor as one call left it."""

    tensor: torch.Tensor
    place: Place = NOWHERE
    operands: Sequence[tuple[Slot, "Node"]] = ()  # the tensors of a list share its slot
    number: float | None = None  # the call's second argument, if that is a plain number

    @property
    def name(self) -> str:
        return self.place.name

    def operand(self, index: int) -> "Node":
        return self.operands[index][1]

    def tap(self, index: int) -> Tap:
        return Tap(self.place, self.operands[index][0])

    def source(self, through: Collection[str] = RESHAPING) -> "Node":
        """Where its numbers were last computed, if calls of these names do not count."""
        node = self
        while node.name in through and node.operands:
            node = node.operand(0)
        return node

    def ancestors(self, until: Collection["Node"] = ()) -> set["Node"]:
        """All that it was computed from, and itself. The search goes no further back than any of `until`."""
        found, waiting = set(), [self]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += [] if node in until else [each for _, each in node.operands]
        return found

    def reads(self, sources: Collection["Node"]) -> set["Node"]:
        """Those of `sources` that it depends on, other than by way of another of them."""
        return self.ancestors(sources).intersection(sources)


class Graph:
    """Knows tensors by their identity, and so keeps them all alive."""

    def __init__(self) -> None:
        self._latest: dict[int, Node] = {}

    def __getitem__(self, tensor: torch.Tensor) -> Node:
        return self._latest.get(id(tensor)) or self.put(Node(tensor))

    def put(self, node: Node) -> Node:
        self._latest[id(node.tensor)] = node
        return node

    def record(self, call: Call) -> tuple[Any, list[Node]]:
        """Make a call. Returns its result, and the nodes of the tensors that it made or changed."""
        operands = [(slot, self[each]) for slot, value in call.arguments.items() for each in tensors(value)]
        operands = operands[: _numbers_read(call.place.name)]
        second = call.arguments.get(1)
        number = second if isinstance(second, int | float) else None
        result = call.run()
        given = set(map(id, tensors(call.arguments)))
        made = [each for each in tensors(result) if id(each) not in given]
        if call.in_place and operands:
            made = [operands[0][1].tensor]
        nodes = [self.put(Node(each, call.place, operands, number)) for each in made]
        if call.in_place and nodes and (base := nodes[0].tensor._base) is not None:  # noqa: SLF001
            self.put(Node(base, operands=[(0, self[base]), (1, nodes[0])]))
        return result, nodes


def _numbers_read(name: str) -> int | None:
    """Of how many of its tensors a call uses more than the shape and the type. None for all."""
    if name.endswith("_like") or name.startswith("new_"):
        return 0
    return 1 if name == "to" or name.endswith("_as") else None


def tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(each)
