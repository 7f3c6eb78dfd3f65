"""The Python that repeats an action, in the notebook's own names."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.notebook.variables import is_name


def expression_for(cache: KVCache, namespace: Mapping[str, Any]) -> str | None:
    named = {name: value for name, value in dict(namespace).items() if is_name(name) and name[0] != "_"}
    found = [name for name, value in named.items() if value is cache]
    for name, value in named.items():
        if isinstance(value, Chat) and value._snapshot and value._snapshot.cache is cache:
            found.append(f"{name}.cache")
        elif type(value) in (list, tuple):
            found += [f"{name}[{index}]" for index, each in enumerate(value[:100]) if each is cache]
    if isinstance(outputs := named.get("Out"), dict):
        found += [f"Out[{number}]" for number, value in dict(outputs).items() if value is cache]
    return next(iter(found), None)


def unused_name(stem: str, namespace: Mapping[str, Any]) -> str:
    names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in namespace)


def spelt_positions(positions: Sequence[int]) -> str:
    """`positions` ascend."""
    groups = itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
    runs = [[position for _, position in run] for _, run in groups]
    parts = [f"*range({run[0]}, {run[-1] + 1})" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    return parts[0][1:] if len(parts) == 1 and parts[0][0] == "*" else f"[{', '.join(parts)}]"
