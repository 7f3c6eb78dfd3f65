"""Alternatives that are computed afterwards are those that the answer had, or there are none."""

import json

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance.checkpoints import write_scripted
from tests.notebook.chat.page import RefusedError

pytestmark = pytest.mark.ranks_in_threads

OPTIONS = {"max_tokens": 12, "ignore_eos": True, "temperature": 1}
STEER = exo.Steer(1, np.random.default_rng(0).normal(0, 3, 64), positions=-1)


def assert_offers(page, position, reply, entry=1):
    choices = page.call("alternatives", entry=entry, position=position)["choices"]
    expected = reply.top_logprobs[position]
    assert [each["token"] for each in choices] == [each.token for each in expected]
    found = [each["probability"] for each in choices]
    np.testing.assert_allclose(found, np.exp([each.logprob for each in expected]), rtol=0.01)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"edits": [STEER]},
        {"edits": [exo.Hook(1, lambda rows: rows + np.random.normal(size=rows.shape))]},
        {"budget": exo.Budget("sinks", keep=8, every=3)},
    ],
    ids=["plain", "steered", "noisy", "budget"],
)
def test_an_answer_without_alternatives_gets_those_that_it_would_have_recorded(tiny, shown, more):
    chat = tiny.chat("Old", **OPTIONS)
    reply = chat.send("Hi", **more)
    recorded = tiny.chat("Old", **OPTIONS).send("Hi", seed=reply.seed, top_logprobs=8, **more)
    chat.system = "New"
    page = shown(chat)
    for position in (0, 5, 11):
        assert_offers(page, position, recorded)
    assert "system prompt changed" in page.call("alternatives", entry=1, position=0)["refusal"]


def test_budgets_with_arrays_can_be_compared(tiny, shown):
    chat = tiny.chat(**OPTIONS)
    for _ in range(2):
        chat.options["budget"] = exo.Budget("sinks", keep=np.full(4, 8))
        chat.send("Hi")
        assert len(chat.cache) < chat.cache.next_position
    assert not shown(chat).call("alternatives", entry=1, position=0)["refusal"].count("budget")


def test_none_are_shown_once_an_edit_does_something_else(tiny, shown):
    scale = np.ones(1)
    chat = tiny.chat(edits=[exo.Hook(1, lambda rows: rows + scale * np.arange(64))], **OPTIONS)
    chat.send("Hi", temperature=0)
    scale *= -1
    with pytest.raises(RefusedError, match="no longer gives this token the probability"):
        shown(chat).call("alternatives", entry=1, position=3)


def test_nor_if_the_token_is_still_nearly_certain(shown, tmp_path):
    shift = np.full(1, 0.15)  # the others share 0.0009 then, and 0.007 with 0.2
    with exo.load(write_scripted(tmp_path / "certain", {"]": ["One", " two"]})) as model:
        chat = model.chat(edits=[exo.Hook(-1, lambda rows: rows + shift * np.abs(rows).max())])
        chat.send("Hi")
        page = shown(chat)
        assert page.call("alternatives", entry=1, position=1)["choices"]
        shift[:] = 0.2
        with pytest.raises(RefusedError, match="no longer gives this token the probability"):
            page.call("alternatives", entry=1, position=1)


def test_a_reopened_chat_has_its_probabilities_and_can_branch(tiny, shown, tmp_path):
    chat = tiny.chat("Be brief", **OPTIONS)
    chat.send("One")
    reply = chat.send("Two", top_logprobs=8)
    clusters = shown(chat).settled()[3]["clusters"]
    chat.save(path := tmp_path / "chat.json")
    tiny.open_chat(path).save(path)
    page = shown(reopened := tiny.open_chat(path))
    assert page.call("tokens", entry=3) == clusters
    assert_offers(page, 4, reply, entry=3)
    token = next(each.token for each in reply.top_logprobs[4] if each.token < 256)
    page.call("branch", entry=3, position=4, token=token)
    page.settled()
    assert reopened.replies[0].tokens[:5] == [*reply.tokens[:4], token]


def test_a_reopened_chat_says_why_it_cannot(tiny, talker, shown, tmp_path):
    chat = tiny.chat(**OPTIONS)
    chat.send("Hi", edits=[STEER])
    chat.save(steered := tmp_path / "steered.json")
    chat = tiny.chat(**OPTIONS)
    chat.send("Hi")
    chat.save(path := tmp_path / "chat.json")
    saved, edited = json.loads(path.read_text()), tmp_path / "edited.json"
    saved["messages"][1]["content"] = "Something else"
    edited.write_text(json.dumps(saved))
    with_system = tiny.open_chat(path)
    with_system.system = "New"
    for other, why in [
        (talker.open_chat(path), "another model's"),
        (tiny.open_chat(path, edits=[STEER]), "with no edits"),
        (tiny.open_chat(steered, edits=[STEER]), "edits, which its file does not hold"),
        (with_system, "another system prompt"),
        (tiny.open_chat(edited), "not that of the tokens"),
        (tiny.chat(messages=chat.messages), "came as text"),
    ]:
        with pytest.raises(RefusedError, match=why):
            shown(other).call("alternatives", entry=1, position=1)
    assert shown(tiny.open_chat(path)).call("alternatives", entry=1, position=1)["choices"]


def test_an_answer_with_a_schema_shows_its_alternatives_and_offers_none(tiny, shown):
    chat = tiny.chat(schema={"enum": ["yes"]})
    chat.send("Hi")
    found = shown(chat).call("alternatives", entry=1, position=1)
    assert (len(found["choices"]), "schema" in found["refusal"]) == (8, True)
