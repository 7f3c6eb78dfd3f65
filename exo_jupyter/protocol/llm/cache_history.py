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
        """A context that is enough to replay it."""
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

    def after(self, *news: Change) -> "CacheHistory":
        changes, length, nbytes, why = list(self.changes), self.length, self.nbytes, self.why_untraceable
        for change in news:
            if change == Rewound(0):
                changes, length, nbytes, why = [], 0, 0, ""
            elif isinstance(change, Untraceable):
                why = why or change.why
            elif isinstance(change, Appended) and Probes(change.edits).has_hook:
                why = why or "a Hook ran in it, and would have to run again"
            elif not why:
                kept, tail, length = _folded(changes, length, change)
                nbytes += sum(map(_size, tail)) - sum(map(_size, changes[kept:]))
                changes[kept:] = tail
                why = f"its changes take over {MAX_HISTORY_BYTES // 2**20} MiB" * (nbytes > MAX_HISTORY_BYTES)
        return CacheHistory((Untraceable(why),)) if why else CacheHistory(tuple(changes), length, nbytes)


def _folded(changes: list[Change], length: int, change: Appended | Cut) -> tuple[int, list[Change], int]:
    """With one more change: how many stay as they are, those that follow them, and the new length."""
    count = len(changes)
    match changes[-1:], change:
        case (Appended(earlier, ()),), Appended(later, ()):
            return count - 1, [Appended(earlier + later)], length + len(later)
        case _, Appended(tokens):
            return count, [change], length + len(tokens)
        case _, Rewound(shorter):
            return *_rewound(changes, length, shorter), shorter
        case _, Written(layer):
            while count and isinstance(changes[count - 1], Written):
                count -= 1
            others = [each for each in changes[count:] if isinstance(each, Written) and each.layer != layer]
            return count, [*others, change], length
    return count, [change], length


def _rewound(changes: list[Change], reached: int, length: int) -> tuple[int, list[Change]]:
    """No row depends on a later one, so the cache is as if the later tokens had never been added."""
    count, rest = len(changes), list[Change]()  # the last first
    while reached > length:
        count -= 1
        match change := changes[count]:
            case Appended(tokens, edits):
                reached -= len(tokens)
                rest += [Appended(tokens[: length - reached], edits)] if reached < length else []
            case Evicted():
                rest += _before(change, length)
            case Rewound():
                return count, [Rewound(length), *reversed(rest)]
            case _:  # what was written has the later rows too
                return count + 1, [Rewound(length), *reversed(rest)]
    return count, rest[::-1]


def _before(change: Evicted, length: int) -> list[Evicted]:
    count = bisect_left(change.positions, length)
    heads = pack_heads(unpack_heads(change.heads, count)) if count else None
    return [Evicted(change.positions[:count], heads, change.left)] if count else []


def _size(change: Change) -> int:
    if isinstance(change, Appended):  # a cache may be extended a token at a time, and has many
        return _CHANGE_BYTES + 8 * len(change.tokens) + len(encode(change.edits))
    return _CHANGE_BYTES + len(encode(change))
