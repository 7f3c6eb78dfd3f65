"""Which tokens a held cache has run, with which edits, and which rows it still holds. Pure."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.cache_history import Appended, Change, Evicted, Rewound, Written
from exo_jupyter.protocol.llm.held_rows import HeldRows, unpack_heads
from exo_jupyter.protocol.llm.interventions import EditSpec, Probes
from exo_jupyter.protocol.llm.kv_cache import UNKNOWN_TOKEN, new_revision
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
    rows: HeldRows = field(default_factory=HeldRows)
    plain: int = 0  # this many of the first rows are all there, and are as a cold run would make them
    edited: tuple[EditedSpan, ...] = ()  # ascending
    revision: int = field(default_factory=new_revision)

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def positions(self) -> tuple[int, ...]:
        """Of the rows that some head holds."""
        return tuple(self.rows.positions(self.length).tolist())

    @property
    def fullest(self) -> int:
        return self.rows.fullest(self.length)

    @property
    def held_tokens(self) -> tuple[int, ...]:
        return (*map(self.tokens.__getitem__, self.rows.kept.tolist()), *self.tokens[self.rows.unbroken :])

    @property
    def ends_evicted(self) -> bool:
        return not self.length or self.rows.before(self.length) == self.rows.before(self.length - 1)

    @property
    def without_evicted(self) -> tuple[int, ...]:
        """`tokens`, as a file has them."""
        held = set(self.positions)
        return tuple(token if at in held else UNKNOWN_TOKEN for at, token in enumerate(self.tokens))

    @property
    def prompt(self) -> tuple[int, ...]:
        """`tokens`, for the tokenizer: a known one stands in for each unknown one."""
        if UNKNOWN_TOKEN not in self.tokens:
            return self.tokens
        known = next((token for token in self.tokens if token != UNKNOWN_TOKEN), 0)
        return tuple(known if token == UNKNOWN_TOKEN else token for token in self.tokens)

    @property
    def flaw(self) -> str:
        """Why a prefill of its tokens would not give these rows, as a clause. Empty if it would."""
        if self.plain == self.length:
            return ""
        if self.rows.unbroken:
            return "it went on from a cache that had rows evicted"
        if any(span.edits for span in self.edited):
            return "it went on from a cache whose rows were made with edits"
        return (
            "it went on from a cache whose rows were written, restored from a file, or made after an eviction"
        )

    def after(self, change: Change) -> "CacheContents":
        match change:
            case Appended(tokens, edits):
                end = self.length + len(tokens)
                plain = end if self.plain == self.length and not edits else self.plain
                return CacheContents(self.tokens + tokens, self.rows, plain, self._edited_up_to(end, edits))
            case Evicted(positions, heads):
                rows = self.rows.without(positions, unpack_heads(heads, len(positions)), self.length)
                return CacheContents(self.tokens, rows, min(self.plain, positions[0]), self.edited)
            case Written():
                return CacheContents(self.tokens, self.rows, 0, self.edited)
            case Rewound(length):
                spans = (span for span in self.edited if span.start < length)
                edited = tuple(span._replace(stop=min(span.stop, length)) for span in spans)
                return CacheContents(
                    self.tokens[:length], self.rows.cut(length), min(self.plain, length), edited
                )
        return self

    def edits_at(self, positions: Sequence[int]) -> tuple[EditSpec, ...]:
        """The edits that the tokens at these ascending positions ran with. A reread must apply them again."""
        edits: list[EditSpec] = []
        for span in self.edited:
            if within := positions[bisect_left(positions, span.start) : bisect_left(positions, span.stop)]:
                ours = restricted(span.edits, within)
                edits += (
                    replace(edit, kept_at=span.start) if edit.kept_at is None else edit for edit in ours
                )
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
