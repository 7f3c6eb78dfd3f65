"""A chat, an inspector and the sidebar on one page, and what each of them ought to show."""

import time

from playwright.sync_api import Error

from tests.browser import sidebar
from tests.browser.chat_page import Chat
from tests.browser.inspector_page import InspectorPage
from tests.support.jupyter import Kernel

NAME = "walker"
_SETUP = """\
import copy
import exo_jupyter as exo

model = exo.get({!r})
chat = model.chat(temperature=1, max_tokens=4)

def truth(has_cache, has_chat_cache):
    return dict(
        messages=chat.messages,
        max_tokens=str(chat.options.get("max_tokens", "")),
        changes=chat._inner.revision,
        forks=sum(name.startswith("cache_fork") for name in globals()),
        positions=cache.positions if has_cache else None,
        chat_positions=copy.copy(chat).cache.positions if has_chat_cache and chat.replies else None,
    )
"""
_CACHE = 'cache = exo.get({!r}).prefill("Привет 東京, a b c d e f")\ncache'
_CARDS = "cards => cards.map(({dataset}) => [dataset.id, dataset.status])"
_MOST_SPELT = 350  # tokens, in the text under a map
_PATIENCE = 90  # seconds; it only guards against a hang


class Workbench:
    """
    The kernel and the server are asked directly, so the answers do not depend on the page's connection.

    Attributes:
        variant: The `cache_bits` of the model that the chat has. Another makes another model.
        cache_load: The id of the load that has the inspector's cache.
        longest_lie: For how many seconds at most a view was seen to differ while it said "current".
    """

    def __init__(self, lab, folder):
        self.lab, self.folder, self.variant, self.longest_lie = lab, folder, None, 0
        self.cache_load = self.load()["id"]
        self.notebook = f"workbench-{time.time_ns()}.ipynb"
        lab.write(self.notebook, _SETUP.format(NAME), "chat", _CACHE.format(NAME))
        self.sidebar = sidebar.opened(lab, self.notebook)
        self.card = sidebar.card_of(self.sidebar, NAME)
        self.chat, self.inspector = Chat(lab, 1), InspectorPage(lab.output(2))
        self.chat_inspector = InspectorPage(lab.output(1))
        self.kernel = Kernel(lab.server, self.notebook)

    def run_cells(self):
        self.lab.command("notebook:run-all-cells")

    def renew_cache(self):
        self.lab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 2")
        self.lab.command("notebook:run-cell")
        self.cache_load = self.model()["id"]

    def load(self, **options):
        options = {"ranks": 2, "restarts": 1, "cache_bits": self.variant, "replace": True} | options
        return sidebar.load(self.lab.server, self.folder, name=NAME, **options)

    def python(self, code):
        assert not (error := self.kernel.run(code).error), error

    def models(self):
        return self.lab.server.request("GET", "exo/api/models").json()["models"]

    def model(self):
        return next((each for each in self.models() if each["name"] == NAME), None)

    def truth(self):
        """Silently, since the end of a cell would make the widgets look again."""
        models = self.models()
        model = next((each for each in models if each["name"] == NAME and each["status"] == "ready"), None)
        can_chat = bool(model) and model["cache_bits"] == self.variant
        has_cache = bool(model) and model["id"] == self.cache_load
        return self.kernel.value(f"truth({has_cache}, {can_chat})", silent=True) | {
            "cards": [[each["id"], each["status"]] for each in models],
            "is_ready": bool(model),
            "can_chat": can_chat,
            "has_cache": has_cache,
        }

    def views(self):
        return {"chat": self.chat.root, "inspector": self.inspector.root, "sidebar": self.sidebar}

    def expected(self, truth):
        def said(role):
            return [each["content"].strip() for each in truth["messages"] if each["role"] == role]

        chat = {"system": said("system"), "questions": said("user"), "answers": said("assistant")}
        inspector = {"liveness": "current", "positions": truth["positions"], "can fork": True}
        wanted = {
            "chat": chat
            | {"liveness": "current" if truth["can_chat"] else "gone", "can send": truth["can_chat"]}
            | {"max_tokens": truth["max_tokens"], "failures": []},
            "inspector": (inspector if truth["has_cache"] else {"liveness": "gone", "can fork": False})
            | {"failures": []},
            "sidebar": {"liveness": "current", "cards": truth["cards"], "failures": []},
        }
        is_spelt_out = 0 < len(truth["chat_positions"] or ()) <= _MOST_SPELT
        if is_spelt_out and self.chat.button("Cache").get_attribute("aria-pressed") == "true":
            wanted["chat's inspector"] = {"liveness": "current", "positions": truth["chat_positions"]}
        return wanted

    def shown(self):
        def texts(locator):
            return [text.strip() for text in locator.all_text_contents()]

        def liveness(root):
            return next(iter(root.evaluate_all("all => all.map(each => each.dataset.liveness)")), None)

        chat, send = self.chat, self.chat.button("Send")
        return {
            "chat": {
                "system": texts(chat.root.locator(".exo-instruction:visible > div")),
                "questions": texts(chat.questions.locator(".exo-bubble")),
                "answers": texts(chat.texts),
                "max_tokens": chat.root.get_by_label("Max tokens", exact=True).input_value(),
                "can send": send.is_visible() and send.is_enabled(),
                "failures": texts(chat.failures),
                "liveness": liveness(chat.root),
            },
            "inspector": {
                "positions": self.inspector.positions,
                "can fork": self.inspector.can("Fork"),
                "failures": texts(self.inspector.failures),
                "liveness": liveness(self.inspector.root),
            },
            "chat's inspector": {
                "positions": self.chat_inspector.positions,
                "liveness": liveness(self.chat_inspector.root),
            },
            "sidebar": {
                "cards": self.sidebar.locator("article[data-id]").evaluate_all(_CARDS),
                "failures": texts(sidebar.failures(self.sidebar)),
                "liveness": liveness(self.sidebar),
            },
        }

    def settle(self):
        """Wait until the page equals the kernel's objects and the server, and return what they hold."""
        began, lying_since = time.monotonic(), {}
        while True:
            asked, truth = time.monotonic(), self.truth()
            try:
                wanted, shown = self.expected(truth), self.shown()
            except Error as error:
                raise AssertionError(f"A view is missing: {error}") from None
            wrong = {
                (view, fact): f"{shown[view][fact]!r}, not {value!r}"
                for view, facts in wanted.items()
                for fact, value in facts.items()
                if shown[view][fact] != value
            }
            is_changing = any(status in ("loading", "restarting") for _, status in truth["cards"])
            if not wrong and not is_changing and truth == self.truth():
                return truth
            lying = {view for view, _ in wrong if shown[view]["liveness"] == "current"}
            lying_since = {view: lying_since.get(view, time.monotonic()) for view in lying}
            self.longest_lie = max([self.longest_lie, *(asked - since for since in lying_since.values())])
            assert time.monotonic() - began < _PATIENCE, wrong
