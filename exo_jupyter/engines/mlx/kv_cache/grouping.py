"""Which sequences share the padded arrays of a decode batch. Pure, so all ranks of a tensor split agree."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_WORK = 3  # padding may multiply the rows that a group attends to by this much


class Claim(NamedTuple):
    """The memory that a sequence may take, in rows."""

    capacities: tuple[int, ...]  # its own, for each size of window
    spare: int


@dataclass
class Group:
    capacities: tuple[int, ...]
    sequences: list[int] = field(default_factory=list)
    own_rows: int = 0  # what its members would attend to alone

    def admits(self, claim: Claim) -> bool:
        pairs = zip(claim.capacities, self.capacities, strict=True)
        work = (len(self.sequences) + 1) * sum(self.capacities)
        fits = all(own <= shared <= own + claim.spare for own, shared in pairs)
        return fits and work <= _MOST_WORK * (self.own_rows + sum(claim.capacities))


def grouped(claims: Mapping[int, Claim]) -> list[Group]:
    """From the longest down, each sequence joins the first group that admits it."""
    groups: list[Group] = []
    for sequence in sorted(claims, key=lambda each: (claims[each].capacities, -each), reverse=True):
        claim = claims[sequence]
        group = next((each for each in groups if each.admits(claim)), None)
        if group is None:
            groups.append(group := Group(claim.capacities))
        group.sequences.append(sequence)
        group.own_rows += sum(claim.capacities)
    return groups
