"""What the chat widget sends to its page, and does for it."""

import json

import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.notebook.widgets.chat import actions
from exo_jupyter.notebook.widgets.chat.feed import ChatFeed
from tests.support.processes import eventually
from tests.support.talker import write_talker

pytestmark = pytest.mark.ranks_in_threads


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with exo.load(write_talker(tmp_path_factory.mktemp("feed") / "talker"), ranks=2) as model:
        yield model


class Page:
    """Follows a chat as the browser does."""

    def __init__(self, chat):
        self.texts, self.deltas = [], []
        feed = ChatFeed(chat, self, lambda: None)
        inner(chat).watchers.append(feed.wake)
        feed.greet_page()

    def send_whole(self, state):
        self.state = json.loads(state)

    def send_delta(self, text):
        self.deltas.append(delta := json.loads(text))
        assert delta["number"] == self.state["number"] + 1
        entries = self.state["entries"][: delta["keep"]]
        if entries:
            entries[-1] = (
                entries[-1]
                | delta["set"]
                | {key: entries[-1][key] + more for key, more in delta["append"].items()}
            )
        status = self.state["status"] | delta["status"]
        self.state = {"number": delta["number"], "entries": entries + delta["add"], "status": status}
        self.texts.append(self.state["entries"][-1]["text"])

    def keep(self, view):
        self.copy = view.text

    def settles(self, chat):
        def is_current():
            status = self.state["status"]
            return (status["activity"], status["revision"]) == ("idle", inner(chat).revision)

        eventually(is_current)
        return self.state


def test_each_token_travels_once_in_few_deltas(model):
    chat = model.chat(temperature=1)
    page = Page(chat)
    with chat.stream("Go") as stream:
        eventually(lambda: len(page.texts) > 5 and len(page.texts[-1]) > 1000)
    text = stream.result().text
    eventually(lambda: page.settles(chat)["entries"][-1]["text"] == text and text.strip() in page.copy)
    assert all(text.startswith(each) for each in page.texts)
    parts = [part for each in page.deltas for part in (each["append"], each["set"], *each["add"][1:])]
    assert "".join(part.get("text", "") for part in parts) == page.texts[-1]


def test_a_long_prompt_shows_its_progress(model):
    chat = model.chat(max_tokens=1, edits=[exo.Hook(0, lambda rows: __import__("time").sleep(0.1) or rows)])
    page = Page(chat)
    total = chat.send("x" * 2000).usage.prompt_tokens
    progress = [each["status"]["prefill"] for each in page.deltas if "prefill" in each["status"]]
    assert any(0 < done < whole == total for done, whole in progress)


def test_a_turn_that_fails_leaves_its_error(model):
    chat = model.chat(edits=[exo.Hook(0, lambda rows: 1 / 0)])
    page = Page(chat)
    with pytest.raises(exo.RequestError):
        chat.send("Go")
    state = page.settles(chat)
    assert (state["entries"], "ZeroDivisionError" in state["status"]["problem"]) == ([], True)


@pytest.mark.parametrize(
    ("do", "action"),
    [
        (actions.revert, actions.Clear("", 0)),
        (actions.ask, actions.Redo("", 0, turn=0)),
        (actions.ask, actions.Branch("", 1, entry=1, position=5, token=260)),
        (actions.ask, actions.Branch("", 1, entry=1, position=0, token=0)),
        (actions.configure, actions.Configure("", 1, "seed", "1.5")),
        (actions.configure, actions.Configure("", 1, "temperature", "nan")),
        (actions.configure, actions.Configure("", 1, "edits", "1")),
    ],
)
def test_a_stale_or_wrong_action_is_refused(model, do, action):
    chat = model.chat(max_tokens=2)
    reply = chat.send("Go", top_logprobs=2)
    with pytest.raises(exo.RequestError):
        do(chat, action)
    assert (chat.replies, chat.options) == ([reply], {"max_tokens": 2})
