"""A chat that is saved, rolled back or awaited while something else goes on."""

import asyncio
import json
import threading

import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.notebook.conversation import Conversations
from tests.support.delays import launches_held
from tests.support.losses import kill_rank
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads


def test_an_answer_that_is_still_streaming_is_saved_as_cancelled_and_goes_on(model, tmp_path):
    chat = model.chat(ignore_eos=True, speculate=False)
    with chat.stream("Hi") as stream:
        next(stream)
        chat.save(tmp_path / "chat.json")
        assert not inner(stream).rounds[0].is_cancelled
    assert json.loads((tmp_path / "chat.json").read_text())["endings"] == {"1": "cancelled"}
    assert "[cancelled]" in model.open_chat(tmp_path / "chat.json")._repr_mimebundle_()["text/plain"]
    chat.send("Hi", ignore_eos=False)
    chat.save(tmp_path / "chat.json")
    assert json.loads((tmp_path / "chat.json").read_text())["endings"] == {"1": "cancelled"}


def test_a_call_that_is_running_is_saved_as_unfinished(model, tmp_path):
    def add(a: int, b: int):
        chat.save(tmp_path / "chat.json")
        return a + b

    chat = model.chat(tools=[add])
    chat.send("#A")
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert (saved["messages"][2]["role"], saved["endings"]) == ("tool", {"2": "failed"})
    assert chat.messages[2]["content"] == "5"


def test_a_read_only_file_is_refused(model, tmp_path):
    (path := tmp_path / "chat.json").touch(0o444)
    with pytest.raises(exo.ExoError, match="it is read-only"):
        model.chat().save(path)
    assert path.read_bytes() == b""


@pytest.mark.parametrize("failure", [exo.RequestError, KeyboardInterrupt])
def test_a_cell_that_fails_takes_back_its_own_turn_and_not_the_widgets(model, monkeypatch, failure):
    chat = model.chat()
    chat.send("Old")

    def converse(*_):
        (widget := threading.Thread(target=chat.send, args=["Widget"])).start()
        widget.join()
        chat.send("Cell")
        raise failure("")

    monkeypatch.setattr(Conversations, "_converse", converse)
    with pytest.raises(failure):
        Conversations({"chat": chat}).ask({"chat": "chat", "new": True}, "Cell")
    assert [each["content"] for each in chat.messages] == ["Widget", "An answer"]


@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
def test_the_event_loop_stays_free_during_a_restart(model, add):
    chat, cancelled, overlong, calling = model.chat(), model.chat(), model.chat(), model.chat(tools=[add])

    async def text(stream):
        return "".join([chunk.text async for chunk in stream])

    async def main():
        with pytest.raises(exo.RequestError, match="This turn alone"):
            overlong.stream("x" * 5000)
        second_round = calling.stream("#A")
        eventually(lambda: inner(second_round).rounds[0].has_ended)
        with launches_held():
            kill_rank(model)
            reading = asyncio.gather(text(chat.stream("Hi")), text(second_round))
            refused = overlong.stream("x" * 5000)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(text(cancelled.stream("Hi")), 0.05)
            assert (model.status, add.calls) == ("restarting", [(2, 3)])
        assert await reading == ["An answer", "Adding.An answer"]
        with pytest.raises(exo.RequestError, match="This turn alone"):
            await text(refused)

    asyncio.run(main())
    assert [each.messages[-1]["content"] for each in (chat, cancelled)] == ["An answer", ""]
    assert overlong.messages == []
