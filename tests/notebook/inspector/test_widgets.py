"""The kernel's side of the inspector, on real ranks. The tests play the page."""

import base64
import dataclasses
import gc
import re
import weakref

import numpy as np
import pytest
from msgspec.structs import replace

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.display.clusters import label
from exo_jupyter.notebook.widgets.inspector import base
from exo_jupyter.notebook.widgets.inspector.actions import MAX_UNDO
from exo_jupyter.notebook.widgets.inspector.cache import CacheInspector
from exo_jupyter.notebook.widgets.inspector.readings import Band, CacheMeter, Focus
from exo_jupyter.notebook.widgets.inspector.spelling import candidate, unfinished
from exo_jupyter.notebook.widgets.inspector.trace import TraceInspector
from tests.notebook.inspector.page import Page, inspect, is_idle
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

TEXT = "The cat <b>sat</b> on a mat."


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, ranks=2, name="inspected") as model:
        yield model


def handles(model):
    return sum(each.kind == "handle" for each in model.caches())


def test_the_map_has_the_norms_and_the_attention_of_each_head(model):
    cache, trace = model.prefill(TEXT), model.trace(TEXT)
    page = inspect(cache)
    attention = np.stack(list(trace.attention.values()))
    keys, values = (np.stack([read(layer) for layer in range(4)]) for read in (cache.keys, cache.values))
    assert page.frame["pieces"] == trace.pieces
    assert [(rank["start"], rank["stop"]) for rank in page.frame["ranks"]] == [(0, 2), (2, 4)]
    np.testing.assert_allclose(page.values, np.linalg.norm(keys, axis=-1).mean(1), rtol=1e-3)
    page.focus(metric="values")
    page.focus(kv_head=1)
    np.testing.assert_allclose(page.values, np.linalg.norm(values[:, 1], axis=-1), rtol=1e-3)
    page.focus(metric="attention", head=3)
    np.testing.assert_allclose(page.values, attention[:, 3].sum(1), atol=0.02)
    page.focus(query=9, head=None)
    np.testing.assert_allclose(page.values[:, :10], attention[:, :, 9, :10].mean(1), atol=0.01)
    assert np.isnan(page.values[:, 10:]).all()

    page.focus(metric="keys", query=9, head=3)
    cache.evict([9])
    eventually(lambda: page.frame["title"] == "Key norm, head 1" and page.state == "current")


def test_the_chosen_head_carries_over_between_norms_and_attention(model):
    page = inspect(model.prefill(TEXT))  # query heads 2 and 3 read key-value head 1
    changes = [{"kv_head": 1}, {"query": 5}, {"head": 3}, {"query": None}, {"metric": "attention"}]
    for change, head in zip(changes, [1, 2, 3, 1, 3], strict=True):
        page.focus(**change)
        assert page.frame["focus"]["head"] == head


def test_tokens_that_share_a_character_are_sent_together(model):
    cache = model.prefill("a東京")  # a token for each byte
    page = inspect(cache)
    assert (page.frame["clusters"], page.frame["pieces"][2]) == ([[2, 5, "東"], [5, 8, "京"]], r"\xe6")
    page.act("evict", 3)
    assert page.frame["clusters"] == [[4, 7, "京"]]
    assert Page(TraceInspector(model.trace("a東"))).widget.overview["clusters"] == [[2, 5, "東"]]
    begun = unfinished([b"a", b"\xe6", b"\x9d"])
    assert [candidate(each, begun) for each in (b"\xb1", b"b")] == [r"東 (\xb1)", "b"]


@pytest.mark.parametrize(
    ("name", "positions"),
    [("evict", [2, 5, 6, 7, 8, 9, 20]), ("evict", [3, 4, 5, 6]), ("rewind", [4, 11]), ("fork", [7])],
)
def test_the_python_that_is_shown_repeats_the_action(model, name, positions):
    mine, theirs = ({"kv": model.prefill(TEXT, reuse=False)} for _ in range(2))
    before, size = theirs["kv"].logits(), mine["kv"].nbytes
    outcome = inspect(mine["kv"], mine).act(name, *positions)
    exec(outcome["code"], theirs)
    changed = "kv_fork" if name == "fork" else "kv"
    kept = sorted({*range(29)} - {*positions}) if name == "evict" else list(range(positions[-1] + 1))
    assert mine[changed].positions == theirs[changed].positions == kept
    assert outcome["bytes"] == {"before": None if name == "fork" else size, "after": mine[changed].nbytes}
    shown = outcome["next"]["tokens"]
    for side, logits in (("before", before), ("after", theirs[changed].logits())):
        probs = np.exp(logits) / np.exp(logits).sum()
        likeliest = max(shown, key=lambda token, side=side: token[side])
        assert likeliest["piece"] == label(*inner(model).token_bytes([int(probs.argmax())]))
        assert likeliest[side] == pytest.approx(probs.max(), rel=1e-3)


@pytest.mark.parametrize("name", ["rewind", "fork"])
@pytest.mark.parametrize("evicted", [[12, 13], range(12, 29)], ids=["in the middle", "to the end"])
def test_evicted_tokens_after_the_selection_go_too(model, name, evicted):
    mine, theirs = ({"kv": model.prefill(TEXT)} for _ in range(2))
    for each in (mine, theirs):
        each["kv"].evict(evicted)
    page = inspect(mine["kv"], mine)
    for text in (page.frame["note"], theirs["kv"]._repr_mimebundle_()["text/plain"]):
        assert ("The last token, at position 28, is evicted" in text) == (28 in evicted)
    exec(page.act(name, 10, 11)["code"], theirs)
    for each in (mine, theirs):
        changed = each["kv_fork" if name == "fork" else "kv"]
        assert changed.next_position == 12
        np.testing.assert_allclose(changed.logits(), model.logits(TEXT)[11], atol=1e-3)


def test_undo_restores_the_users_own_object_a_bounded_number_of_times(model):
    cache = model.prefill(TEXT)
    page, history = inspect(cache, {"kv": cache}), []
    for position in range(1, MAX_UNDO + 2):
        history.append((cache.positions, cache.logits(), cache.nbytes))
        page.act("evict", position)
    assert handles(model) == 1 + MAX_UNDO
    for positions, logits, nbytes in history[:0:-1]:
        page.act("undo")
        assert (cache.positions, cache.nbytes) == (positions, nbytes)
        np.testing.assert_array_equal(cache.logits(), logits)
    assert "nothing to undo" in page.act("undo")["error"]
    assert handles(model) == 2  # with kv_before, which the code names
    page.act("evict", 5)
    assert "has changed since" in page.call("release", seen="another")["error"]
    page.call("release", seen=page.frame["version"])
    eventually(lambda: handles(model) == 1)
    assert len(cache.generate(max_tokens=2, ignore_eos=True).tokens) == 2


def test_a_change_from_python_is_shown_and_cannot_be_undone_away(model):
    cache = model.prefill(TEXT)
    page = inspect(cache)
    page.act("evict", 3)
    seen = page.frame["version"]
    cache.extend("!")
    eventually(lambda: page.frame["pieces"][-1] == "!" and page.widget.undo["steps"] == 0)
    assert "has changed since" in page.act("evict", 4, seen=seen)["error"]
    assert "every row" in page.act("evict", *cache.positions)["error"]
    assert handles(model) == 1
    cache.rewind(len(cache))
    eventually(lambda: "is empty" in page.frame["problem"])
    cache.free()
    eventually(lambda: page.state == "gone" and "freed" in page.note)


def test_it_follows_a_generation_and_measures_attention_afterwards(model):
    cache = model.prefill(TEXT)
    page = inspect(cache)
    page.focus(metric="attention")
    with cache.stream(ignore_eos=True, max_tokens=100_000) as stream:
        eventually(lambda: len(page.frame["pieces"]) > 29)
        assert (page.state, page.widget.growth) == ("updating", "generating")
        assert page.frame["focus"]["metric"] == "keys"
        assert "is generating" in page.act("fork", settle=False)["error"]
    eventually(is_idle)
    assert len(page.frame["pieces"]) == 29 + len(stream.result().tokens)
    assert (page.frame["focus"]["metric"], page.widget.growth, page.state) == ("attention", "", "current")


def test_a_row_that_a_head_lacks_is_absent_and_left_out_of_the_mean(model):
    cache = model.prefill(TEXT)
    page = inspect(cache)
    cache.evict([3, 4], layers=[1], heads=[0])
    cache.evict([4], layers=[1])
    cache.write(1, keys=np.full((2, 29, 16), 0.5))
    eventually(is_idle)
    assert page.frame["title"] == "Key norm, mean of the heads that hold a row"
    np.testing.assert_allclose(page.values[1, 2:6], [2, 2, np.nan, 2])
    assert page.lacking[1, 2:6].tolist() == [0, 1, 2, 0]

    received = cache.attention_received(1)[0]
    page.focus(metric="attention")
    np.testing.assert_allclose(page.values[1, 3:5], [received[2:, 3].mean(), np.nan], rtol=1e-5)
    assert page.lacking[1, 2:6].tolist() == [0, 2, 4, 0]
    for head, absent in ((1, [[1, 3], [1, 4]]), (2, [[1, 4]])):
        page.focus(metric="attention", head=head)
        assert np.argwhere(np.isnan(page.values)).tolist() == np.argwhere(page.lacking).tolist() == absent

    saved, shown = page.widget.saved(), cache._repr_mimebundle_()
    for text in (page.frame["per_head"], saved["text/html"], shown["text/plain"], repr(cache)):
        assert "27 to 29 rows per head" in text


def test_it_follows_a_budget_and_a_pause(model):
    cache = model.prefill(TEXT)
    page, frames = inspect(cache), []
    page.focus(metric="attention")
    page.widget.observe(lambda change: frames.append(change.new), "frame")
    budget = exo.Budget("snapkv", keep=12, every=3)
    with cache.stream(ignore_eos=True, max_tokens=100_000, budget=budget) as stream:
        eventually(lambda: page.frame["length"] > 48)
        stream.pause()
        eventually(lambda: (page.widget.growth, page.state) == ("paused", "current"))
        assert "resume()" in page.act("fork", settle=False)["error"]
    eventually(is_idle)
    assert (page.frame["length"], page.frame["focus"]["metric"]) == (cache.next_position, "attention")
    assert page.frame["per_head"] == "12 rows per head"
    assert not any(frame["problem"] for frame in frames)


def test_without_a_view_it_does_nothing_and_lets_go(model, monkeypatch):
    cache = model.prefill(TEXT)
    page = inspect(cache, namespace := {})
    page.act("evict", 3)
    page.send("bye")
    cache.extend("!")
    assert is_idle()
    assert page.frame["pieces"][-1] == "."
    page.send("hello")
    assert page.frame["pieces"][-1] == "!"

    del cache, namespace["cache"]
    page.act("evict", 4)  # the output alone keeps it
    del namespace["cache"]
    assert handles(model) == 2
    monkeypatch.setattr(base, "GRACE_SECONDS", 0)
    page.send("bye")
    eventually(lambda: handles(model) == 0 and page.widget.comm is None)


def test_outputs_that_no_page_has_seen_keep_only_the_newest_caches(model):
    Page.opened += [CacheInspector(model.prefill(TEXT), {}) for _ in range(11)]
    eventually(lambda: handles(model) == 8)
    eventually(lambda: "dropped" in Page.opened[0]._subject["note"])


@pytest.mark.parametrize("capture", [None, "attention"])
def test_a_trace_has_each_head_and_the_lens_in_pages(model, capture):
    trace = model.trace(TEXT * 2, capture=capture)
    page, lens = Page(TraceInspector(trace)), trace.lens()
    page.call("head", layer=2, head=3)
    assert page.widget.detail["weights"] == trace.attention[2][3].tobytes()
    for number, rows in enumerate([slice(25, 57), slice(0, 25)]):
        page.call("lens", page=number)
        assert page.widget.lens["positions"] == trace.positions[rows]
        probs = np.frombuffer(page.widget.lens["probs"], "<f4")
        np.testing.assert_allclose(probs, lens.probs[:, rows].ravel(), atol=1e-4)
    alive = weakref.ref(trace)
    del trace
    page.widget.close()
    eventually(lambda: alive() is None)


def test_a_trace_without_attention_says_how_to_get_it(model):
    page = Page(TraceInspector(model.trace(TEXT, capture=[])))
    assert "capture=['attention']" in page.widget.overview["problem"]


def test_the_ranks_of_a_tensor_split_share_a_band(model):
    reading = CacheMeter().read(model.prefill(TEXT), Focus())
    assert [band.ranks for band in reading.bands] == ["rank 0", "rank 1"]
    ranks = tuple(replace(rank, start=0, stop=4, host=f"h{rank.rank}") for rank in reading.model.ranks)
    split = dataclasses.replace(reading, model=replace(reading.model, ranks=ranks))
    assert split.bands == [Band(0, 4, 0, "ranks 0-1", "h0, h1")]


def test_the_saved_copy_has_a_picture_and_the_text(model):
    cache = model.prefill(TEXT)
    page = inspect(cache)
    first = page.widget.saved()
    page.act("evict", 3, 4)
    copies = [first, page.widget.saved()]
    pictures = [base64.b64decode(re.search('base64,([^"]+)', each["text/html"])[1]) for each in copies]
    assert all(picture.startswith(b"\x89PNG") for picture in pictures)
    assert pictures[0] != pictures[1]
    assert "Th [2 evicted] cat <b>sat" in copies[1]["text/plain"]
    assert "&lt;" in copies[1]["text/html"]
    assert "<b>sat" not in copies[1]["text/html"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_inspector_that_could_not_be_made_leaves_no_second_traceback(model):
    cache = model.prefill(TEXT)
    cache.free()
    with pytest.raises(exo.RequestError, match="has been freed"):
        CacheInspector(cache, {})
    gc.collect()
