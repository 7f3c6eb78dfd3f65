"""Turns without tools: what the history holds after each thing that can happen to it."""

import asyncio
import copy
import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import exo_jupyter as exo
from tests.support.agent import write_agent
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

ENDLESS = {"ignore_eos": True, "speculate": False}  # guesses would fill the context in a moment


def contents(chat):
    return [message["content"] for message in chat.messages]


def test_each_turn_is_asked_with_all_before_it(model):
    chat = model.chat("Be brief.")
    assert chat.send("One").text == "An answer"
    assert [chunk.text for chunk in chat.stream("Two")] == ["An", " answer"]
    assert [message["role"] for message in chat.messages] == ["system", *["user", "assistant"] * 2]
    prompt = "[system]Be brief.[user]One[assistant]An answer[user]Two[assistant]"
    assert chat.replies[-1].usage.prompt_tokens == 1 + len(prompt)
    assert repr(chat) == "<Chat with 'agent': 2 turns>"


def test_messages_are_copies_and_can_be_assigned(model):
    given = [{"role": "user", "content": "One", "tags": ["a"]}]
    chat = model.chat(messages=given)
    given[0]["tags"].clear()
    chat.messages[0]["tags"].clear()
    assert chat.messages[0]["tags"] == ["a"]
    chat.messages = [{"role": "system", "content": "Old"}, *chat.messages]
    chat.system = "New"
    chat.send()
    assert contents(chat) == ["New", "One", "An answer"]


def test_editing_regenerating_and_clearing_can_each_be_undone(model):
    chat = model.chat("System", max_tokens=1)
    chat.send("One")
    chat.send("Two", max_tokens=5, seed=7)
    assert (chat.regenerate().text, chat.replies[-1].seed != 7) == ("An answer", True)
    chat.edit(0, "Uno")
    chat.clear()
    seen = []
    for _ in range(5):
        seen.append(contents(chat)[1:])
        chat.undo()
    both = ["One", "An", "Two", "An answer"]
    assert seen == [[], ["Uno", "An"], both, both, ["One", "An"]]
    assert contents(chat) == ["System"]
    with pytest.raises(exo.RequestError, match="nothing to undo"):
        chat.undo()


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda chat: chat.send(" "), "message is empty"),
        (lambda chat: chat.send(["Hi"]), "must be a string"),
        (lambda chat: chat.send(), "nothing to answer"),
        (lambda chat: chat.send("Hi", max_round=1), "Did you mean 'max_rounds'"),
        (lambda chat: chat.send("x" * 5000), "This turn alone"),
        (lambda chat: chat.send(results={"a": 1}), "No tool call is waiting"),
        (lambda chat: chat.edit(1, "Hi"), "from -1 to 0"),
        (lambda chat: chat.regenerate(temperature=-1), "temperature"),
        (lambda chat: chat.regenerate(schema={"type": "nothing"}), "schema"),  # only rank 0 can tell
        (lambda chat: setattr(chat, "messages", ["Hi"]), "Message 0"),
        (lambda chat: setattr(chat, "system", 1), "must be a string"),
        (lambda chat: chat.model.chat(overflow="cut"), "one of 'drop', 'error'"),
    ],
)
def test_what_is_refused_changes_nothing(model, attempt, complaint):
    chat = model.chat()
    chat.send("One")
    with pytest.raises(exo.RequestError, match=complaint):
        attempt(chat)
    assert contents(chat) == ["One", "An answer"]
    chat.undo()
    assert chat.messages == []


def test_a_cancelled_turn_keeps_its_text_and_the_chat_goes_on(model):
    chat = model.chat()
    with chat.stream("One", **ENDLESS) as stream:
        assert next(stream).text == "An"
    reply = stream.result()
    assert reply.finish_reason == "cancelled"
    chat.send("Two")
    assert contents(chat) == ["One", reply.text, "Two", "An answer"]
    assert "[cancelled]" in chat._repr_mimebundle_()["text/plain"]


def test_a_stream_that_is_dropped_is_cancelled_and_one_that_is_kept_needs_no_reader(model):
    chat = model.chat()
    next(chat.stream("One", **ENDLESS))
    assert chat.replies[0].finish_reason == "cancelled"
    kept = chat.stream("Two")
    eventually(lambda: repr(kept) == "<ChatStream stop, round 1: 'An answer'>")
    assert contents(chat)[2:] == ["Two", "An answer"]


def test_a_cancelled_task_leaves_exactly_its_partial_reply(model):
    chat = model.chat()

    async def read():
        try:
            async for _ in chat.stream("One", **ENDLESS):
                asyncio.current_task().cancel()
        except asyncio.CancelledError as interrupt:
            return interrupt.partial

    partial = asyncio.run(read())
    chat.send("Two")
    assert partial.text.startswith("An")
    assert contents(chat) == ["One", partial.text, "Two", "An answer"]


def test_clearing_stops_the_reply_and_it_does_not_come_back(model):
    chat = model.chat()
    stream = chat.stream("One", **ENDLESS)
    chat.clear()
    assert stream.result().finish_reason == "cancelled"
    assert chat.messages == []


def test_threads_take_turns(model):
    chat = model.chat()
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(chat.send, "abcdefghijklmnop"))
    assert sorted(contents(chat)[::2]) == list("abcdefghijklmnop")
    assert contents(chat)[1::2] == ["An answer"] * 16
    assert len({reply.usage.prompt_tokens for reply in replies}) == 16


def test_old_turns_leave_the_prompt_in_large_steps_and_stay_in_the_messages(model):
    chat, left_out = model.chat("System", max_tokens=96), []
    with pytest.warns(exo.ChatWarning, match="no longer sees the first") as warned:  # noqa: PT031
        for number in range(40):
            chat.send(f"{number:0174}")  # a turn has 200 tokens
            left_out.append(chat.left_out)
    assert left_out == [0] * 19 + [10] * 10 + [20] * 10 + [30]
    assert len(warned) == 3
    assert len(chat.messages) == 81
    seen = [chat.messages[0], *chat.messages[61:-1]]
    assert chat.replies[-1].usage.prompt_tokens == len(model.tokenize(seen))
    assert "the first 30 turns" in chat._repr_mimebundle_()["text/html"]
    with pytest.raises(exo.RequestError, match=r"grown to 8,0\d\d tokens, and the context holds 4,096"):
        chat.send("More", overflow="error")
    chat.edit(5, "Earlier")
    assert chat.left_out == 0


@pytest.mark.parametrize(("max_tokens", "budget"), [(None, 3072), (96, 4000), (3000, 2048)])
@pytest.mark.parametrize("surplus", [0, 1])
def test_a_turn_is_left_out_exactly_when_the_prompt_passes_its_budget(model, max_tokens, budget, surplus):
    earlier = [{"role": "user", "content": "x" * 1000}, {"role": "assistant", "content": "y"}]
    room = budget - len(model.tokenize([*earlier, {"role": "user", "content": "z"}])) + 1
    chat = model.chat(messages=earlier, max_tokens=max_tokens)
    with warnings.catch_warnings(record=True, action="always") as warned:
        reply = chat.send("z" * (room + surplus))
    assert (chat.left_out, len(warned), reply.text) == (surplus, surplus, "An answer")
    assert (reply.usage.prompt_tokens == budget) == (not surplus)


def test_a_history_too_long_for_any_request_can_go_on(model):
    turn = [{"role": "user", "content": "x" * 2**23}, {"role": "assistant", "content": "y"}]
    with pytest.warns(exo.ChatWarning, match="first 2 turns"):
        assert model.chat(messages=turn * 2).send("Hi").text == "An answer"


def test_a_lost_rank_leaves_the_text_and_another_model_can_go_on(model, tmp_path):
    with exo.load(write_agent(tmp_path / "doomed", context=200_000), restarts=0) as doomed:
        chat = doomed.chat()
        stream = chat.stream("One", **ENDLESS)
        next(stream)
        os.kill(doomed.ranks[0].pid, signal.SIGKILL)
        with pytest.raises(exo.RankError) as lost:
            stream.result()
        with pytest.raises(exo.ExoError):
            chat.send("Unheard")
    assert contents(chat) == ["One", lost.value.partial.text]
    assert "[failed]" in chat._repr_mimebundle_()["text/plain"]
    chat.model = model
    assert chat.regenerate(ignore_eos=False).text == "An answer"


def test_a_copy_has_a_history_of_its_own(model):
    chat = model.chat(messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}])
    twin = copy.copy(chat)
    assert twin.messages == chat.messages
    twin.clear()
    assert (len(twin.messages), len(chat.messages)) == (0, 2)
