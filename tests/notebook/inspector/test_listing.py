"""The Python that the inspector shows is run: at once, again, and in a notebook that has not done it yet."""

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.chat.chat import read_conversation
from tests.notebook.inspector.page import inspect

pytestmark = pytest.mark.ranks_in_threads

TEXT = "The cat sat on a mat."


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, name="listed") as model:
        yield model


@pytest.mark.parametrize("holder", ["variable", "list", "dict", "nothing", "Out", "chat"])
def test_it_runs_and_repeats_each_action_on_the_cache_that_is_shown(model, holder):
    other, chat = model.prefill("Another"), model.chat(messages=[{"role": "user", "content": TEXT}])
    cache = read_conversation(chat).cache if holder == "chat" else model.prefill(TEXT)
    held = {"variable": {"kv": cache}, "list": {"kv": [other, cache]}, "dict": {"kv": {"{a}": cache}}}
    namespace = {"cache": other, "chat": chat, "Out": {1: cache}} | held.get(holder, {})
    page, whole, logits = inspect(cache, namespace), cache.positions, cache.logits()

    evicted = page.act("evict", 3, 4)
    assert evicted["named"] == {"nothing": "cache2", "Out": "cache2", "chat": "chat_cache"}.get(holder, "")
    undo = page.act("undo")["code"]
    rewind = page.act("rewind", 9)["code"]
    fork = page.act("fork", 5)["code"]
    (variable,) = [name for name in namespace if name.endswith("_fork")]
    del namespace[variable]
    steps = [(rewind, whole[:10]), (undo, whole), (evicted["code"], whole[:3] + whole[5:]), (undo, whole)]
    for code, positions in [*steps, (fork, whole)]:
        for _ in range(2):
            exec(code, namespace)
            assert cache.positions == positions
    np.testing.assert_array_equal(cache.logits(), logits)
    assert (namespace[variable].positions, len(other)) == (whole[:6], 8)
    assert len(chat.cache) == chat.cache.next_position


def test_it_follows_the_variables_from_cell_to_cell(model):
    cache = model.prefill(TEXT)
    page = inspect(cache, namespace := {"kv": cache})
    assert page.act("evict", 3)["code"] == "kv.evict([3], missing_ok=True)"
    namespace.update(kv=model.prefill("Another"), old=cache)
    page.widget._after_cell(None)
    assert page.widget.outcome["code"] == "old.evict([3], missing_ok=True)"
    del namespace["old"]
    page.widget._after_cell(None)
    assert (page.widget.outcome["code"], page.widget.outcome["is_nameless"], len(namespace)) == ("", True, 1)
    page.call("name")
    assert (page.widget.outcome["code"][:12], namespace["cache"]) == ("cache.evict(", cache)

    assert page.act("undo")["code"].endswith("cache.copy_from(cache_before)")
    namespace["cache_before"] = "mine"
    page.widget._after_cell(None)
    assert not page.widget.outcome["code"]
    page.act("evict", 3)
    assert page.act("undo")["code"].endswith("cache.copy_from(cache_before2)")
    assert namespace["cache_before"] == "mine"

    namespace["cache_before2"].extend(" Work")
    page.widget._after_cell(None)
    assert not page.widget.outcome["code"]
    page.act("evict", 3)
    page.act("undo")
    assert namespace["cache_before2"].text.endswith(" Work")


def test_what_the_code_calls_still_refuses_mistakes(model, tiny_folder):
    cache, freed = model.prefill(TEXT), model.prefill(TEXT)
    cache.evict([-1, 3])
    cache.evict([-1, 3, -2], missing_ok=True)
    with pytest.raises(exo.RequestError, match="no row at position 22: it ends at 21"):
        cache.evict([22], missing_ok=True)
    freed.free()
    for target, source in ((cache, freed), (freed, cache)):
        with pytest.raises(exo.RequestError, match="has been freed"):
            target.copy_from(source)
    with exo.load(tiny_folder, name="other") as other, pytest.raises(exo.RequestError, match="different"):
        cache.copy_from(other.prefill(TEXT))
    assert cache.positions == [0, 1, 2, *range(4, 20)]
