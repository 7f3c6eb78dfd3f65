"""The prefix cache: finds the sequence that has already run the longest beginning of a prompt. Pure."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
_SHORTEST = 4  # tokens: fewer are not worth a fork


@dataclass(frozen=True, eq=False)
class Prefix:
    sequence: int
    tokens: Tokens  # the first that it ran, just as a cold run would
    can_rewind: bool  # if not, it has run no others, and serves only as a whole
    adapter: str = ""  # that made its rows, which serve no other


class Match(NamedTuple):
    sequence: int | None = None
    usable: int = 0  # tokens
    shared: int = 0  # the most that any prefix has in common with the prompt, usable or not


@dataclass(eq=False)
class _Node:
    """A node of a radix tree. But for the root, each has a prefix or several children."""

    edge: Tokens
    parent: "_Node | None" = None
    children: dict[int, "_Node"] = field(default_factory=dict)  # by the first token of their edges
    ending: dict[int, None] = field(default_factory=dict)  # the sequences whose tokens end here

    def descend(self, tokens: Tokens) -> Iterator[tuple["_Node", int, bool]]:
        """The nodes along `tokens`, each with how many agree so far, and whether all of its edge do."""
        node, depth, whole = self, 0, True
        while whole and depth < len(tokens) and (child := node.children.get(int(tokens[depth]))):
            common = common_length(child.edge, tokens[depth:])
            node, depth, whole = child, depth + common, common == len(child.edge)
            yield node, depth, whole

    def adopt(self, child: "_Node") -> "_Node":
        child.parent, self.children[int(child.edge[0])] = self, child
        return child


class PrefixCache:
    """Indexes finished requests' caches, which it keeps, and those that held caches and running ones lend.

    A look-up takes time for the prompt's length, however many there are.
    """

    def __init__(self) -> None:
        # By adapter, and by whether its prefixes can rewind.
        self._roots: dict[tuple[str, bool], _Node] = defaultdict(lambda: _Node(np.zeros(0, np.int32)))
        self._nodes: dict[int, _Node] = {}  # by sequence
        self._kept: OrderedDict[int, Prefix] = OrderedDict()

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self._kept.values())

    def __contains__(self, sequence: int) -> bool:
        return sequence in self._nodes

    @property
    def sequences(self) -> list[int]:
        """Those that it keeps, the least recently used first."""
        return list(self._kept)

    def match(self, prompt: Tokens, adapter: str = "") -> Match:
        """Find the longest usable prefix. The prompt's last token has to run in any case, for its logits."""
        best, usable, shared = None, _SHORTEST - 1, 0
        for can_rewind in (True, False):
            for node, depth, whole in self._roots[adapter, can_rewind].descend(prompt[:-1]):
                shared = max(shared, depth)
                if depth > usable and (can_rewind or (whole and node.ending)):
                    best, usable = node, depth
        if best is None:
            return Match(shared=shared)
        while not best.ending:
            best = next(reversed(best.children.values()))
        if (sequence := next(reversed(best.ending))) in self._kept:
            self._kept.move_to_end(sequence)
        return Match(sequence, usable, shared)

    def lend(self, prefix: Prefix) -> None:
        """Offer a sequence that is another's, who withdraws it before changing those rows."""
        if len(tokens := prefix.tokens) < _SHORTEST:
            return
        root = self._roots[prefix.adapter, prefix.can_rewind]
        *_, (node, depth, whole) = (root, 0, True), *root.descend(tokens)
        if not whole:
            assert node.parent
            common = depth - _depth(node.parent)
            lower, node = node, node.parent.adopt(_Node(node.edge[:common].copy()))
            lower.edge = lower.edge[common:].copy()
            node.adopt(lower)
        if depth < len(tokens):
            node = node.adopt(_Node(tokens[depth:].copy()))
        node.ending[prefix.sequence], self._nodes[prefix.sequence] = None, node

    def keep(self, prefix: Prefix) -> list[int]:
        """Take a finished sequence. Returns those that are of no more use, of which it may be one."""
        if len(prefix.tokens) < _SHORTEST:
            return [prefix.sequence]
        covered = [old.sequence for old in self if _covers(prefix, old)]
        if not covered and (cover := next((old for old in self if _covers(old, prefix)), None)):
            self._kept.move_to_end(cover.sequence)
            return [prefix.sequence]
        self._kept[prefix.sequence] = prefix
        self.lend(prefix)
        return covered

    def withdraw(self, sequence: int) -> None:
        self._kept.pop(sequence, None)
        if node := self._nodes.pop(sequence, None):
            del node.ending[sequence]
            while node.parent and not node.ending and len(node.children) < 2:
                del node.parent.children[int(node.edge[0])]
                for child in node.children.values():
                    child.edge = np.concatenate([node.edge, child.edge])
                    node.parent.adopt(child)
                node = node.parent


def common_length(first: Tokens, second: Tokens) -> int:
    count = min(len(first), len(second))
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if len(differing) else count


def _depth(node: _Node | None) -> int:
    depth = 0
    while node:
        depth, node = depth + len(node.edge), node.parent
    return depth


def _covers(prefix: Prefix, other: Prefix) -> bool:
    """Whether `prefix` can serve every prompt that `other` can."""
    count = len(other.tokens)
    serves = prefix.can_rewind or (len(prefix.tokens) == count and not other.can_rewind)
    return serves and prefix.adapter == other.adapter and common_length(prefix.tokens, other.tokens) == count
