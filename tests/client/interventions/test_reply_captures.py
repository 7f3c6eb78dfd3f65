"""Captures and Reads during generation and on a cache, and traces that stop early."""

import os
import pickle
import signal

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.interventions import captures
from exo_jupyter.conformance.checkpoints import END
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.notebook.widgets.inspector.trace import TraceInspector
from tests.client.interventions.test_traces import reference
from tests.support.caches import GREEDY, assert_close, ids
from tests.support.delays import steps_slowed

pytestmark = pytest.mark.ranks_in_threads

PROMPT = ids(10)
MATRIX = np.random.default_rng(0).normal(0, 0.2, (64, 3)).astype(np.float32)
SITES = ["embedding", "keys", "scores", "attention", "neurons", "residual"]


def features(rows):
    return rows @ MATRIX


def assert_has(trace, seen, rows=slice(None)):
    assert_close(trace.embedding, seen["embedding", 0][rows])
    for site in SITES[1:]:
        for layer, array in getattr(trace, site).items():
            assert_close(array, seen[site, layer][:, rows] if site in SITES[2:4] else seen[site, layer][rows])


def test_a_reply_has_a_row_for_each_token_of_its_prompt_and_its_own(model, tiny_folder):
    plain = model.generate(PROMPT, max_tokens=6, **GREEDY)  # it leaves a prefix, which must not be used
    assert (plain.trace, plain.reads) == (None, {})
    edits = [
        exo.Read(2, features),
        exo.Read([0, 3], lambda x: x.argmax(axis=1), name="top", positions="reply"),
    ]
    reply = model.generate(PROMPT, max_tokens=6, capture=SITES, edits=edits, **GREEDY)
    assert (reply.tokens, reply.trace.tokens) == (plain.tokens, PROMPT + plain.tokens)
    _, seen = reference(tiny_folder, reply.trace.tokens)
    assert_has(reply.trace, seen)
    assert_close(reply.reads["features"], seen["residual", 2] @ MATRIX)
    assert reply.reads["top"][3].tolist() == seen["residual", 3][10:].argmax(axis=1).tolist()
    assert_has(pickle.loads(pickle.dumps(reply)).trace, seen)
    assert "reads['top']" in reply.trace._repr_mimebundle_()["text/plain"]


def test_a_reply_that_stops_early_has_no_further_rows(model, tiny_folder):
    pieces = model.generate(PROMPT, max_tokens=20, **GREEDY).pieces
    stop = next(piece for piece in pieces[3:] if piece.isalnum() and piece not in pieces[:3])
    reply = model.generate(
        PROMPT, stop=stop, max_tokens=20, capture=SITES, layers=1, positions="reply", **GREEDY
    )
    assert reply.finish_reason == "stop"
    assert reply.trace.positions == list(range(10, 10 + len(reply.tokens)))
    assert_has(reply.trace, reference(tiny_folder, reply.trace.tokens)[1], slice(10, None))


def test_the_lens_of_a_reply_runs_it_again_with_its_edits(model):
    edits = [exo.Steer(1, MATRIX[:, 0], 30, positions="reply"), exo.Ablate(0, positions=-1)]
    trace = model.generate(PROMPT, max_tokens=4, capture=["heads", "logits"], edits=edits, **GREEDY).trace
    assert trace.lens(1).tokens[-1, :, 0].tolist() == trace.logits.argmax(axis=1).tolist()


def test_a_reply_from_a_cache_has_rows_from_its_last_token_on(model, tiny_folder):
    cache = model.prefill(PROMPT)
    reply = cache.generate(max_tokens=4, capture=SITES, edits=[exo.Read(3, features)], **GREEDY)
    assert (reply.trace.tokens, reply.trace.positions) == (cache.tokens, [9, 10, 11, 12, 13])
    logits, seen = reference(tiny_folder, cache.tokens)
    assert_has(reply.trace, seen, slice(9, None))
    assert_close(reply.reads["features"], seen["residual", 3][9:] @ MATRIX)
    cache.rewind(1)  # a Read is no part of the rows, so it need not run again
    assert_close(cache.logits(), logits[-2])


def test_rows_come_in_the_order_of_a_list_of_positions(model, tiny_folder):
    positions = [-1, 11, 3, 3]
    edits = [exo.Read(1, features, positions=positions)]
    reply = model.generate(PROMPT, max_tokens=2, capture=SITES, positions=positions, edits=edits, **GREEDY)
    _, seen = reference(tiny_folder, reply.trace.tokens)
    assert reply.trace.positions == [9, 11, 3, 3]
    assert_has(reply.trace, seen, [9, 11, 3, 3])
    assert_close(reply.reads["features"], seen["residual", 1][[9, 11, 3, 3]] @ MATRIX)


def test_the_rows_of_one_reply_can_be_patched_into_another(model):
    donor = model.generate(ids(10, 5), max_tokens=3, capture="residual", positions="reply", **GREEDY).trace
    options = {"max_tokens": 3, "edits": [exo.Patch(3, donor.residual, positions=slice(10, 13))], **GREEDY}
    reply = model.generate(PROMPT, capture="heads", **options)
    assert reply.tokens[1:] == donor.tokens[11:] == model.generate(PROMPT, **options).tokens[1:]
    assert_close(reply.trace.lens().probs[3, 10:], donor.lens().probs[3])


def test_an_edit_that_a_cache_remembers_keeps_its_place_among_those_of_a_reply(model):
    steer, halve = exo.Steer(1, MATRIX[:, 0], 30), exo.Hook(1, lambda x: x / 2)
    edits = [exo.Read(1, features, "a"), steer, exo.Read(1, features, "b"), halve, exo.Read(1, features, "c")]
    whole = model.generate(PROMPT, max_tokens=2, edits=edits, **GREEDY)
    reply = model.prefill(PROMPT, edits=[steer, halve]).generate(max_tokens=2, edits=edits, **GREEDY)
    for name in "abc":
        assert_close(reply.reads[name], whole.reads[name][9:])


def test_attribution_knows_of_the_edits_that_a_cache_remembers(model):
    cache = model.prefill(PROMPT, edits=[exo.Steer(1, MATRIX[:, 0], 30)])
    sites = ["embedding", "heads", "attention_output", "mlp_output", "residual", "logits"]
    parts = cache.fork().generate(max_tokens=1, capture=sites).trace.attribute(3, position=9)
    assert parts.total == pytest.approx(cache.logits()[3], abs=1e-4)
    assert abs(parts.rest_parts["edits"]) > 0.01


def test_a_reply_without_max_tokens_ends_where_its_captures_would_not_fit(model, monkeypatch):
    monkeypatch.setattr(captures, "room_for_arrays", lambda: 16 * 16 * 4 * 4)
    reply = model.generate(PROMPT, capture="attention", layers=0, **GREEDY)
    assert (reply.finish_reason, reply.trace.attention[0].shape) == ("length", (4, 16, 16))


def test_a_reply_without_tokens_has_captures_without_rows(model):
    end = exo.Steer(-1, 99 * np.eye(320)[END], site="logits")
    trace = model.generate(PROMPT, max_tokens=2, capture=SITES, positions="reply", edits=[end]).trace
    assert (trace.keys[2].shape, trace.scores[2].shape) == ((0, 2, 16), (4, 0, 10))
    assert "(0, 64)" in trace._repr_mimebundle_()["text/plain"]
    assert TraceInspector(trace).overview["positions"] == []
    with pytest.raises(exo.RequestError, match="has no rows"):
        trace.lens()


def test_a_chat_reads_each_turn_and_still_has_a_cache(model):
    chat = model.chat(edits=[exo.Read(1, features, positions="reply")], max_tokens=3, **GREEDY)
    assert [chat.send(text).reads["features"].shape for text in ("Hi", "More")] == [(3, 3)] * 2
    assert len(chat.cache) > 6


def test_a_budget_shows_in_the_attention_of_a_reply(model):
    budget = exo.Budget("recent", keep=4, every=1)
    weights = model.generate(
        PROMPT, max_tokens=5, budget=budget, capture="attention", **GREEDY
    ).trace.attention[2]
    assert (weights[0] > 0).sum(axis=1).tolist() == [*range(1, 11), 5, 5, 5, 5, 5]


def test_the_rows_of_a_reply_outlast_a_lost_rank(tiny_folder):
    with exo.load(tiny_folder, ranks=2, name="losing") as model:
        options = {"max_tokens": 150, "capture": SITES, "edits": [exo.Read(0, features)], **GREEDY}
        with steps_slowed():
            next(stream := model.stream(PROMPT, **options))
            stream.pause()
            os.kill(model.ranks[1].pid, signal.SIGKILL)
        stream.resume()
        with pytest.warns(exo.RestartWarning):
            reply = stream.result()
    _, seen = reference(tiny_folder, PROMPT + reply.tokens)
    assert_has(reply.trace, seen)
    assert_close(reply.reads["features"], seen["residual", 0] @ MATRIX)


@pytest.mark.parametrize("logits", [True, False])
def test_a_trace_on_a_cache_reads_its_rows_and_leaves_it(model, tiny_folder, logits):
    cache, plain, seen = model.prefill(PROMPT), Plain(tiny_folder), {}
    plain.extend(PROMPT)
    cache.evict([2, 3])
    plain.evict([2, 3])
    before = cache.keys(1), cache.logits(), len(model.caches())
    edit = exo.Ablate(0, positions=-1, site="mlp_output")

    def note(site, layer, x, positions):
        seen[site, layer] = x
        return x * (positions < 12)[:, None] if (site, layer) == ("mlp_output", 0) else None

    expected = plain.extend([5, 6, 7], note)
    trace = cache.trace([5, 6, 7], layers=1, edits=[edit], logits=logits)
    assert (trace.tokens, trace.positions) == ([*PROMPT, 5, 6, 7], [10, 11, 12])
    assert_close(trace.residual[1], seen["residual", 1])
    assert_close(np.delete(trace.attention[1], [2, 3], axis=2), seen["attention", 1])
    if logits:
        assert_close(trace.logits, expected)
    for old, new in zip(before, (cache.keys(1), cache.logits(), len(model.caches())), strict=True):
        assert np.array_equal(old, new)


def test_a_trace_on_a_cache_that_has_changed_does_not_run_again(model):
    cache = model.prefill(PROMPT)
    trace = cache.trace("more", capture=[])
    assert trace.lens(1).tokens[-1, :, 0].tolist() == trace.logits.argmax(axis=1).tolist()
    cache.evict([1])
    with pytest.raises(exo.RequestError, match=r"has changed since\. Keep the cache in a variable"):
        trace.lens()
    cache.free()
    with pytest.raises(exo.RequestError, match=r"has been freed since\. Keep the cache in a variable"):
        trace.attribute(5)


def test_a_second_run_that_fails_for_another_reason_does_not_blame_the_cache(model, tmp_path):
    def once(x):
        (tmp_path / "ran").touch(exist_ok=False)
        return x

    cache = model.prefill(PROMPT)
    trace = cache.trace([5], capture=[], edits=[exo.Hook(0, once)])
    with pytest.raises(exo.RequestError, match="FileExistsError") as caught:
        trace.lens()
    assert "Keep the cache" not in str(caught.value)


@pytest.mark.parametrize("layer", range(4))
def test_a_trace_without_logits_stops_after_the_last_layer_that_it_needs(model, tiny_folder, layer):
    later = [exo.Hook(range(layer + 1, 4), lambda _: 1 / 0)] if layer < 3 else []
    trace = model.trace(ids(600), capture="residual", layers=layer, logits=False, edits=later)
    assert_close(trace.residual[layer], model.trace(ids(600), capture="residual").residual[layer])
    assert not hasattr(trace, "logits")


def test_a_read_sees_the_edits_before_it_at_any_site(model):
    edits = [
        exo.Read(1, np.copy, name="before"),
        exo.Ablate(1),
        exo.Read(1, np.copy, name="after"),
        exo.Read(3, lambda weights: weights[:, :, 0].T, name="sink", site="attention", positions=[4, 2]),
        exo.Read(-1, lambda logits: logits.max(axis=1), name="best", site="logits"),
    ]
    reads = model.trace(PROMPT, capture=[], positions=0, logits=False, edits=edits).reads
    whole = model.trace(PROMPT, edits=edits[1:2])
    assert_close(reads["before"], model.trace(PROMPT).residual[1])
    assert not reads["after"].any()
    assert_close(reads["sink"], whole.attention[3][:, [4, 2], 0].T)
    assert_close(reads["best"], whole.logits.max(axis=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edits": [exo.Read(1, np.sum)]}, r"returned the shape \(\) for 10 tokens"),
        ({"edits": [exo.Read(1, lambda x: "text")]}, "returned str"),
        ({"edits": [exo.Read(1, lambda x: x @ x.T)]}, r"rows of the shape \(10,\), and then of \(1,\)"),
        ({"edits": [exo.Read(1, np.abs), exo.Read(2, np.abs)]}, "Two Reads are named 'absolute'"),
        ({"edits": [exo.Read(1, np.copy, site="scores", positions=slice(4))]}, "with the tokens first"),
        ({"edits": [exo.Patch(1, np.ones((2, 64)), positions="reply")]}, r"positions=slice\(10, 12\)"),
        ({"layers": 1}, "choose among captures"),
        ({"capture": "attention", "max_tokens": 150_000}, "This trace would take.*max_tokens="),
    ],
)
def test_a_mistake_in_a_reply_is_refused(model, options, message):
    with pytest.raises(exo.RequestError, match=message):
        model.generate(PROMPT, **{"max_tokens": 2} | options)
