"""Gradients through the public API, against finite differences of the plain reference in float64."""

import gc
import os
import pickle
import signal
import threading
from collections.abc import Mapping

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.engines.mlx.gradients import Backpropagator
from exo_jupyter.rank.interventions.gradients import ShardGradient
from exo_jupyter.rank.llm import gradients as rank_gradients
from tests.support.caches import WINDOWED, assert_close, ids, write_architecture
from tests.support.engines import log_softmax, needs_cpu

pytestmark = pytest.mark.ranks_in_threads

SITES = ["embedding", "queries", "keys", "values", "scores", "attention", "heads", "attention_output"]
SITES += ["residual_mid", "neurons", "mlp_output", "residual"]
PROMPT = ids(20)  # beyond the window
VECTOR = np.random.default_rng(0).normal(0, 1, 64).astype(np.float32)
UNIT = VECTOR / np.linalg.norm(VECTOR)
METRIC = exo.LogitDiff(5, 9)


def logit_diff(logits, seen):
    return logits[-1, 5] - logits[-1, 9]


def losses(logits, tokens=PROMPT):
    return -log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write_random(tmp_path_factory.mktemp("gradients") / "windowed", **WINDOWED)


@pytest.fixture(scope="module")
def model(folder):
    with exo.load(folder, engine="mlx", split=[1, 2, 1]) as model:
        yield model


def measured(folder, tokens, metric, edits, point=None, change=0):
    """`edits` has a function of the values for some points. `change` is added after it."""
    seen = {}

    def edit(site, layer, values, positions):
        values = edits.get((site, layer), lambda same: same)(values)
        return seen.setdefault((site, layer), values + change if (site, layer) == point else values)

    return metric(edit("logits", 3, Plain(folder).extend(tokens, edit), None), seen)


def check(trace, folder, metric, sites, edits=None, layers=(0, 2)):
    """Each gradient must give the reference's slope along a random direction."""
    noise, given = np.random.default_rng(1), (folder, trace.tokens, metric, edits or {})
    assert trace.metric == pytest.approx(measured(*given), abs=1e-4)
    for site in (site for site in sites if site != "attention"):
        found, captured = getattr(trace.gradients, site), getattr(trace, site)
        if not isinstance(found, Mapping):
            found, captured = ({3 * (site == "logits"): each} for each in (found, captured))
        assert list(found) == list(captured)
        for layer in [layer for layer in found if layer in layers or len(found) == 1]:
            gradient = found[layer]
            assert (gradient.shape, gradient.dtype) == (captured[layer].shape, np.float32)
            direction = noise.standard_normal(gradient.shape)
            ahead, behind = (measured(*given, (site, layer), step * direction) for step in (1e-6, -1e-6))
            allowed = 1e-3 * float(np.linalg.norm(gradient)) + 1e-7
            assert (gradient * direction).sum() == pytest.approx((ahead - behind) / 2e-6, abs=allowed), site


def test_every_site_has_its_gradient(model, folder):
    trace = model.trace(PROMPT, capture=SITES, gradient=METRIC)
    check(trace, folder, logit_diff, [*SITES, "logits"])
    np.testing.assert_array_equal(trace.logits, model.trace(PROMPT, capture=SITES).logits)


def test_the_gradient_by_a_weight_is_that_by_its_head_times_the_value(model):
    """That holds at a masked place too, as in PyTorch. A masked score has no gradient."""
    faint = np.zeros((4, 20), np.float32)
    faint[:, 3] = -500
    edits = [exo.Steer(2, faint, site="scores", positions=[10]), exo.Mask(2, queries=[10], keys=[4])]
    sites = ["values", "scores", "attention", "heads"]
    trace = model.trace(PROMPT, capture=sites, layers=2, edits=edits, gradient=exo.Loss())
    expected = np.einsum("qhd,khd->hqk", trace.gradients.heads[2], trace.values[2].repeat(2, axis=1))
    masked = trace.scores[2] == -np.inf
    assert not trace.attention[2][:, 10, 3].any()
    assert masked[:, 10, 4].all()
    np.testing.assert_allclose(trace.gradients.attention[2], expected, atol=1e-6)
    assert not trace.gradients.scores[2][masked].any()


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        (exo.LogitDiff("a", 7, position=4), lambda logits, _: logits[4, 97] - logits[4, 7]),
        (exo.LogProb("b", position=-3), lambda logits, _: log_softmax(logits)[-3, 98]),
        (exo.Loss(), lambda logits, _: losses(logits).mean()),
        (exo.Loss(position=slice(12, None)), lambda logits, _: losses(logits)[12:].mean()),
        (exo.Loss(position=[7, 2]), lambda logits, _: losses(logits)[[2, 7]].mean()),
        (exo.Direction(1, VECTOR, position=6), lambda _, seen: seen["residual", 1][6] @ VECTOR),
    ],
    ids=lambda each: repr(each) if not callable(each) else "",
)
def test_each_metric(metric, reference, model, folder, monkeypatch):
    monkeypatch.setattr(rank_gradients, "MAX_LOGITS_PER_STEP", 320 * 8)
    trace = model.trace(PROMPT, capture="residual", gradient=metric)
    check(trace, folder, reference, ["residual", "logits"], layers=range(4))


def test_a_prompt_may_have_one_token_or_several_chunks(model, folder):
    for prompt in [7], ids(300):
        check(model.trace(prompt, capture="embedding", gradient=METRIC), folder, logit_diff, ["embedding"])


@pytest.mark.parametrize("metric", [METRIC, exo.Direction(2, VECTOR)], ids=repr)
def test_options_choose_among_the_same_gradients(metric, model):
    sites, rows = ["attention", "residual"], [19, 3, 3]
    whole = model.trace(PROMPT, capture=sites, gradient=metric)
    part = model.trace(PROMPT, capture=sites, layers=1, positions=rows, logits=False, gradient=metric)
    assert part.metric == pytest.approx(whole.metric, abs=1e-4)
    assert_close(part.gradients.residual[1], whole.gradients.residual[1][rows])
    assert_close(part.gradients.attention[1], whole.gradients.attention[1][:, rows])
    assert model.trace(PROMPT, capture=[], logits=False, gradient=metric).metric == pytest.approx(
        whole.metric, abs=1e-4
    )
    with pytest.raises(exo.RequestError, match=r"capture=\['logits'\]"):
        _ = part.gradients.logits


def replaced(place, new):
    def edit(values):
        values[place] = new
        return values

    return edit


EDITS = {
    exo.Steer(0, VECTOR, site="mlp_output"): {("mlp_output", 0): lambda x: x + VECTOR},
    exo.Ablate(1, heads=[2]): {("heads", 1): replaced(np.s_[:, 2], 0)},
    exo.Ablate(1, site="keys", heads=[1], positions=[5]): {("keys", 1): replaced(np.s_[5, 1], 0)},
    exo.Patch(1, VECTOR, positions=[17]): {("residual", 1): replaced(17, VECTOR)},
    exo.Mask(2, heads=[1], queries=[-1], keys=[18]): {("scores", 2): replaced(np.s_[1, -1, 18], -np.inf)},
    exo.Project(2, VECTOR): {("residual", 2): lambda x: x - np.outer(x @ UNIT, UNIT)},
    exo.Clamp(3, VECTOR, 2, site="residual_mid"): {
        ("residual_mid", 3): lambda x: x - np.outer(x @ UNIT - 2, UNIT)
    },
    exo.Patch(-1, np.zeros(320), site="logits", positions=[8]): {("logits", 3): replaced(8, 0)},
}


def check_edits(model, folder, sites):
    trace = model.trace(PROMPT, capture=sites, edits=list(EDITS), gradient=exo.Loss())
    edits = {point: edit for each in EDITS.values() for point, edit in each.items()}
    check(trace, folder, lambda logits, _: losses(logits).mean(), [*sites, "logits"], edits, range(4))


def test_gradients_pass_back_through_edits(model, folder):
    check_edits(model, folder, ["embedding", "heads", "residual"])


def test_noise_is_the_same_on_the_way_back(model, folder):
    clean = model.trace(PROMPT, layers=1)
    trace = model.trace(PROMPT, capture="residual", edits=[exo.Noise(1, std=0.5)], gradient=METRIC)
    noise = trace.residual[1] - clean.residual[1]
    check(trace, folder, logit_diff, ["residual"], {("residual", 1): lambda x: x + noise})


def test_no_function_is_called_again_and_none_is_passed(model, folder):
    calls = []

    def counted(values):
        calls.append(0)
        return np.tanh(values) * len(calls)

    edits = [exo.Hook(1, counted, site="heads"), exo.Read(2, lambda x: x[:, 0], name="first")]
    sites = ["heads", "mlp_output"]
    trace = model.trace(PROMPT, capture=sites, layers=[1, 2], edits=edits, gradient=METRIC)
    check(trace, folder, logit_diff, sites, {("heads", 1): np.tanh}, layers=[1, 2])
    assert trace.reads["first"].shape == (20,)
    with pytest.raises(exo.RequestError, match="by 'keys' of layer 1 would have to pass the Hook at 'heads'"):
        model.trace(PROMPT, capture="keys", layers=[1, 2], edits=edits, gradient=METRIC)
    model.trace(PROMPT, edits=edits, gradient=exo.Direction(0, VECTOR))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda: exo.LogProb("ab"), r"must be one token, but 'ab' is 2: 'a' \(97\), 'b' \(98\)"),
        (lambda: exo.LogProb(""), "empty string"),
        (lambda: exo.LogitDiff(1, 2.5), "minus must be a token's id"),
        (lambda: exo.LogProb(320), "320"),
        (lambda: exo.LogProb(-1), "-1"),
        (lambda: exo.LogProb(1, position=20), "Position 20 would never be run"),
        (lambda: exo.Loss(position=-1), "follows position 19, but that is the prompt's last"),
        (lambda: exo.Loss(position=[]), "not empty"),
        (lambda: exo.Direction(4, VECTOR), "no layer 4"),
        (lambda: exo.Direction(0, VECTOR[:5]), r"the shape \(5,\), but a residual has \(64,\)"),
        (lambda: exo.Direction(0, VECTOR * np.nan), "finite"),
        (lambda: exo.Loss, r"gradient must be exo.LogitDiff\(...\)"),
    ],
)
def test_a_bad_metric_is_refused(metric, message, model):
    with pytest.raises(exo.RequestError, match=message):
        model.trace(PROMPT, gradient=metric())


def test_gradients_are_shown_copied_and_batched(model):
    trace, _ = model.map_trace([PROMPT, PROMPT[:5]], gradient=METRIC, progress=False)
    copy = pickle.loads(pickle.dumps(trace))
    alone = model.trace(PROMPT, gradient=METRIC)
    np.testing.assert_allclose(
        np.array(copy.gradients.residual), np.array(alone.gradients.residual), atol=1e-5
    )
    assert "by attention, residual, logits" in repr(trace.gradients)
    assert "gradients.residual[layer]" in trace.gradients._repr_mimebundle_()["text/html"]
    assert f"metric {trace.metric:.6g}" in trace._repr_mimebundle_()["text/plain"]
    with pytest.raises(exo.RequestError, match="Trace again with gradient="):
        _ = model.trace(PROMPT).gradients


def during_backward(monkeypatch, layer, action):
    """Call `action` once, as a rank is about to go back through `layer`. Returns the layers so far."""
    answer, layers = ShardGradient.answer, []

    def spy(self, engine, query):
        layers.append(query.layer)
        if query.layer == layer and layers.count(layer) == 1:
            action()
        return answer(self, engine, query)

    monkeypatch.setattr(ShardGradient, "answer", spy)
    return layers


def test_an_interrupt_ends_the_backward_pass_and_frees_what_it_kept(model, monkeypatch):
    gc.collect()  # other files' engines
    interrupted = threading.Event()

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait(30)

    layers = during_backward(monkeypatch, 2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.trace(PROMPT, gradient=METRIC)
    model.detokenize([1])  # rank 0 has now heard of it
    interrupted.set()
    model.logits(PROMPT)
    assert layers == [3, 3, 2]
    assert not any(each._kept for each in gc.get_objects() if type(each) is Backpropagator)


def test_a_gradient_outlasts_a_lost_rank(model, folder, monkeypatch):
    pid = model.ranks[1].pid
    layers = during_backward(monkeypatch, 2, lambda: os.kill(pid, signal.SIGKILL))
    with pytest.warns(exo.RestartWarning):
        trace = model.trace(PROMPT, capture="residual", gradient=exo.Loss())
    assert layers.count(2) == 2
    check(trace, folder, lambda logits, _: losses(logits).mean(), ["residual"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        pytest.param(
            {"engine": "cpu", "strategy": "tensor", "ranks": 2}, "cpu engine has no", marks=needs_cpu
        ),
        ({"engine": "mlx", "cache_bits": 8, "hosts": [exo.Host("localhost", memory="4GB")]}, "cache_bits"),
    ],
)
def test_a_refusal_gives_the_line_that_loads_the_model_with_gradients(options, reason, folder):
    with exo.load(folder, name="it's", context=64, **options) as first:
        ranks = len(first.ranks)
        with pytest.raises(exo.RequestError, match=reason) as refusal:
            first.trace(PROMPT, gradient=METRIC)
        names = {"exo": exo}
        exec(str(refusal.value).splitlines()[-1], names)
    with names["model"] as model:
        assert (model.name, model.context, len(model.ranks)) == ("it's", 64, ranks)
        check(model.trace(PROMPT, capture="embedding", gradient=METRIC), folder, logit_diff, ["embedding"])


@pytest.mark.slow
@pytest.mark.ranks_in_processes
def test_a_tensor_split_has_the_same_gradients(folder):
    with exo.load(folder, engine="mlx", strategy="tensor", ranks=2, name="sliced") as model:
        check_edits(model, folder, SITES)


@pytest.mark.exhaustive
@pytest.mark.ranks_in_processes
@pytest.mark.parametrize(
    ("name", "more"),
    [("deepseek_v3", ["router"]), ("gpt_oss", ["keys", "router"]), ("minimax", ["keys"]), ("qwen3_5", [])],
)
def test_a_split_by_the_models_own_code_has_the_same_gradients(name, more, tmp_path):
    sites = ["embedding", "attention", "heads", "mlp_output", *more]
    folder, traces = write_architecture(name, tmp_path, num_attention_heads=4, num_key_value_heads=2), []
    for options in {}, {"strategy": "tensor", "ranks": 2}:
        with exo.load(folder, engine="mlx", **options) as model:
            traces.append(model.trace(PROMPT, capture=sites, gradient=exo.Loss()))
    for site in sites:
        whole, sliced = (np.array(getattr(each.gradients, site)) for each in traces)
        np.testing.assert_allclose(sliced, whole, atol=1e-4 * abs(whole).max(), err_msg=site)
