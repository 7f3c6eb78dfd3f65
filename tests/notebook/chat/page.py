"""Follows a chat widget as the browser does, and sends it what a page would."""

import json
import uuid

from exo_jupyter.client.facade import inner
from exo_jupyter.notebook.widgets.chat.widget import ChatWidget
from tests.support.processes import eventually


class RefusedError(Exception):
    pass


class Page(ChatWidget):
    def __init__(self, chat):
        self.chat, self.deltas, self.answers, self.texts = chat, [], {}, []
        self.state = None
        super().__init__(chat)
        self._handle_custom_msg({"link": "hello"}, [])

    def send_whole(self, state):
        self.state = json.loads(state)

    def send_delta(self, text):
        if not self.state:
            return
        self.deltas.append(delta := json.loads(text))
        assert delta["number"] == self.state["number"] + 1
        assert delta["keep"] > self.state["first"] or not self.state["first"]
        entries = self.state["entries"][: delta["keep"] - self.state["first"]]
        if patch := delta.get("patch"):
            last = entries[-1]
            appended = {name: last[name] + more for name, more in patch["append"].items()}
            spliced = {name: last[name][:start] + items for name, (start, items) in patch["splice"].items()}
            entries[-1] = last | patch["set"] | appended | spliced
        status = self.state["status"] | delta["status"]
        self.state |= {"number": delta["number"], "entries": entries + delta["add"], "status": status}
        self.texts += [each["text"] for each in self.state["entries"][-1:]]

    def send(self, content, buffers=None):
        if content["link"] == "done":
            self.answers[content["id"]] = content

    @property
    def status(self):
        return self.state["status"]

    @property
    def copy(self):
        return "\n".join(filter(None, (self.saved(at)["text/plain"] for at in range(self.copy_outputs))))

    @property
    def failures(self):
        return [each["message"] for each in self._failures]

    def call(self, kind, **details):
        call, action = uuid.uuid4().hex, {"kind": kind, "revision": self.status["revision"], **details}
        self._handle_custom_msg({"link": "call", "id": call, "title": "", "action": action}, [])
        eventually(lambda: call in self.answers)
        if "error" in (answer := self.answers[call]):
            raise RefusedError(answer["error"])
        return answer["value"]

    def settled(self):
        """The entries, once the page shows the chat at rest."""
        eventually(lambda: self.feed.publish() == "idle")
        assert self.status["revision"] == inner(self.chat).revision
        return self.state["entries"]
