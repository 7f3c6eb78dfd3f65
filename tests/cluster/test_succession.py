"""A handle goes on with its model when that is loaded again, and with no other."""

import os
import queue
import signal

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.conformance import checkpoints
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

GREEDY = {"max_tokens": 6, "ignore_eos": True}


def test_a_model_and_its_chat_go_on_with_the_same_model_but_its_caches_do_not(tiny_folder):
    model = exo.load(tiny_folder)
    chat, cache, logits = model.chat(**GREEDY), model.prefill("Hello"), model.logits("Hello")
    first, handles = chat.send("Hi").tokens, {model}
    model.unload()
    with pytest.raises(exo.RequestError, match=r"was unloaded\. Load it again"):
        chat.send("Again")

    again = exo.load(tiny_folder, ranks=2, context=100)
    assert chat.regenerate().tokens == first
    np.testing.assert_allclose(model.logits("Hello"), logits, atol=1e-5)
    assert (model.status, model.context, again in handles) == ("ready", 100, True)
    assert chat.cache.tokens[-len(first) :] == first
    with pytest.raises(exo.RequestError, match=r"loaded again since\. Make another"):
        cache.logits()
    model.unload()
    assert again.status == "stopped"


@pytest.mark.ranks_in_processes
def test_a_handle_tells_how_the_load_that_it_went_on_with_has_ended(tiny_folder):
    model, heard = exo.load(tiny_folder), queue.SimpleQueue()
    model.unload()
    with exo.load(tiny_folder, restarts=0) as again:
        os.kill(again.ranks[0].pid, signal.SIGKILL)
        eventually(lambda: again.status == "failed")
        call = inner(model).watch(heard.put)
        assert "killed by signal 9" in heard.get(timeout=60).note
        call.cancel()
        assert (model.status, inner(model).info().id) == ("failed", inner(again).info().id)
        with pytest.raises(exo.ExoError, match="killed by signal 9"):
            model.logits("Hello")


def test_a_with_block_unloads_only_what_it_started(tiny_folder):
    with exo.load(tiny_folder) as model:
        model.unload()
        again = exo.load(tiny_folder)
    assert again.status == "ready"
    again.unload()


@pytest.mark.parametrize("change", ["bits", "files", "forgotten"])
def test_another_model_never_answers_for_a_handle_and_the_remedy_works(tmp_path, change):
    folder = checkpoints.write_random(tmp_path / "mine")
    os.utime(folder / "model.safetensors", (1e9, 1e9))
    model = exo.load(folder)
    chat = model.chat(**GREEDY)
    model.unload()
    if change == "files":
        os.utime(folder / "model.safetensors", (1e9, 1e9 + 0.5))  # as of the next checkpoint of a loop
    elif change == "forgotten":
        inner(model)._first_id = "0" * 16  # as when the Manager no longer remembers that load
    with exo.load(folder, cache_bits=None if change == "files" else 16) as other:
        assert (model.status, model == other) == ("stopped", False)
        with pytest.raises(exo.RequestError, match="was replaced by another") as refusal:
            chat.send("Hi")
        said = {"bits": "It had cache_bits=None.", "files": "It had other files.", "forgotten": "another. To"}
        assert said[change] in str(refusal.value)
        model.unload()
        exec(str(refusal.value).split("`")[3], {"exo": exo, "chat": chat})
        assert len(chat.send("Hi").tokens) == 6


def test_a_watcher_hears_of_each_change(tiny_folder):
    model, heard = exo.load(tiny_folder), queue.SimpleQueue()

    def until(state, offers=()):
        while True:
            now = heard.get(timeout=60)
            if (now.state, tuple(each.name for each in now.offers)) == (state, offers):
                return now

    call = inner(model).watch(heard.put)
    before = until("current")
    model.unload()
    assert "was unloaded" in until("gone").note
    with exo.load(tiny_folder, name="other"):
        until("gone", ("other",))
    with exo.load(tiny_folder):
        assert until("current").load_id not in ("", before.load_id)
    call.cancel()
