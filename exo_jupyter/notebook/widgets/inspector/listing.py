"""The Python that repeats an inspector's action, in the notebook's own variables.

It can be run at once, again, or in a cell of its own after the one that makes the cache. So it gives absolute
positions, and it is written anew after each cell, which may have given a variable another value.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from exo_jupyter.client.facade import inner
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.display.views.internals import runs_in
from exo_jupyter.notebook.variables import is_name

_MOST_ITEMS = 100  # of each list or dict that are searched
_FROM_CHAT = "# On a copy of a chat's cache\n"


class Variables:
    """Finds what a notebook calls a cache, and gives a name to one that has none."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._earlier: tuple[str, weakref.ref[KVCache]] | None = None

    def code(self, template: str, cache: KVCache) -> str:
        """`template` with its {cache} and {earlier}, or "" unless variables hold those now."""
        name, earlier = self._expression(cache), self.earlier
        if not name or ("{earlier}" in template and not earlier):
            return ""
        return (_FROM_CHAT * _is_copy(cache) + template).format(cache=name, earlier=earlier)

    def ensure(self, cache: KVCache) -> str:
        """Put `cache` in a new variable if none holds it. Returns that one's name, or else ""."""
        if self._expression(cache):
            return ""
        return self._bind(_stem(cache), cache)

    def add_fork(self, cache: KVCache, fork: KVCache) -> str:
        return self._bind(self._derived(cache, "fork"), fork)

    @property
    def earlier(self) -> str:
        """The variable with the copy that the last undo went back to, if it still has that."""
        name, copy = self._earlier or ("", lambda: None)
        return name if (held := copy()) is not None and self._namespace.get(name) is held else ""

    def set_earlier(self, cache: KVCache, copy: KVCache) -> None:
        """One variable serves every undo, or each would keep a cache on the ranks.

        Once the user changes that cache it is theirs: it stays, and no code names it as the earlier one.
        """

        def disown() -> None:
            if self._earlier is earlier:
                self._earlier = None

        self.drop_earlier()
        self._earlier = earlier = self._bind(self._derived(cache, "before"), copy), weakref.ref(copy)
        inner(copy).watchers.append(disown)

    def drop_earlier(self) -> None:
        if name := self.earlier:
            self._namespace.pop(name, None)
        self._earlier = None

    def _expression(self, cache: KVCache) -> str:
        """Not `Out[3]` or `chat.cache`, which come to mean another cache without any cell's being run."""
        named = [
            (name, value)
            for name, value in dict(self._namespace).items()
            if is_name(name) and name[0] != "_" and name != "Out"
        ]
        plain = (name for name, value in named if value is cache)
        nested = (f"{name}[{key!r}]" for name, value in named for key, each in _items(value) if each is cache)
        return next(itertools.chain(plain, nested), "")

    def _derived(self, cache: KVCache, suffix: str) -> str:
        name = self._expression(cache)
        return f"{name if is_name(name) else _stem(cache)}_{suffix}"

    def _bind(self, stem: str, cache: KVCache) -> str:
        names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
        self._namespace[name := next(each for each in names if each not in self._namespace)] = cache
        return name


def evicting(positions: Sequence[int]) -> str:
    """`positions` ascend. The long runs among them are written as ranges."""
    runs = runs_in(positions)
    parts = [f"*range({run[0]}, {run[-1] + 1})" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    listed = parts[0][1:] if len(parts) == 1 and parts[0][0] == "*" else f"[{', '.join(parts)}]"
    return f"{{cache}}.evict({listed}, missing_ok=True)"


def rewinding(end: int) -> str:
    return f"{{cache}}.rewind_to({end})"


def forking(variable: str, end: int | None) -> str:
    return f"{variable} = {{cache}}.fork()" + f"\n{variable}.rewind_to({end})" * (end is not None)


def undoing() -> str:
    return "# Ahead of the change:\n# {earlier} = {cache}.fork()\n{cache}.copy_from({earlier})"


def _stem(cache: KVCache) -> str:
    return "chat_cache" if _is_copy(cache) else "cache"


def _is_copy(cache: KVCache) -> bool:
    return inner(cache).copied_at is not None


def _items(value: object) -> list[tuple[object, object]]:
    """Only of the plain containers, whose items can be read without running the user's code."""
    if type(value) is dict:
        items = list(itertools.islice(value.items(), _MOST_ITEMS))
        return [(key, each) for key, each in items if type(key) in (str, int)]
    return list(enumerate(value[:_MOST_ITEMS])) if type(value) is list or type(value) is tuple else []
