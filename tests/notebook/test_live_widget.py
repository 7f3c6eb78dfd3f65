"""The kernel's end of a view's link: actions run once, failures stay, and a late view catches up."""

import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.notebook.widgets import live_widget
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads


class Widget(live_widget.LiveWidget):
    """Leaves each action for the test to perform, and keeps what it would send."""

    def __init__(self):
        self.waiting, self.sent = [], []
        super().__init__()

    def _on_action(self, action, perform):
        self.waiting.append(perform)

    def send(self, content, buffers=None):
        self.sent.append(content)

    def hear(self, kind, **details):
        self._handle_custom_msg({"link": kind, **details}, [])

    def do(self, call, title, work):
        self.hear("call", id=call, title=title, action={})
        self.waiting.pop()(work)
        return self.sent[-1]


@pytest.fixture
def widget():
    widget = Widget()
    yield widget
    widget.close()


def raising(error):
    def work():
        raise error

    return work


def test_a_call_that_is_sent_again_runs_once_and_gets_its_answer_again(widget):
    for _ in range(2):
        widget.hear("call", id="a", title="Forking", action={})
    (perform,) = widget.waiting
    assert widget._working == ["Forking"]
    perform(lambda: 7)
    widget.hear("call", id="a", title="Forking", action={})
    assert widget.sent == [{"link": "heard", "id": "a"}] * 2 + [{"link": "done", "id": "a", "value": 7}] * 2
    assert (widget._working, len(widget.waiting)) == ([], 1)


def test_failures_stay_through_later_actions_each_with_its_log_until_dismissed(widget, tiny_folder):
    with exo.load(tiny_folder) as model:
        widget.follow(inner(model))
        assert widget.do("a", "Evicting", raising(exo.RequestError("No.")))["error"] == "No."
        widget.do("b", "Forking", raising(exo.RankError("Rank 0 was lost.")))
    widget.do("c", "Undoing", lambda: 1 / 0)
    assert widget.do("d", "", raising(exo.RequestError("Only for the caller.")))["error"]
    widget.do("e", "Rewinding", lambda: None)

    refusal, loss, fault = widget._failures
    assert (refusal["title"], refusal["message"], refusal["log"]) == ("Evicting", "No.", "")
    assert "[0] layers 0 to 3" in loss["log"]
    assert fault["message"] == "ZeroDivisionError: division by zero"
    assert "1 / 0" in fault["log"]
    widget.hear("dismiss", id=loss["id"])
    assert widget._failures == [refusal, fault]


def test_a_model_is_watched_only_while_a_view_may_be_there(widget, tiny_folder, monkeypatch):
    monkeypatch.setattr(live_widget, "_PATIENCE", 0.01)
    with exo.load(tiny_folder) as model:
        widget.follow(inner(model))
        widget.hear("bye")
        eventually(lambda: not inner(model).connection._receivers)
    assert (widget.sent[-1], widget._availability["state"]) == ({"link": "anyone?"}, "current")
    widget.hear("hello")
    eventually(lambda: widget._availability["state"] == "gone")


@pytest.mark.parametrize("leaves_first", [True, False])
def test_a_view_that_replaces_another_hears_of_the_model_before_it_has_spoken(
    widget, tiny_folder, leaves_first
):
    with exo.load(tiny_folder) as model:
        widget.follow(inner(model))
        for step in (widget.expect_view, lambda: widget.hear("bye"))[:: -1 if leaves_first else 1]:
            step()
    eventually(lambda: widget._availability["state"] == "gone")


def test_a_fault_in_a_widget_does_not_end_the_kernels_connection(widget, tiny_folder):
    widget._on_availability = lambda now: 1 / 0
    with exo.load(tiny_folder) as model:
        widget.follow(inner(model))
        eventually(lambda: widget._failures)
        assert model.tokenize("Hi")


def test_everything_is_sent_again_until_a_view_speaks(widget, monkeypatch):
    monkeypatch.setattr(live_widget, "_FIRST_REPEAT", 0.001)
    widget.expect_view()
    eventually(lambda: widget.sent.count({"link": "caught up"}) >= 3)
    widget.hear("hello")
    assert widget._timer is None
