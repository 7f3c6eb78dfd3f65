"""Sends an inspector what its page would."""

import threading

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

    def send(self, kind, **details):
        self.widget._handle_custom_msg({"type": kind, **details}, [])
        eventually(is_idle)

    def act(self, name, *positions, **details):
        self.send(
            "act", **{"name": name, "positions": positions, "revision": self.frame["revision"]} | details
        )
        return self.widget.outcome

    @property
    def frame(self):
        return self.widget.frame

    @property
    def values(self):
        return np.frombuffer(self.frame["values"], "<f4").reshape(len(self.widget.layers), -1)

    @property
    def lacking(self):
        return np.frombuffer(self.frame["lacking"], "<u2").reshape(self.values.shape)


def inspect(cache, namespace=None):
    return Page(CacheInspector(cache, {} if namespace is None else namespace))
