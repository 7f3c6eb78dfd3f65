"""What a turn costs in calls to the Manager. Each Generate and each Tokenize templates the history."""

import pytest

import exo_jupyter as exo
from exo_jupyter.client.rpc.connection import Connection
from exo_jupyter.notebook.conversation import Conversations

pytestmark = pytest.mark.ranks_in_threads


@pytest.fixture
def calls(monkeypatch):
    made, start = [], Connection.start

    def counted(connection, question, receiver):
        made.append(type(getattr(question, "work", question)).__name__)
        return start(connection, question, receiver)

    monkeypatch.setattr(Connection, "start", counted)
    return made


@pytest.mark.parametrize(
    ("flags", "look_up"),
    [({}, "ListModels"), ({"model": "agent"}, "Describe"), ({"chat": "chat"}, "Describe")],
)
def test_a_cell_looks_up_its_model_and_makes_one_request(model, calls, flags, look_up):
    conversations = Conversations({"chat": model.chat()})
    for text in ("One", "Two"):
        calls.clear()
        assert conversations.ask(flags, text).text == "An answer"
        assert calls == [look_up, "Generate"]


def test_each_round_of_a_turn_is_one_request(model, add, calls):
    model.chat(tools=[add]).send("#A")
    assert calls == ["Generate", "Generate"]


def test_only_the_turn_that_outgrows_the_context_counts_tokens(model, calls):
    turn = [{"role": "user", "content": "x" * 1000}, {"role": "assistant", "content": "y"}]
    chat = model.chat(messages=turn * 5)
    with pytest.warns(exo.ChatWarning, match="first 4 turns"):
        chat.send("One")
    assert "Tokenize" in calls
    calls.clear()
    chat.send("Two")
    assert (calls, chat.left_out) == (["Describe", "Generate"], 4)
