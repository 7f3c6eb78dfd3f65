"""The changes that made a held cache, from which new ranks can make it again. Pure."""

from bisect import bisect_left

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.llm.held_rows import pack_heads, unpack_heads
from exo_jupyter.protocol.llm.interventions import EditSpec, Probes
from exo_jupyter.protocol.wire import Message, Record, encode

MAX_HISTORY_BYTES = 2**27
_CHANGE_BYTES = 1024  # what each counts for at least, which bounds their number too


class Appended(Message, frozen=True):
    tokens: tuple[int, ...]
    edits: tuple[EditSpec, ...] = ()  # in rank 0's form


class Evicted(Message, frozen=True):
    positions: tuple[int, ...]  # ascending
    heads: Tensor | None = None  # a packed HeadMask of those that lose each; None for all
    left: int = 0  # rows, in the fullest head


class Rewound(Message, frozen=True):
    length: int


class Written(Message, frozen=True):
    layer: int
    tensors: dict[str, Tensor]  # as an engine reads and writes them


class Untraceable(Message, frozen=True):
    why: str  # completes "It cannot be made again, since ..."


Cut = Evicted | Rewound | Written  # what changes rows that are there
Change = Appended | Cut | Untraceable


class CacheHistory(Record, frozen=True):
    """A cache's changes. Those that amount to one become one, and what was rewound is forgotten."""

    changes: tuple[Change, ...] = ()  # an Untraceable stands alone
    length: int = 0
    nbytes: int = 0

    @property
    def why_untraceable(self) -> str:
        return next((change.why for change in self.changes[:1] if isinstance(change, Untraceable)), "")

    @property
    def most_rows(self) -> int:
        """The context that it takes to replay it."""
        length = rows = most = 0
        for change in self.changes:
            if isinstance(change, Appended):
                length, rows = length + len(change.tokens), rows + len(change.tokens)
            elif isinstance(change, Evicted):
                rows = min(rows, change.left)
            elif isinstance(change, Rewound):
                length, rows = change.length, min(rows, change.length)
            most = max(most, rows)
        return most

    def after(self, change: Change) -> "CacheHistory":
        if change == Rewound(0):
            return CacheHistory()
        if self.why_untraceable:
            return self
        if isinstance(change, Untraceable):
            return CacheHistory((change,))
        if isinstance(change, Appended) and Probes(change.edits).has_hook:
            return self.after(Untraceable("a Hook ran in it, and would have to run again"))
        kept, tail, length = self._folded(change)
        nbytes = self.nbytes - sum(map(_size, self.changes[kept:])) + sum(map(_size, tail))
        if nbytes > MAX_HISTORY_BYTES:
            return self.after(Untraceable(f"its changes take over {MAX_HISTORY_BYTES // 2**20} MiB"))
        return CacheHistory((*self.changes[:kept], *tail), length, nbytes)

    def _folded(self, change: Appended | Cut) -> tuple[int, list[Change], int]:
        """How many changes stay as they are, those that follow them, and the new length."""
        count = len(self.changes)
        match self.changes[-1:], change:
            case (Appended(earlier, ()),), Appended(later, ()):
                return count - 1, [Appended(earlier + later)], self.length + len(later)
            case _, Appended(tokens):
                return count, [change], self.length + len(tokens)
            case _, Rewound(length):
                return *self._rewound(length), length
            case _, Written(layer):
                while count and isinstance(self.changes[count - 1], Written):
                    count -= 1
                others = [each for each in self.changes[count:] if getattr(each, "layer", None) != layer]
                return count, [*others, change], self.length
        return count, [change], self.length

    def _rewound(self, length: int) -> tuple[int, list[Change]]:
        """No row depends on a later one, so the cache is as if the later tokens had never been added."""
        count, reached, evictions = len(self.changes), self.length, list[Change]()
        while reached > length:
            count -= 1
            match change := self.changes[count]:
                case Appended(tokens, edits):
                    reached -= len(tokens)
                    evictions += [Appended(tokens[: length - reached], edits)] if reached < length else []
                case Evicted():
                    evictions += _before(change, length)
                case Rewound():
                    return count, [Rewound(length), *reversed(evictions)]
                case _:  # its arrays have the later rows too
                    return count + 1, [Rewound(length), *reversed(evictions)]
        return count, evictions[::-1]


def _before(change: Evicted, length: int) -> list[Evicted]:
    count = bisect_left(change.positions, length)
    heads = pack_heads(unpack_heads(change.heads, count)) if count else None
    return [Evicted(change.positions[:count], heads, change.left)] if count else []


def _size(change: Change) -> int:
    if isinstance(change, Appended):  # a cache may be extended a token at a time, and has many
        return _CHANGE_BYTES + 8 * len(change.tokens) + len(encode(change.edits))
    return _CHANGE_BYTES + len(encode(change))
