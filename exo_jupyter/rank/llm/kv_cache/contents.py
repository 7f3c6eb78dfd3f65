"""Which tokens a held cache has run, with which edits, and which rows it still holds. Pure."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import EditSpec, Probes
from exo_jupyter.protocol.llm.kv_cache import UNKNOWN_TOKEN, Appended, Change, Evicted, Rewound, new_revision
from exo_jupyter.rank.llm.validate_edits import restricted


class EditedSpan(NamedTuple):
    """Tokens that were appended with the same edits."""

    start: int
    stop: int
    edits: tuple[EditSpec, ...]


@dataclass(frozen=True)
class CacheContents:
    """Rank 0's record of a held cache. A change makes a new one."""

    tokens: tuple[int, ...] = ()  # at every position, evicted or not; a file does not know the evicted
    positions: tuple[int, ...] = ()
    plain: int = 0  # this many of the first rows are all there, and are as a cold run would make them
    edited: tuple[EditedSpan, ...] = ()  # ascending
    revision: int = field(default_factory=new_revision)

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def held_tokens(self) -> tuple[int, ...]:
        return tuple(self.tokens[position] for position in self.positions)

    @property
    def ends_evicted(self) -> bool:
        return self.positions[-1:] != (self.length - 1,)

    @property
    def without_evicted(self) -> tuple[int, ...]:
        """`tokens`, as a file has them."""
        held = set(self.positions)
        return tuple(token if at in held else UNKNOWN_TOKEN for at, token in enumerate(self.tokens))

    @property
    def prompt(self) -> tuple[int, ...]:
        """`tokens`, for the tokenizer: a known one stands in for each unknown one."""
        known = next((token for token in self.tokens if token != UNKNOWN_TOKEN), 0)
        return tuple(known if token == UNKNOWN_TOKEN else token for token in self.tokens)

    def after(self, change: Change) -> "CacheContents":
        match change:
            case Appended(tokens, edits):
                end = self.length + len(tokens)
                plain = end if self.plain == self.length and not edits else self.plain
                positions = (*self.positions, *range(self.length, end))
                return CacheContents(self.tokens + tokens, positions, plain, self._edited_up_to(end, edits))
            case Evicted(positions):
                kept = tuple(sorted({*self.positions} - {*positions}))
                return CacheContents(self.tokens, kept, min(self.plain, *positions), self.edited)
            case Rewound(length):
                kept = self.positions[: bisect_left(self.positions, length)]
                spans = (span for span in self.edited if span.start < length)
                edited = tuple(span._replace(stop=min(span.stop, length)) for span in spans)
                return CacheContents(self.tokens[:length], kept, min(self.plain, length), edited)
        return self

    def edits_at(self, positions: Sequence[int]) -> tuple[EditSpec, ...]:
        """The edits that the tokens at these ascending positions ran with. A reread must apply them again."""
        edits: list[EditSpec] = []
        for span in self.edited:
            if within := positions[bisect_left(positions, span.start) : bisect_left(positions, span.stop)]:
                edits += (replace(edit, kept_at=span.start) for edit in restricted(span.edits, within))
        return tuple(edits)

    @property
    def last_edits(self) -> tuple[EditSpec, ...]:
        """Those of the last token, evicted or not, from which the next is predicted."""
        return self.edits_at([self.length - 1])

    def find(self, given: Iterable[int]) -> tuple[int, ...]:
        """Positions that a caller has named, ascending and each once. All must be held."""
        held, found = set(self.positions), set()
        for position in given:
            if (absolute := position + self.length if position < 0 else position) not in held:
                why = "it was evicted" if 0 <= absolute < self.length else f"it ends at {self.length - 1}"
                raise RequestError(
                    f"The cache has no row at position {position}: {why}. See cache.positions."
                )
            found.add(absolute)
        return tuple(sorted(found))

    def _edited_up_to(self, end: int, edits: tuple[EditSpec, ...]) -> tuple[EditedSpan, ...]:
        """A loop that appends with the same edits makes one span. Each request has hooks of its own."""
        if not edits:
            return self.edited
        last = self.edited[-1] if self.edited else None
        if last and (last.stop, last.edits) == (self.length, edits) and not Probes(edits).has_hook:
            return (*self.edited[:-1], last._replace(stop=end))
        return (*self.edited, EditedSpan(self.length, end, edits))
