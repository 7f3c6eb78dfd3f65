"""Tells what has changed in a chat's page. widgets/chat/state.ts applies the changes."""

import operator
from collections.abc import Sequence
from itertools import compress, count

from exo_jupyter.notebook.widgets.live_widget import Json


def shared_start(old: Sequence[object], new: Sequence[object], by_value: bool = False) -> int:
    """How many first items are the same objects, or equal ones. It has no loop in Python, so is quick."""
    differs = map(operator.ne if by_value else operator.is_not, old, new)
    return next(compress(count(), differs), min(len(old), len(new)))


def changed(was: Json, now: Json) -> Json:
    return {name: value for name, value in now.items() if was[name] != value}


def patch(was: Json, now: Json) -> Json:
    """Texts to `append` to, lists to `splice` from an index on, and other values to `set`."""
    found: Json = {"append": {}, "splice": {}, "set": {}}
    for name, value in changed(was, now).items():
        if isinstance(value, list):
            start = shared_start(was[name], value, by_value=True)
            found["splice"][name] = [start, value[start:]]
        elif isinstance(value, str) and was[name] and value.startswith(was[name]):
            found["append"][name] = value[len(was[name]) :]
        else:
            found["set"][name] = value
    return found
