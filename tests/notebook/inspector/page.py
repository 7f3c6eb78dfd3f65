"""Sends an inspector what its page would."""

import threading
import uuid

import numpy as np

from exo_jupyter.notebook.widgets.inspector.cache import CacheInspector
from tests.support.processes import eventually


def is_idle():
    return not any(thread.name == "exo-inspector" for thread in threading.enumerate())


class Page:
    opened = []  # noqa: RUF012

    def __init__(self, widget):
        self.widget = widget
        self.opened.append(widget)
        self.send("hello")

    def send(self, kind):
        self.widget._handle_custom_msg({"link": kind}, [])
        eventually(is_idle)

    def call(self, kind, *, settle=True, **details):
        """Returns the answer's "value" or "error". With `settle`, only once the inspector is at rest."""
        call, action = uuid.uuid4().hex, {"type": kind, **details}
        self.widget._handle_custom_msg({"link": "call", "id": call, "title": kind, "action": action}, [])
        eventually(lambda: self.widget._answers[call] and (is_idle() or not settle))
        return self.widget._answers[call]

    def focus(self, **change):
        self.call("focus", change=change)

    def act(self, name, *positions, **details):
        """The outcome, or else the "error", or the "value" that is a question."""
        action = {"name": name, "positions": positions, "seen": self.frame["version"]} | details
        answer = self.call("act", **action)
        return answer if answer.get("error") or answer.get("value") else self.widget.outcome

    @property
    def state(self):
        return self.widget._subject["state"]

    @property
    def note(self):
        return self.widget._subject["note"]

    @property
    def frame(self):
        return self.widget.frame

    @property
    def positions(self):
        return np.frombuffer(self.frame["positions"], "<i4").tolist()

    @property
    def values(self):
        return np.frombuffer(self.frame["values"], "<f4").reshape(len(self.frame["layers"]), -1)

    @property
    def lacking(self):
        return np.frombuffer(self.frame["lacking"], "<u2").reshape(self.values.shape)


def inspect(cache, namespace=None):
    return Page(CacheInspector(cache, {} if namespace is None else namespace))
