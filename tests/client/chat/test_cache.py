import numpy as np
import pytest

import exo_jupyter as exo

pytestmark = pytest.mark.ranks_in_threads


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    with exo.load(tiny_folder, ranks=2, name="chatting") as tiny:
        yield tiny


def test_the_cache_is_what_ran_and_a_copy_that_lasts_until_the_next_change(model):
    chat = model.chat()
    with pytest.raises(exo.RequestError, match="chat is empty"):
        _ = chat.cache
    chat.send("#T")
    assert chat.cache.text == "<s>[user]#T[assistant]T<think>Let me see.</think>Seen it."
    whole = chat.cache.tokens
    chat.cache.rewind(2)
    assert chat.cache.tokens == whole[:-2]
    chat.cache.free()
    assert chat.cache.tokens == whole
    chat.send("Next")
    assert chat.cache.text.endswith("Seen it.[user]Next[assistant]An answer")
    chat.system = "New"
    assert chat.cache.text == "<s>[system]New[user]#T[assistant]Seen it.[user]Next[assistant]An answer"


def test_a_chats_edits_shape_its_replies_and_its_cache_and_are_not_saved(tiny, tmp_path):
    edits = [exo.Steer(1, np.ones(64)), exo.Hook(2, lambda rows: 2 * rows)]
    options = {"max_tokens": 3, "ignore_eos": True}
    chat = tiny.chat(edits=edits, **options)
    reply, question = chat.send("Hi"), chat.messages[:1]
    np.testing.assert_allclose(
        reply.logprobs, tiny.generate(question, edits=edits, **options).logprobs, atol=1e-4
    )
    tokens = tiny.tokenize(question) + reply.tokens
    np.testing.assert_allclose(chat.cache.keys(3), tiny.prefill(tokens, edits=edits).keys(3), atol=1e-4)
    assert not np.allclose(chat.cache.keys(3), tiny.prefill(tokens).keys(3), atol=1e-2)
    with pytest.warns(exo.ChatWarning, match="edits is not saved"):
        chat.save(tmp_path / "chat.json")
    assert tiny.open_chat(tmp_path / "chat.json").options == options


@pytest.mark.parametrize("policy", ["sinks", "key_norm", "snapkv"])
def test_the_cache_holds_the_rows_that_a_budget_left_to_the_reply(tiny, policy):
    chat = tiny.chat(budget=exo.Budget(policy, keep=10, every=4), ignore_eos=True, temperature=0)
    longer = chat.send("Hello there", max_tokens=12, top_logprobs=5)
    chat.regenerate(max_tokens=11)
    assert len(chat.cache.positions_in(0, 0)) == 10 + 11 % 4
    logits = chat.cache.logits()
    logprobs = logits - np.logaddexp.reduce(logits)
    tokens, _, expected = zip(*longer.top_logprobs[11], strict=True)
    np.testing.assert_allclose(logprobs[list(tokens)], expected, atol=1e-4)
