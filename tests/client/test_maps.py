"""Traces and scores of many prompts, in one batch."""

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client import maps
from exo_jupyter.client.batch import Batch
from exo_jupyter.client.facade import inner
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.display.live.progress import _batch_view
from exo_jupyter.rank.llm.model_runner import ModelRunner
from tests.support.caches import assert_close, ids
from tests.support.delays import steps_slowed
from tests.support.engines import log_softmax
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

PROMPTS = [ids(2 + n % 9, n) for n in range(12)]


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, ranks=2, name="maps") as model:
        yield model


def steered(folder, prompt, layer=None, vector=0):
    """The reference's logits, and its residuals by layer."""
    residuals = {}

    def edit(site, at, values, positions):
        if site == "residual":
            residuals[at] = values + vector * (at == layer)
            return residuals[at]
        return None

    return Plain(folder).extend(prompt, edit), residuals


def test_each_prompt_gets_its_own_edits(model, tiny_folder):
    vectors = np.random.default_rng(0).normal(size=(len(PROMPTS), 64))
    edits = [[exo.Steer(n % 4, vector)] for n, vector in enumerate(vectors)]
    edits[3], edits[4], vectors[3:5] = [], None, 0
    traces = model.map_trace(iter(PROMPTS), capture="residual", positions=[-1, 0], edits=edits)
    scores = model.map_score(PROMPTS, edits=edits)
    for n, prompt in enumerate(PROMPTS):
        logits, residuals = steered(tiny_folder, prompt, n % 4, vectors[n])
        assert_close(traces[n].logits, logits[[-1, 0]])
        assert_close(traces[n].residual[2], residuals[2][[-1, 0]])
        assert_close(scores[n], log_softmax(logits)[range(len(prompt) - 1), prompt[1:]])


def test_one_list_of_edits_applies_to_all_though_it_is_as_long_as_the_prompts(model, tiny_folder):
    edits = [exo.Steer(1, np.ones(64)), exo.Hook(1, lambda x: x + 2)]
    for prompt, trace in zip(PROMPTS, model.map_trace(PROMPTS[:2], capture=[], edits=edits), strict=False):
        assert_close(trace.logits, steered(tiny_folder, prompt, 1, 3)[0])
    assert model.map_trace([]) == model.map_score([]) == []
    assert model.map_score([[7]])[0].shape == (0,)


@pytest.mark.parametrize("method", ["map_trace", "map_score"])
def test_prompts_with_edits_share_the_engines_passes(model, monkeypatch, method):
    widths, forward = [], ModelRunner._forward
    monkeypatch.setattr(
        ModelRunner, "_forward", lambda *given: widths.append(len(given[1])) or forward(*given)
    )
    edits = [[exo.Ablate(n % 4, heads=n % 3)] for n in range(100)]
    with steps_slowed():  # so that prompts arrive during a step
        getattr(model, method)([ids(4, n) for n in range(100)], edits=edits)
    assert max(widths) >= 8


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"edits": [[], []]}, "edits has a value for each of 2 prompts, but prompts has 3"),
        ({"edits": [[], [], exo.Ablate(0)]}, "mixes edits and lists"),
        ({"edits": [[], ["ablate"], []]}, r"(?s)edits must be.*prompts\[1\]"),
        ({"edits": [[], [], [exo.Ablate(9)]]}, r"(?s)no layer 9.*prompts\[2\]"),
        ({"edit": []}, "Did you mean 'edits'"),
        ({"progress": "yes"}, "progress must be True or False"),
    ],
)
@pytest.mark.parametrize("method", ["map_trace", "map_score"])
def test_bad_options_are_refused_by_name(model, method, options, complaint):
    with pytest.raises(exo.RequestError, match=complaint):
        getattr(model, method)(PROMPTS[:3], **options)


def test_traces_that_would_fill_the_memory_stop_with_those_that_fit(model, monkeypatch):
    each = 4 * (4 * 4 * 30 * 30 + 30 * 320)  # attention in four layers of four heads, and logits
    monkeypatch.setattr(maps, "room_for_arrays", lambda: 70 * each)
    assert len(model.map_trace([ids(30)] * 70, capture="attention")) == 70
    with pytest.raises(exo.RequestError, match=r"(?s)These 71 traces would take more.*harvest") as caught:
        model.map_trace([ids(30)] * 71, capture="attention")
    assert 7 <= sum(trace is not None for trace in caught.value.partial) <= 70
    eventually(lambda: inner(model).info().requests == 0)


def test_results_that_wait_for_their_turn_are_bounded_in_bytes(model):
    taken = []

    def calls():
        for n in range(8):
            taken.append(n)
            yield maps._ScoreCall(inner(model), ids(2 + n))

    batch = Batch(inner(model), "prompts", 8)
    with batch.running(False):
        for n, scores in enumerate(batch.in_order(calls(), lambda _: 2**28)):
            assert (len(scores), len(taken) <= n + 2) == (1 + n, True)
    assert len(taken) == 8


def test_the_bar_counts_what_was_done_before_and_does_without_a_total(model):
    known, endless = Batch(inner(model), "texts", 40, first=10), Batch(inner(model), "texts", None)
    for batch in known, endless:
        batch.count(5)
        batch.count(5)
    assert _batch_view(known, 0).text.startswith("█" * 6 + "░" * 14 + " 12 of 40 texts · 10 done before")
    assert _batch_view(endless, 0).text.startswith("2 texts · ")
