"""An inspector says at once when it is not current: under a slow measurement, an unloading, or a chat."""

import threading

import pytest

import exo_jupyter as exo
from exo_jupyter.client.rpc.connection import warn_of
from exo_jupyter.notebook.widgets import worker
from exo_jupyter.notebook.widgets.chat.inspection import ChatInspector
from exo_jupyter.notebook.widgets.inspector.trace import TraceInspector
from exo_jupyter.protocol.llm.requests import Notice
from tests.notebook.inspector.page import Page, inspect, is_idle
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

GREEDY = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture
def model(tiny_folder):
    model = exo.load(tiny_folder, name="live")
    yield model
    model.unload()


class Under:
    """The inspector under a chat. The test calls `outdate`, as the chat's feed would."""

    def __init__(self, chat):
        self.placed = []
        self.inspection = ChatInspector(chat, self.placed.append)

    def open(self):
        self.inspection.open()
        return Page(self.placed[-1])


def hold_up(queue):
    """Keeps a worker busy until the event is set."""
    begun, go_on = threading.Event(), threading.Event()
    queue.submit(lambda: (begun.set(), go_on.wait(30)))
    assert begun.wait(30)
    return go_on


def test_a_widgets_own_work_does_not_warn_of_a_restart_in_the_running_cell(recwarn):
    queue = worker.Worker(lambda: None)
    queue.submit(lambda: warn_of(Notice("to the widget")))
    hold_up(queue).set()
    warn_of(Notice("to the cell"))
    assert [str(each.message) for each in recwarn] == ["to the cell"]


def test_a_change_is_announced_at_once_and_takes_the_outcome_with_it(model):
    cache = model.prefill("The cat sat")
    page = inspect(cache)
    assert page.act("evict", 3)["next"]["tokens"]
    assert (page.state, page.widget.outdated) == ("current", False)
    go_on = hold_up(page.widget._worker)
    cache.extend("!")
    assert (page.state, page.widget.outdated, page.widget.outcome) == ("updating", True, {})
    page.call("focus", change={"metric": "values"}, settle=False)
    assert (page.note, page.frame["focus"]["metric"]) == ("Measuring value norms", "keys")
    go_on.set()
    eventually(lambda: page.state == "current")
    assert (page.positions, page.frame["focus"]["metric"]) == (cache.positions, "values")


def test_no_pause_follows_the_users_own_measurement_or_the_end_of_a_cell(model, monkeypatch):
    monkeypatch.setattr(worker, "_RESTS_PER_REFRESH", 1e9)
    monkeypatch.setattr(worker, "_LONGEST_PAUSE", 1e3)
    cache = model.prefill("The cat sat")
    page = inspect(cache)
    page.focus(metric="attention")
    cache.extend("!")
    eventually(is_idle)
    cache.extend("?")  # as in a loop, which must not wait for a measurement after each step
    assert page.state == "updating"
    page.widget._after_cell(None)
    eventually(is_idle)
    assert (page.state, page.positions) == ("current", cache.positions)


def test_a_cache_goes_with_its_model_while_a_trace_stays_and_a_chats_cache_returns(model, tiny_folder):
    cache, chat, trace = model.prefill("The cat"), model.chat(**GREEDY), model.trace("The cat")
    chat.send("Hi")
    page, traced, under = inspect(cache), Page(TraceInspector(trace)), Under(chat).open()
    page.act("evict", 3)
    under.act("evict", 3)
    model.unload()
    eventually(lambda: page.state == under.state == "gone" and not page.widget.undo["steps"])
    assert "run the cell that made the cache again" in page.note
    assert "made again when the chat has a model" in under.note
    assert page.widget.outcome == {}
    traced.call("head", layer=1, head=2)
    assert (traced.state, traced.widget.detail["weights"]) == ("current", trace.attention[1][2].tobytes())
    assert "Load it again" in traced.call("lens", page=0)["error"]

    exo.load(tiny_folder, name="live")
    eventually(lambda: under.state == page.widget._availability["state"] == "current")
    assert under.positions == chat.cache.positions
    assert "run the cell that made" in page.act("evict", 4)["error"]
    assert page.state == "gone"
    traced.call("lens", page=0)
    assert traced.widget.lens["positions"] == trace.positions


def test_under_a_chat_it_has_its_own_copy_and_an_action_names_which(model):
    chat = model.chat(**GREEDY)
    chat.send("Hi")
    whole, under = chat.cache.positions, Under(chat)
    chat.cache.evict([1])
    page = under.open()
    assert (page.positions, page.widget.origin) == (whole, "copy")
    assert inspect(chat.cache).widget.origin == "changed copy"
    page.act("evict", 3)
    under.inspection.outdate()  # as when an option is set
    eventually(is_idle)
    assert (3 in page.positions, page.widget.undo["steps"], 3 in chat.cache.positions) == (False, 1, True)
    under.inspection.close()
    page = under.open()
    assert page.positions == whole

    seen, fork = page.frame["version"], page.widget._hold.get().fork()  # which has the same revision
    page.widget.turn_to(fork)
    assert "has changed since" in page.act("evict", 3, seen=seen)["error"]
    chat.clear()
    under.inspection.outdate()
    eventually(lambda: under.placed[-1] is None)


def test_under_a_chat_it_says_how_far_it_lags(model):
    chat = model.chat(**GREEDY)
    chat.send("Hi")
    page = (under := Under(chat)).open()
    stream = chat.stream("More", max_tokens=100_000, budget=exo.Budget("recent", keep=64))
    stream.pause()
    go_on = hold_up(under.inspection._worker)
    under.inspection.outdate()
    assert (page.note, page.widget.outdated) == ("Waiting for the answer to begin", True)
    stream.resume()
    eventually(lambda: chat.replies[-1].tokens)
    stream.pause()
    go_on.set()
    eventually(is_idle)

    go_on, length = hold_up(under.inspection._worker), len(chat.replies[-1].tokens)
    stream.resume()
    eventually(lambda: len(chat.replies[-1].tokens) > length + 1)
    stream.pause()
    under.inspection.outdate()
    assert (page.state, page.note.endswith("tokens behind the answer")) == ("updating", True)
    chat.cancel()
    under.inspection.outdate()
    assert page.note == "Reading the conversation"
    chat.undo()
    under.inspection.outdate()
    go_on.set()
    eventually(lambda: page.state == "current")
    assert (page.positions, page.widget.growth) == (chat.cache.positions, "")
