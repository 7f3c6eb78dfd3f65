"""Reasoning, schemas and rounds of tool calls."""

import asyncio
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pydantic
import pytest

import exo_jupyter as exo
from exo_jupyter.cluster.deployment.request_log import RequestLog
from exo_jupyter.protocol.llm.requests import Emitted, Finished
from exo_jupyter.protocol.messages.rank import Produced
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

ASK = {"type": "function", "function": {"name": "ask", "parameters": {"properties": {"who": {}}}}}


@dataclass
class Point:
    x: int
    y: int


def results(chat):
    return [message["content"] for message in chat.messages if message["role"] == "tool"]


def roles(chat):
    return " ".join(message["role"] for message in chat.messages)


def test_reasoning_is_apart_in_chunks_reply_and_history(model):
    chat = model.chat()
    chunks = list(chat.stream("#T"))
    assert "".join(chunk.reasoning for chunk in chunks) == chat.replies[0].reasoning == "Let me see."
    assert "".join(chunk.text for chunk in chunks) == "Seen it."
    assert chat.messages[1] == {
        "role": "assistant",
        "content": "Seen it.",
        "reasoning_content": "Let me see.",
    }
    cut = chat.send("#T", max_tokens=2)
    assert (cut.reasoning, cut.text, cut.finish_reason) == ("Let me", "", "length")


def test_a_schemas_class_is_filled_and_a_cut_answer_says_so(model):
    chat = model.chat(schema=Point)
    assert chat.send("#J").parsed == Point(4, 5)
    cut = chat.regenerate(max_tokens=1)
    assert (cut.parsed, cut.text, "cut off" in cut.parse_error) == (None, '{"x": ', True)


def test_generate_reports_a_call_and_runs_nothing(model, add):
    reply = model.generate([{"role": "user", "content": "#A"}], tools=[add])
    (call,) = reply.tool_calls
    assert (call.name, call.arguments, call.error) == ("add", {"a": 2, "b": "3"}, None)
    assert (reply.text, reply.finish_reason, add.calls) == ("Adding.", "tool_calls", [])


def test_a_chat_runs_the_function_and_the_model_sees_its_result(model, add):
    chat = model.chat(tools=[add])
    reply = chat.send("#A")
    assert (reply.text, reply.finish_reason, add.calls) == ("An answer", "stop", [(2, 3)])
    key = chat.replies[0].tool_calls[0].id
    call = {"id": key, "type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": "3"}'}}
    assert chat.messages[1:3] == [
        {"role": "assistant", "content": "Adding.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": key, "name": "add", "content": "5"},
    ]
    assert reply.usage.prompt_tokens == len(model.tokenize(chat.messages[:3], tools=[add]))


def test_a_pause_holds_the_next_round_and_refuses_another_question(model, add):
    chat = model.chat(tools=[add])
    stream = chat.stream("#A")
    next(chunk for chunk in stream if chunk.tool_results)
    stream.pause()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(stream.result)
        try:
            eventually(lambda: repr(stream).startswith("<ChatStream paused, round 2"))
            model.chat().send("#T")
            assert (stream.paused, chat.replies[-1].tokens) == (True, [])
            with pytest.raises(exo.RequestError, match="last answer is paused"):
                chat.send("And then?")
        finally:
            stream.resume()
        assert result.result().text == "An answer"
    stream.pause()
    assert not stream.paused


def test_a_turn_counts_the_preemptions_of_all_its_replies(model, add, monkeypatch):
    record = RequestLog.record

    def preempted_once(request_log, produced):
        more = (Emitted(preemptions=1),) * isinstance(produced.outputs[-1], Finished)
        record(request_log, Produced(produced.request, (*produced.outputs[:-1], *more, produced.outputs[-1])))

    monkeypatch.setattr(RequestLog, "record", preempted_once)
    chat = model.chat(tools=[add])
    assert chat.send("#A").stats.preemptions == 2
    assert [reply.stats.preemptions for reply in chat.replies] == [1, 1]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stream_goes_on_across_rounds(model, add, is_async):
    async def collect(stream):
        return [chunk async for chunk in stream]

    stream = model.chat(tools=[add]).stream("#A")
    chunks = asyncio.run(collect(stream)) if is_async else list(stream)
    events = [
        [
            chunk.text,
            *(call.name for call in chunk.tool_calls),
            *(each.content for each in chunk.tool_results),
        ]
        for chunk in chunks
    ]
    assert [word for event in events for word in event if word] == ["Adding.", "add", "5", "An", " answer"]
    assert (stream.result().text, add.calls) == ("An answer", [(2, 3)])


@pytest.mark.parametrize(
    ("cue", "complaint"),
    [("#U", "no tool 'exec'"), ("#W", "'a' of add is wrong"), ("#B", '{"a": 1,}')],
)
def test_a_bad_call_is_not_run_and_the_model_is_told(model, add, cue, complaint):
    chat = model.chat(tools=[add])
    assert chat.send(cue).text == "An answer"
    assert complaint in results(chat)[0]
    assert add.calls == []


@pytest.mark.parametrize(
    ("body", "content"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda: sys.exit(2), "SystemExit: 2"),
        (lambda: "größe \udc80", "größe \\udc80"),
        (lambda: None, "null"),
        (lambda: (n for n in range(2)), "[0, 1]"),
        (lambda: {"at": Point(1, 2), "is": np.arange(2)}, '{"at": {"x": 1, "y": 2}, "is": [0, 1]}'),
        (lambda: pydantic.create_model("Size", n=int)(n=1), '{"n": 1}'),
        (lambda: {(1, 2): 3}, "{(1, 2): 3}"),
    ],
)
def test_whatever_a_tool_returns_or_raises_reaches_the_model(model, body, content):
    def add(a, b):
        return body()

    chat = model.chat(tools=[add])
    assert chat.send("#A").text == "An answer"
    assert results(chat) == [content]


def test_nothing_runs_from_a_reply_that_was_cut_off(model, add):
    chat = model.chat(tools=[add])
    assert chat.send("#C", max_tokens=2).finish_reason == "length"
    assert '{"name": "add",' in chat.messages[1]["content"]
    assert results(chat) == ["Not run: the reply was cut off at the token limit."]
    assert (chat.send("Next").text, add.calls) == ("An answer", [])


def test_rounds_are_bounded_and_can_be_granted_again(model, add):
    chat = model.chat(tools=[add], max_rounds=3)
    with pytest.warns(exo.ChatWarning, match="max_rounds"):
        assert chat.send("#L").finish_reason == "tool_calls"
    assert results(chat) == ["0", "0", "0", "Not run: this turn has used up its rounds of tool calls."]
    with pytest.warns(exo.ChatWarning):
        chat.send(max_rounds=1)
    assert len(add.calls) == 4


def test_the_caller_supplies_the_results_of_tools_that_are_only_schemas(model, add):
    chat = model.chat(tools=[add, ASK])
    assert chat.send("#D").finish_reason == "tool_calls"
    (call,) = chat.pending
    assert call.arguments == {"who": "Ann"}
    with pytest.raises(exo.RequestError, match=call.id):
        chat.send(results={"ask": "Hello"})
    with pytest.raises(exo.RequestError, match=r"chat\.pending"):
        chat.send()
    assert chat.send(results={call.id: {"said": "Hello"}}).text == "An answer"
    assert (results(chat), chat.pending) == (["1", json.dumps({"said": "Hello"}), "2"], [])
    chat.undo()
    chat.send("Never mind")
    assert results(chat) == ["1", "Not run: no result was supplied.", "2"]
    assert roles(chat) == "user assistant tool tool tool assistant user assistant"


def test_a_caller_who_sees_a_call_can_cancel_before_it_runs(model, add):
    chat = model.chat(tools=[add])
    stream = chat.stream("#A")
    for chunk in stream:
        if chunk.tool_calls:
            stream.cancel()
    assert (stream.result().finish_reason, add.calls) == ("cancelled", [])
    assert results(chat) == ["Not run: the turn was cancelled."]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_interrupt_in_a_tool_ends_the_turn_with_every_call_answered(model, is_async):
    ended = threading.Event()

    def add(a, b):
        return wait() if is_async else signal.raise_signal(signal.SIGINT)

    async def wait():
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            ended.set()

    chat = model.chat(tools=[add])
    with pytest.raises(KeyboardInterrupt) as interrupt:
        chat.send("#C")
    assert interrupt.value.partial.finish_reason == "cancelled"
    assert results(chat) == [
        "The turn was cancelled while this tool was running.",
        "Not run: the turn was cancelled.",
    ]
    assert not is_async or ended.wait(60)
    assert chat.send().text == "An answer"


def test_a_tool_that_ends_after_another_thread_cancelled_keeps_its_result(model):
    def add(a, b):
        with ThreadPoolExecutor() as pool:
            pool.submit(chat.cancel).result()
        return a + b

    chat = model.chat(tools=[add])
    assert chat.send("#C").finish_reason == "cancelled"
    assert results(chat) == ["2", "Not run: the turn was cancelled."]


def test_async_tools_work_while_a_loop_is_running(model):
    async def add(a: int, b: int):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())
        return a + b

    async def cell():
        chat.send("#A")
        async for _ in chat.stream("#A"):
            pass
        return asyncio.get_running_loop()

    chat, loops = model.chat(tools=[add]), []
    own = asyncio.run(cell())
    assert results(chat) == ["5", "5"]
    assert [loop is own for loop in loops] == [False, True]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_that_asks_its_own_chat_gets_an_error_and_no_deadlock(model, is_async):
    async def later():
        return chat.send("Inner")

    def add(a, b):
        return later() if is_async else chat.send("Inner")

    chat = model.chat(tools=[add])
    assert chat.send("#A").text == "An answer"
    assert "use another chat" in results(chat)[0]


def test_threads_run_each_call_once(model, add):
    chat = model.chat(tools=[add], max_tokens=8)
    with ThreadPoolExecutor(6) as pool:
        assert {reply.text for reply in pool.map(chat.send, ["#A"] * 6)} == {"An answer"}
    assert roles(chat) == " ".join(["user assistant tool assistant"] * 6)
    assert len(add.calls) == 6


def test_a_result_too_long_for_the_context_is_kept_and_the_chat_goes_on(model):
    def add(a, b):
        return "x" * 5000

    chat = model.chat(tools=[add])
    with pytest.raises(exo.RequestError, match="what the tools return"):
        chat.send("#A")
    with pytest.warns(exo.ChatWarning, match="first 1 turn"):
        assert chat.send("Next").text == "An answer"
    assert results(chat) == ["x" * 5000]


def test_the_transcript_folds_reasoning_and_keeps_all_words_as_text(model, add):
    chat = model.chat("<u>", [add])
    chat.send("#H <hr>")
    html = chat._repr_mimebundle_()["text/html"]
    assert "&lt;img src=x&gt;" in html.partition("<details")[2].partition("</details>")[0]
    for tag in ("<u>", "<hr>", "<img", "<i>", "<script>"):
        assert tag not in html
        assert tag.replace("<", "&lt;").replace(">", "&gt;") in html
