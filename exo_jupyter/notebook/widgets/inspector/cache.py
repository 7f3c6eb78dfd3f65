"""The inspector of a KVCache."""

import contextlib
import dataclasses
import threading
from functools import partial
from typing import Any

import msgspec
import traitlets

from exo_jupyter.client.facade import inner
from exo_jupyter.client.ipython import running_shell
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.notebook.widgets.inspector.actions import (
    CacheAction,
    NoRoomToUndo,
    Outcome,
    UndoableEditor,
    version_of,
)
from exo_jupyter.notebook.widgets.inspector.base import Inspector, Standing
from exo_jupyter.notebook.widgets.inspector.listing import Variables
from exo_jupyter.notebook.widgets.inspector.pictures import pictured_cache
from exo_jupyter.notebook.widgets.inspector.readings import CacheMeter, Focus, Reading, Wish, head_group
from exo_jupyter.notebook.widgets.live_widget import Json, Perform
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.messages.client import Availability

_WENT_WITH_MODEL = (
    "This cache went with the model {!r}, which has been unloaded or replaced, or has failed. "
    "Once a model is loaded, run the cell that made the cache again."
)
_MEASURING = {"keys": "Measuring key norms", "values": "Measuring value norms"}


class CacheInspector(Inspector[KVCache]):
    """The widget that shows a cache as a heat map of layers by tokens, and follows its changes."""

    frame = traitlets.Dict().tag(sync=True)
    wanted = traitlets.Dict().tag(sync=True)  # the focus that was asked for; the frame has its own
    growth = traitlets.Unicode().tag(sync=True)  # "generating", "paused" or ""
    outdated = traitlets.Bool().tag(sync=True)  # the frame is of the cache as it no longer is
    outcome = traitlets.Dict().tag(sync=True)  # of the last action, until something else changes the cache
    undo = traitlets.Dict().tag(sync=True)
    origin = traitlets.Unicode().tag(sync=True)  # for a conversation's cache: "copy", or "changed copy"

    def __init__(self, cache: KVCache, namespace: dict[str, Any]) -> None:
        self._variables = Variables(namespace)
        self._editor, self._meter, self._wish = UndoableEditor(self._variables), CacheMeter(), Wish()
        self._outcome: Outcome | None = None
        self._actor: int | None = None  # the thread whose changes are this inspector's own
        self._changes = self._changes_shown = 0
        self._wish_shown = self._wish
        self._is_away = False  # the model is, for now
        self._shown: Reading | None = self._meter.read(cache, Focus())
        self._pictured: Reading | None = None
        self._load = self._shown.model.id  # which holds the cache
        self._group = head_group(cache)
        super().__init__(
            cache,
            kind="cache",
            frame=_frame(cache, self._shown),
            wanted=msgspec.to_builtins(Focus()),
            undo=self._editor.undoable(),
            origin=_origin(cache, self._shown),
        )
        self._picture(self._shown)
        inner(cache).watchers.append(self._on_change)
        self.follow(inner(cache).model)
        if shell := running_shell():
            shell.events.register("post_run_cell", self._after_cell)
        if inner(cache).is_growing or inner(cache).examine() != self._shown.state:
            self._on_change()

    def turn_to(self, cache: KVCache) -> None:
        """Show another cache, with the measure, the head and the zoom that the user has chosen."""
        load, group = inner(cache).model.info().id, head_group(cache)
        with self._lock:
            if not self.comm or cache is self._hold.get():
                return
            self._unwatch()
            self._replace(cache)
            inner(cache).watchers.append(self._on_change)
            self._meter, self._load, self._group = CacheMeter(), load, group
            self._ended = self._lost = ""
            self._on_change()
        self.follow(inner(cache).model)
        self._worker.hurry()

    def close(self) -> None:
        if self.comm:  # the garbage collector also closes one that could not be made
            self._unwatch()
            if shell := running_shell():
                with contextlib.suppress(ValueError):  # two threads may close it
                    shell.events.unregister("post_run_cell", self._after_cell)
        super().close()

    def _unwatch(self) -> None:
        if (cache := self._hold.get()) is not None:
            with contextlib.suppress(ValueError):
                inner(cache).watchers.remove(self._on_change)

    def _on_change(self) -> None:
        with self._lock:
            self._changes += 1
            if self._actor != threading.get_ident():
                self._outcome = None
            self._report()
        if self._hold.is_watched:
            self._worker.outdate()

    def _on_availability(self, now: Availability) -> None:
        with self._lock:
            was_away, self._is_away = self._is_away, now.state != "current"
            if now.load_id != self._load and (cache := self._hold.get()) is not None:
                self._ended = _WENT_WITH_MODEL.format(inner(cache).model.known.name)
            elif was_away and not self._is_away:
                self._ended = ""  # news of an earlier load may have come after `turn_to`
                self._changes += 1  # it is built again, perhaps on other ranks, or else it is lost
            else:
                return
            self._report()
        self._worker.hurry()

    def _after_cell(self, result: object) -> None:
        if self._outcome:
            self._show_outcome()
        if (self.outdated or self._lost) and self._hold.is_watched:
            self._worker.hurry()

    def _on_action(self, action: Json, perform: Perform) -> None:
        if action["type"] == "focus":
            perform(partial(self._refocus, action["change"]))
        else:
            self._worker.submit(partial(perform, partial(self._act, action)))

    def _refocus(self, change: Json) -> None:
        with self._lock:
            self._wish = self._wish.changed(change, self._group)
            self._report()
        self._worker.hurry()

    def _act(self, action: Json) -> str | None:
        """Returns a question, if there is one to ask first."""
        if (cache := self._hold.get()) is None or self._ended:
            raise RequestError(self._standing()[1])
        self._actor = threading.get_ident()
        try:
            if action["type"] == "release":
                self._editor.release(action["seen"])
            elif action["type"] == "name" and (outcome := self._outcome):
                shown = outcome.shown | {"named": self._variables.ensure(cache)}
                self._outcome = dataclasses.replace(outcome, shown=shown)
            elif action["type"] == "act":
                self._outcome = self._editor.apply(cache, msgspec.convert(action, CacheAction))
        except NoRoomToUndo as error:
            return str(error)
        finally:
            self._actor = None
            self.undo = self._editor.undoable()
            self._show_outcome()
        return None

    def _refresh(self, subject: KVCache) -> None:
        with self._lock:
            meter, wish, changes = self._meter, self._wish, self._changes
            if subject is not self._hold.get():
                return  # `turn_to` has asked for another refresh
        if inner(subject).is_growing:
            self._worker.outdate()
        # Attention would wait for the generation's end, and make every other look at the cache wait too.
        focus = (wish.without_attention() if self._growth() else wish).focus(self._group)
        if not (reading := _read(meter, subject, focus)):
            return
        version = version_of(subject, reading.state)
        is_shown = reading.is_like(self._shown) and version == self.frame.get("version")
        frame = None if is_shown else _frame(subject, reading)
        self._editor.notice(version)
        with self._lock:
            if reading.focus.query != focus.query and wish == self._wish:  # that token has gone
                self._wish = wish.changed({"query": None}, self._group)
                self._worker.hurry()
                return
            if frame:
                self._shown, self.frame = reading, frame
            if self._outcome and self._outcome.version != version:
                self._outcome = None
            self._changes_shown, self._wish_shown, self._lost = changes, wish, ""
            self.origin = _origin(subject, reading)
            self.undo = self._editor.undoable()
            self._report()
        # Without a browser, each output keeps the cache as it was when it was displayed.
        if self._was_seen and not self._growth() and not reading.is_like(self._pictured):
            self._picture(reading)

    def _growth(self) -> str:
        if (cache := self._hold.get()) is None or not inner(cache).is_growing:
            return ""
        return "paused" if inner(cache).is_paused else "generating"

    def _standing(self) -> Standing:
        if (standing := super()._standing())[0] == "gone":
            return standing
        if self.growth == "generating":
            return "updating", "Following the reply"
        if self._changes != self._changes_shown or self._wish != self._wish_shown:
            return "updating", _MEASURING.get(self._wish.focus(1).measured, "Measuring attention")
        return standing

    def _report(self) -> None:
        with self._lock:
            if is_gone := self._standing()[0] == "gone":
                self._outcome = None
            self.wanted = msgspec.to_builtins(self._wish.focus(self._group))
            growth = "" if is_gone else self._growth()
            if self.growth and growth not in (self.growth, "generating") and not is_gone:
                self._changes += 1  # the reply's last tokens are yet to be shown
                self._worker.hurry()
            self.growth = growth
            self.outdated = self._is_outdated()
            if not self._outcome:
                self.outcome = {}
            super()._report()

    def _is_outdated(self) -> bool:
        """Not while a reply is being followed, when the frame is only shorter than the cache."""
        return self._changes != self._changes_shown and self.growth != "generating"

    def _show_outcome(self) -> None:
        with self._lock:
            outcome, cache = self._outcome, self._hold.get()
            if outcome and cache is not None:
                code = self._variables.code(outcome.template, cache)
                is_nameless = not self._variables.code("{cache}", cache)
                self.outcome = outcome.shown | {"code": code, "is_nameless": is_nameless}
            else:
                self.outcome = {}

    def _picture(self, reading: Reading) -> None:
        self._pictured = reading
        self.keep(pictured_cache(reading))

    def _released(self) -> None:
        self._editor.forget()
        with self._lock:
            self._meter.clear()
            self.undo = self._editor.undoable()
            if not self._hold.is_watched:
                self._shown, self._pictured, self.frame = None, None, {}
                self._changes += 1
                self._report()

    def _on_loss(self) -> None:
        self._editor.forget()
        self.undo = self._editor.undoable()


def _read(meter: CacheMeter, cache: KVCache, focus: Focus) -> Reading | None:
    """None if `copy_from` has freed the rows meanwhile, which is no loss: it asks for another refresh."""
    key = inner(cache).key
    try:
        reading = meter.read(cache, focus)
    except RequestError:
        if inner(cache).key == key:
            raise
    return reading if inner(cache).key == key else None


def _frame(cache: KVCache, reading: Reading) -> Json:
    return reading.frame() | {"version": version_of(cache, reading.state)}


def _origin(cache: KVCache, reading: Reading) -> str:
    if (copied := inner(cache).copied_at) is None:
        return ""
    return "copy" if copied == reading.state.revision else "changed copy"
