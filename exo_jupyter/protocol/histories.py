"""How a held cache came to be, so that ranks which have lost it can make it again."""

import secrets

from exo_jupyter.protocol.probes import Edit, Probes
from exo_jupyter.protocol.wire import Message

MAX_CHANGES = 10_000


class Appended(Message, frozen=True):
    tokens: tuple[int, ...]
    edits: tuple[Edit, ...] = ()  # in rank 0's form


class Evicted(Message, frozen=True):
    positions: tuple[int, ...]


class Rewound(Message, frozen=True):
    length: int


class Untraceable(Message, frozen=True):
    why: str  # completes "It cannot be made again, since ..."


Change = Appended | Evicted | Rewound | Untraceable
History = tuple[Change, ...]  # an Untraceable stands alone


def new_revision() -> int:
    """Names one state of a cache. It is random, so that no later rank repeats it, and fits in JavaScript."""
    return secrets.randbits(53)


def extended(history: History, change: Change) -> History:
    """Changes that amount to one become one, so that a loop of them keeps the history short."""
    match history[-1:], change:
        case _, Rewound(0):
            return ()
        case (Untraceable(),), _:
            return history
        case _, Untraceable():
            return (change,)
        case _, Appended(_, edits) if Probes(edits).has_hook:
            return (Untraceable("a Hook ran in it, and would have to run again"),)
        case (Appended(earlier, ()),), Appended(later, ()):
            return (*history[:-1], Appended(earlier + later))
        case (Appended(tokens, ()),), Rewound(length) if len(history) == 1:
            return (Appended(tokens[:length]),)
    if len(history) >= MAX_CHANGES:
        return (Untraceable(f"it has been changed over {MAX_CHANGES:,} times"),)
    return (*history, change)
