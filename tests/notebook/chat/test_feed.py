"""What the chat widget sends to its page, and what it leaves in the notebook."""

import random

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.chat.history import History, entries_of
from exo_jupyter.conformance.checkpoints import write_scripted
from exo_jupyter.display.views.answer import transcript_view
from exo_jupyter.notebook.widgets.chat import feed, saved_copy, tokens
from exo_jupyter.notebook.widgets.chat.saved_copy import SavedTranscript
from exo_jupyter.notebook.widgets.saved_widget import bundle
from tests.notebook.inspector.page import is_idle
from tests.support.delays import steps_slowed
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads


def turns(count, first=0):
    roles = {"user": "q", "assistant": "a"}
    return [
        {"role": role, "content": f"{sign}{at}"} for at in range(first, count) for role, sign in roles.items()
    ]


def test_the_first_bundle_is_small():
    assert sum(len(part.encode()) for part in bundle("chat")) < 200_000


def test_each_token_travels_once_in_few_deltas(talker, shown):
    page = shown(chat := talker.chat(temperature=1))
    with chat.stream("Go") as stream:
        eventually(lambda: len(page.texts) > 5 and len(page.texts[-1]) > 1000)
    reply = stream.result()
    answer = page.settled()[-1]
    assert answer["text"] == reply.text
    assert [text for text, _ in answer["clusters"]] == reply.pieces
    assert reply.text.strip() in page.copy
    assert all(reply.text.startswith(each) for each in page.texts)
    patches = [each["patch"] for each in page.deltas if "patch" in each]
    first = next(each["add"][1] for each in page.deltas if each["add"])
    assert (
        first["text"] + "".join((each["append"] | each["set"]).get("text", "") for each in patches)
        == reply.text
    )
    spliced = sum(len(each["splice"].get("clusters", (0, ()))[1]) for each in patches)
    assert len(first["clusters"]) + spliced == len(reply.tokens)


def test_a_paused_turn_is_saved_too(talker, shown, monkeypatch):
    monkeypatch.setattr(feed, "_COPY_PAUSE", 1.0)
    page = shown(chat := talker.chat())
    with chat.stream("My question") as stream:
        stream.pause()
        eventually(lambda: "My question" in page.copy)


def test_only_a_model_can_be_assigned(talker, shown):
    shown(chat := talker.chat())
    with pytest.raises(exo.RequestError, match=r"must be a Model, not str\. Get one with exo\.get"):
        chat.model = talker.name
    assert chat.model is talker


def test_the_inspector_follows_the_edits_that_a_cell_gives_the_chat(tiny, shown):
    page = shown(chat := tiny.chat(messages=turns(1)))
    page.call("inspect", open=True)
    inspector = page.holder.children[1]
    inspector._handle_custom_msg({"link": "hello"}, [])
    eventually(lambda: is_idle() and inspector._subject["state"] == "current")
    chat.options["edits"] = [exo.Steer(0, np.full(64, 5.0))]
    page._after_cell(None)
    eventually(lambda: inspector._subject["state"] == "current")
    np.testing.assert_allclose(inspector._hold.get().logits(), chat.cache.logits(), atol=1e-4)
    page.call("inspect", open=False)


def test_a_long_prompt_shows_its_progress(talker, shown):
    page, question = shown(chat := talker.chat(max_tokens=1)), "x" * 30_000
    total = len(talker.tokenize([{"role": "user", "content": question}]))
    with steps_slowed(), chat.stream(question):
        eventually(lambda: page.status["prefill"][0])
        done, whole = page.status["prefill"]
    assert 0 < done < whole == total


def test_a_long_chat_opens_with_its_end_and_gives_the_rest_when_asked(talker, shown):
    page = shown(chat := talker.chat("Be brief", messages=turns(2000), max_tokens=1))
    assert (page.state["earlierTurns"], page.state["entries"][0]["text"]) == (1980, "q1980")
    earlier = page.call("earlier", before=page.state["first"], count=5)
    assert [each["text"] for each in earlier["entries"]] == [each["content"] for each in turns(1980, 1977)]
    chat.edit(3, "Other")
    assert [each["text"] for each in page.settled()] == [each["content"] for each in chat.messages[1:]]
    chat.undo()
    assert [each["text"] for each in page.settled()] == [each["content"] for each in turns(2000, 1980)]


def test_the_saved_outputs_always_add_up_to_the_transcript_and_seldom_change(monkeypatch):
    monkeypatch.setattr(saved_copy, "_MOST_AFTER", (200, 50, 12))
    saved, everything = SavedTranscript(), entries_of(turns(200))
    count, last, rewritten, dice = 20, [], 0, random.Random(0)
    while count < len(everything):
        outputs = saved.outputs(history := History(everything[:count]), "model")
        rewritten += sum(len(now.text) for was, now in zip(last, outputs[1:], strict=False) if was != now)
        last = outputs[1:]
        if dice.random() < 0.3:
            assert (
                "\n".join(each.text for each in outputs if each.text)
                == transcript_view(history, "model").text
            )
        count += dice.choice([2] * 9 + [-4])
    assert rewritten < 25 * len(transcript_view(history, "model").text)  # one output would take 150 times


def test_tokens_that_share_a_character_are_together_however_they_arrive():
    written, found = [bytes([each]) for each in "a東e\u0301👩‍🔬!".encode()], []
    for count in range(len(written) + 1):
        found = tokens.extended(found, written[:count], [0.0] * count)
    expected = [("a", 1), ("東", 3), ("e\u0301", 3), ("👩‍🔬", 11), ("!", 1)]
    assert [(text, len(each)) for text, *each in found] == expected


@pytest.mark.parametrize("stop", ["ne tw", "two", "o thr", "One", "never"])
def test_the_tokens_end_where_a_stop_string_has_cut_the_text(scripted, shown, stop):
    page = shown(chat := scripted.chat(stop=["x", stop]))
    reply = chat.send("Hi")
    assert "".join(text for text, _ in page.settled()[-1]["clusters"]) == reply.text


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("stop") / "scripted", {"]": ["One", " two", " three"]})
    with exo.load(folder) as model:
        yield model
