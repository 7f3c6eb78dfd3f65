"""What the chat widget does for its page."""

import time

import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from tests.notebook.chat.page import RefusedError
from tests.support.delays import steps_slowed
from tests.support.processes import eventually
from tests.support.talker import write_talker

pytestmark = pytest.mark.ranks_in_threads


@pytest.mark.parametrize(
    ("kind", "details"),
    [
        ("clear", {"revision": 0}),
        ("undo", {"revision": 0}),
        ("redo", {}),
        ("again", {"revision": 0, "turn": 0}),
        ("branch", {"entry": 1, "position": 5, "token": 260}),
        ("branch", {"entry": 1, "position": 0, "token": 0}),
        ("configure", {"name": "seed", "value": "1.5"}),
        ("configure", {"name": "temperature", "value": "nan"}),
        ("configure", {"name": "edits", "value": "1"}),
        ("part", {"file": "../chat.js"}),
    ],
)
def test_a_stale_or_wrong_action_is_refused(talker, shown, kind, details):
    chat = talker.chat(max_tokens=2)
    reply = chat.send("Go", top_logprobs=2)
    with pytest.raises(RefusedError):
        shown(chat).call(kind, **details)
    assert (chat.replies, chat.options) == ([reply], {"max_tokens": 2})


def test_a_setting_is_judged_by_itself(talker, shown):
    page = shown(chat := talker.chat())
    chat.options["top_p"] = 7
    page.call("configure", name="max_tokens", value="3")
    assert chat.options["max_tokens"] == 3


def test_undo_can_be_taken_back_until_the_next_change(talker, shown):
    page = shown(chat := talker.chat(max_tokens=1))
    replies = [chat.send("One"), chat.send("Two")]
    page.settled()
    for kind in ("undo", "undo", "redo", "redo"):
        page.call(kind)
    assert (chat.replies, page.status["canRedo"]) == (replies, False)
    page.call("undo")
    assert page.status["canRedo"]
    page.call("clear")
    assert not page.status["canRedo"]


def test_a_new_system_prompt_lets_the_answer_go_on_and_applies_to_the_next(talker, shown):
    page = shown(chat := talker.chat("Old", max_tokens=4))
    with steps_slowed():
        stream = chat.stream("Go", max_tokens=200, speculate=False)
        stream.pause()
        before, after = page.call("configure", name="system", value="A new one")
        assert (after - before, page.status["system"], chat.system) == (1, "A new one", "A new one")
        assert page.status["activity"] != "idle"
    stream.resume()
    first = stream.result()
    assert (len(first.tokens), [each["text"] for each in page.settled()]) == (200, ["Go", first.text])
    assert chat.regenerate(max_tokens=1).usage.prompt_tokens == first.usage.prompt_tokens + 6
    chat.undo()
    chat.undo()
    assert (chat.system, chat.replies) == ("Old", [first])


def test_a_turns_failure_stays_through_later_actions_and_keeps_a_new_system_prompt(talker, shown):
    page = shown(chat := talker.chat(max_tokens=1))
    stream = chat.stream("Go", edits=[exo.Hook(0, lambda rows: time.sleep(0.1) or 1 / 0)])
    chat.system = "New"
    with pytest.raises(exo.RequestError):
        stream.result()
    assert (page.settled(), chat.system) == ([], "New")
    page.call("send", text="Again")
    assert len(page.settled()) == 2
    page.call("undo")
    (failure,) = page.failures
    assert "ZeroDivisionError" in failure


def test_regenerate_uses_the_settings_that_are_shown_and_names_the_questions_other_options(talker, shown):
    page = shown(chat := talker.chat(max_tokens=3))
    chat.send("Go", max_tokens=7, stop="never")
    page.settled()
    assert (page.status["settings"]["max_tokens"], page.status["ownOptions"]) == ("3", ["stop"])
    page.call("again", turn=-1)
    assert (page.settled()[-1]["tokenCount"], page.status["ownOptions"]) == (3, ["stop"])


def test_the_page_follows_a_model_that_goes_returns_or_is_switched(talker, shown, tmp_path):
    folder = write_talker(tmp_path / "fickle")
    page = shown(chat := exo.load(folder, context=512).chat(max_tokens=2, top_logprobs=2))
    chat.send("Go")
    held = chat.cache.tokens
    chat.model.unload()
    eventually(lambda: page._availability["state"] == "gone")
    with exo.load(folder, context=256):
        eventually(lambda: page.status["context"] == 256 and page._availability["state"] == "current")
        assert chat.cache.tokens == held
        token = page.call("alternatives", entry=1, position=0)["choices"][1]["token"]
        page.call("branch", entry=1, position=0, token=token)
        page.settled()
        assert chat.replies[0].tokens[0] == token
    eventually(lambda: page._availability["state"] == "gone")
    messages, offer = chat.messages, {"name": "talker", "id": inner(talker).known.id}
    assert offer in page._availability["offers"]
    page.call("switch", **offer)
    eventually(lambda: page._availability["state"] == "current")
    assert (chat.model, chat.messages, page.status["model"], page.status["used"]) == (
        talker,
        messages,
        "talker",
        0,
    )
    assert "model changed" in page.call("alternatives", entry=1, position=0)["refusal"]
