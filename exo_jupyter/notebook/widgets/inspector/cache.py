"""The inspector of a KVCache."""

import contextlib
import dataclasses
from functools import partial
from typing import Any

import msgspec
import traitlets

from exo_jupyter.client.facade import inner
from exo_jupyter.client.kv_cache.cache import CacheLayer, KVCache
from exo_jupyter.notebook.widgets.inspector.actions import CacheAction, NoRoomToUndo, UndoableEditor
from exo_jupyter.notebook.widgets.inspector.base import Inspector
from exo_jupyter.notebook.widgets.inspector.pictures import pictured_cache
from exo_jupyter.notebook.widgets.inspector.readings import CacheMeter, Focus, Reading
from exo_jupyter.protocol.errors import ExoError

_DOING = {"evict": "Evicting", "rewind": "Rewinding", "fork": "Forking", "undo": "Undoing"}


class CacheInspector(Inspector[KVCache]):
    """The widget that shows a cache as a heat map of layers by tokens, and follows its changes."""

    layers = traitlets.List[dict[str, Any]]().tag(sync=True)
    frame = traitlets.Dict().tag(sync=True)
    growing = traitlets.Bool().tag(sync=True)
    outcome = traitlets.Dict().tag(sync=True)  # of the last action
    undo = traitlets.Dict().tag(sync=True)

    def __init__(self, cache: KVCache, namespace: dict[str, Any]) -> None:
        self._layers, self._focus, self._reader = cache.layers, Focus(), CacheMeter()
        self._editor = UndoableEditor(namespace)
        self._shown: Reading | None = self._reader.read(cache, self._focus)
        self._pictured: Reading | None = None
        self._is_led = False  # someone else is extending the cache
        layers = list(map(dataclasses.asdict, self._layers))
        undo = self._editor.undoable()
        super().__init__(cache, kind="cache", layers=layers, frame=self._shown.frame(), undo=undo)
        self._picture(self._shown)
        inner(cache).watchers.append(self._on_change)
        if inner(cache).is_growing or inner(cache).examine() != self._shown.state:
            self._on_change()

    def turn_to(self, cache: KVCache, is_growing: bool = False) -> None:
        """Show another cache, with the measure, the head and the zoom that the user has chosen."""
        if cache is not self._hold.get():
            self._worker.submit(partial(self._turn_to, cache, cache.layers, is_growing))

    def close(self) -> None:
        if self.comm:  # the garbage collector also closes one that could not be made
            self._unwatch()
        super().close()

    def _turn_to(self, cache: KVCache, layers: list[CacheLayer], is_growing: bool) -> None:
        if not self.comm:
            return
        self._unwatch()
        self._replace(cache)
        inner(cache).watchers.append(self._on_change)
        self._editor.forget()
        self._layers, self._is_led, self._reader, self._shown = layers, is_growing, CacheMeter(), None
        self.outcome = {}

    def _unwatch(self) -> None:
        if (cache := self._hold.get()) is not None:
            with contextlib.suppress(ValueError):
                inner(cache).watchers.remove(self._on_change)

    def _on_change(self) -> None:
        if self._hold.is_watched:
            self._worker.outdate()

    def _request(self, message: dict[str, Any]) -> None:
        if message["type"] == "focus":
            self._focus = msgspec.convert(message, Focus)
            self._worker.submit(lambda: None)
        elif message["type"] == "act":
            self._worker.submit(partial(self._act, msgspec.convert(message, CacheAction)))
        elif message["type"] == "forget":
            self._worker.submit(self._editor.forget)

    def _act(self, action: CacheAction) -> None:
        if (cache := self._hold.get()) is None:
            return
        self.working = _DOING[action.name]
        try:
            self.outcome = self._editor.apply(cache, action) | {"number": self.heard}
        except ExoError as error:
            retry = msgspec.to_builtins(action) if isinstance(error, NoRoomToUndo) else None
            self.outcome = {"refusal": str(error), "retry": retry, "number": self.heard}

    def _refresh(self, subject: KVCache) -> None:
        growing, wanted = (is_streaming := inner(subject).is_growing) or self._is_led, self._focus
        if is_streaming:
            self._worker.outdate()
        # Attention would wait for the generation's end, and make every other look at the cache wait too.
        focus = Focus() if growing and wanted.measured == "attention" else wanted
        if focus.measured == "attention":
            self.working = "Measuring attention"
        reading = self._reader.read(subject, focus)
        if focus == wanted == self._focus:
            self._focus = reading.focus
        self._editor.notice(reading.state)
        self.growing = growing  # first, since it tells a view whether the frame's focus is the chosen one
        if not reading.is_like(self._shown):
            self.layers = list(map(dataclasses.asdict, self._layers))
            self._shown, self.frame = reading, reading.frame()
        self.undo = self._editor.undoable()
        # Without a browser, each output keeps the cache as it was when it was displayed.
        if self._was_seen and not growing and not reading.is_like(self._pictured):
            self._picture(reading)

    def _picture(self, reading: Reading) -> None:
        self._pictured = reading
        self.keep(pictured_cache(reading, self._layers))

    def _released(self) -> None:
        self._editor.forget()
        self._reader, self.undo = CacheMeter(), self._editor.undoable()
        if not self._hold.is_watched:
            self._shown, self._pictured, self.frame = None, None, {}

    def _lost(self, why: str) -> None:
        self._editor.forget()
        self.gone, self.growing, self.undo = why, False, self._editor.undoable()
