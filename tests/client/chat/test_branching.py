"""Going on from another token than the one which was sampled."""

import json

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.chat.chat import branch
from exo_jupyter.conformance.checkpoints import write_random, write_tokenizer
from tests.support.talker import write_talker

pytestmark = pytest.mark.ranks_in_threads

QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its tokenizer reads two line breaks as one token."""
    folder = write_random(tmp_path_factory.mktemp("branching") / "tiny")
    write_tokenizer(folder, ["\n\n"])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = [["Ċ", "Ċ"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with exo.load(folder) as tiny:
        yield tiny


def choose(chat, position, piece):
    """Branch at a token that need not be among the recorded alternatives."""
    model, (token,) = chat.model, piece.encode()
    prompt = model.tokenize(QUESTION)
    tokens = [*prompt, *chat.replies[0].tokens[:position], token]
    logprob = model.score(tokens, edits=chat.options.get("edits"))[-1]
    stream = branch(chat, 1, position, exo.Alternative(token, piece, logprob))
    return stream.result() if stream else chat.replies[0]


def test_a_branch_goes_on_from_the_ids_and_not_from_their_text(tiny):
    chat = tiny.chat(max_tokens=5, ignore_eos=True)
    chat.send("Hi")
    for position, piece in enumerate("a\n\n"):
        reply = choose(chat, position, piece)
    assert reply.tokens[:3] == list(b"a\n\n") != tiny.tokenize("a\n\n")[1:]
    assert reply.text == tiny.detokenize(reply.tokens)
    np.testing.assert_allclose(reply.logprobs, tiny.prefill(QUESTION).score(reply.tokens), atol=1e-4)


def test_a_branch_and_the_chats_cache_count_an_edits_positions_from_the_prompt(tiny):
    vector, last = np.random.default_rng(0).normal(0, 3, 64), len(tiny.tokenize(QUESTION)) - 1
    chat = tiny.chat(max_tokens=4, ignore_eos=True, edits=[exo.Steer(1, vector, positions=-1)])
    chat.send("Hi")
    reply = branch(chat, 1, 0, exo.Alternative(ord("a"), "a", -1.0)).result()
    tokens, edits = tiny.tokenize(QUESTION) + reply.tokens, [exo.Steer(1, vector, positions=last)]
    np.testing.assert_allclose(reply.logprobs[1:], tiny.score(tokens, edits=edits)[last + 1 :], atol=1e-4)
    np.testing.assert_allclose(chat.cache.keys(3), tiny.prefill(tokens, edits=edits).keys(3), atol=1e-4)


def test_the_chats_cache_has_the_noise_that_its_reply_had(tiny):
    chat = tiny.chat(edits=[exo.Hook(1, lambda x: x + np.random.normal(size=x.shape))], ignore_eos=True)
    reply = chat.send("Hi", max_tokens=4)
    chat.cache.rewind(1)
    np.testing.assert_allclose(chat.cache.score(reply.tokens[-1:]), reply.logprobs[-1:], atol=1e-4)


@pytest.mark.parametrize("limit", [3, 4])
def test_a_stop_string_may_begin_or_end_in_the_tokens_that_stay(tiny, limit):
    chat = tiny.chat(max_tokens=limit, ignore_eos=True, stop="bc")
    chat.send("Hi")
    choose(chat, 0, "a")
    reply = choose(chat, 1, "b")  # which is held back for a token
    assert reply.text == tiny.detokenize(reply.tokens)
    reply = choose(chat, 2, "c")
    assert (reply.text, reply.tokens, reply.finish_reason) == ("a", list(b"abc"), "stop")


def test_a_character_can_be_chosen_byte_by_byte_and_max_tokens_counts_what_stays(tiny):
    chat = tiny.chat(max_tokens=3, ignore_eos=True)
    chat.send("Hi")
    for position, token in enumerate("東".encode()):
        if stream := branch(chat, 1, position, exo.Alternative(token, "\ufffd", -1.0)):
            assert len(stream.result().tokens) == 3
    assert (chat.replies[0].text, chat.replies[0].finish_reason) == ("東", "length")
    chat.options["max_tokens"] = 2
    with pytest.raises(exo.RequestError, match="token 3 of the answer, and max_tokens is 2"):
        branch(chat, 1, 2, exo.Alternative(ord("a"), "a", -1.0))


def test_alternatives_that_were_found_under_other_conditions_are_refused(tiny, model):
    for name, value, words in [("system", "Be brief", "system prompt"), ("model", model, "model")]:
        chat = tiny.chat(max_tokens=2, ignore_eos=True)
        chat.send("Hi")
        setattr(chat, name, value)
        with pytest.raises(exo.RequestError, match=f"{words} changed after this answer.*Regenerate"):
            branch(chat, len(chat.messages) - 1, 0, exo.Alternative(ord("a"), "a", -1.0))


def test_a_branch_is_what_the_model_writes_after_the_chosen_token(tiny):
    chat = tiny.chat(max_tokens=5, top_logprobs=100, ignore_eos=True)
    first = chat.send("Hi")
    choice = next(each for each in first.top_logprobs[0][1:] if each.piece.isalpha())
    reply = branch(chat, 1, 0, choice).result()
    expected = tiny.generate([*tiny.tokenize(QUESTION), choice.token], max_tokens=4, ignore_eos=True)
    assert reply.tokens == [choice.token, *expected.tokens]
    np.testing.assert_allclose(reply.logprobs, [choice.logprob, *expected.logprobs], atol=1e-4)
    assert chat.messages == [*QUESTION, {"role": "assistant", "content": choice.piece + expected.text}]
    assert chat.cache.tokens == tiny.tokenize(QUESTION) + reply.tokens
    assert reply.usage.prompt_tokens + reply.usage.completion_tokens == len(chat.cache.tokens)
    chat.undo()
    assert chat.replies == [first]


@pytest.mark.parametrize(
    ("position", "parts"), [(2, ("Let me]An answer", "")), (5, ("Let me see.", "Seen]An answer"))]
)
def test_a_branch_goes_on_in_the_reasoning_or_in_the_text(model, position, parts):
    chat = model.chat(top_logprobs=1)
    chat.send("#T")
    reply = branch(chat, 1, position, exo.Alternative(ord("]"), "]", -1.0)).result()
    assert (reply.reasoning, reply.text) == parts


def test_an_end_token_ends_the_answer_and_drops_later_turns(tmp_path):
    folder = write_talker(tmp_path / "talker")
    (folder / "generation_config.json").write_text('{"eos_token_id": [257, 261]}')  # the second likeliest
    with exo.load(folder) as talker:
        chat = talker.chat(max_tokens=3, top_logprobs=2, temperature=0)
        end = chat.send("Hi").top_logprobs[2][1]
        chat.send("More")
        assert branch(chat, 1, 2, end) is None
        assert [each["content"].strip() for each in chat.messages] == ["Hi", "balo balo"]
        assert chat.replies[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("question", "position", "choice", "problem"),
    [
        ("#T", 0, (65, "A"), "belongs to a marker or a tool call"),
        ("#A", 1, (65, "A"), "belongs to a marker or a tool call"),
        ("#T", 2, (65, "</think>"), "marker of the chat's format"),
    ],
)
def test_what_cannot_be_continued_is_refused_and_changes_nothing(
    model, add, question, position, choice, problem
):
    chat = model.chat(tools=[add])
    chat.send(question)
    before = chat.messages
    with pytest.raises(exo.RequestError, match=problem):
        branch(chat, 1, position, exo.Alternative(*choice, -1.0))
    assert chat.messages == before
