"""Every site that `describe` says is served, for every architecture, against what the model computes."""

import copy
from itertools import pairwise

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from exo_jupyter.engines.mlx.probes import probe_sites
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import ENGINE_SITES, PAIR_SITES
from exo_jupyter.protocol.wire import encode
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.mlx.pipeline import Pipeline, assert_same, step, whole_logits, whole_model
from tests.engines.mlx.test_caches import TOKENS
from tests.engines.mlx.test_survey import with_own_code
from tests.engines.mlx.test_sweep import every_architecture, shape_of
from tests.engines.mlx.test_weights import converted

_QUICK = {"llama", "gpt2", "gpt_oss", "gemma2", "gemma3_text", "gemma3n", "deepseek_v32", "gptj", "granite"}
_QUICK |= {"nemotron_h", "afm7", "qwen3_next"}
SPANS = list(pairwise([0, 6, 7, 8, 11]))  # a chunk, two single tokens that turn a window's ring, a chunk

_INPUTS, _OUTPUTS = {"queries", "keys", "values"}, {"attention_output", "mlp_output"}
_ATTENTION, _MLP = _INPUTS | {"scores", "attention", "heads"}, {"residual_mid", "router", "neurons"}
_LATENT = ["bailing_hybrid", "bailing_moe_v3", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"]
_LATENT += ["kimi_k25", "kimi_k3", "kimi_linear", "kimi_vl", "mistral4"]
_SIDE_BY_SIDE = ["cohere", "cohere2", "gpt_neox", "gptj", "nemotron_h", "phi", "phixtral", "plamo"]
# The sites that no layer serves, beyond the router of a dense model and the neurons of one that is all
# experts. docs/architectures.md has the same table.
UNSERVED = {
    **dict.fromkeys(["deepseek_v41", "iquestloopcoder", "nanbeige+looped"], frozenset(ENGINE_SITES)),
    **dict.fromkeys(["longcat_flash", "longcat_flash_ngram"], _ATTENTION | _OUTPUTS | _MLP),
    **dict.fromkeys(["mamba", "mamba2"], _ATTENTION | _MLP | {"mlp_output"}),
    **dict.fromkeys(_LATENT, _INPUTS),
    **{name: {"residual_mid"} for name in _SIDE_BY_SIDE},
    **{name: {"router"} for name in ("llama4", "llama4_text")},
    "dbrx": {"router", "neurons"},
    "falcon_h1": _INPUTS,
    "gemma3n": set(ENGINE_SITES) - _ATTENTION,
    "kimi_k3+residuals": _INPUTS | {"residual_mid", "residual"},
    "rwkv7": _ATTENTION,
    "talkie": _OUTPUTS | _MLP,
    "youtu_llm": {"queries", "keys"},
}
SOFT_CAPS = {"gemma2": 50}
# A layer's output is more than its input and its two outputs.
NOT_A_SUM = {"falcon_h1", "gemma4", "gemma4_text", "gemma4_text+shared"}
# A norm follows the sum of the experts' outputs.
NORMED_MIXTURES = {"afmoe"}
# The heads pass a gate on their way to the projection.
GATED = {"afmoe", "bailing_moe_v3", "laguna", "muse_glimmer", "spark2_5", "step3p5"}
GATED |= {"qwen3_5", "qwen3_5_moe", "qwen3_next"}


class Recorder:
    """A probe. `edit` is given each point and its values."""

    def __init__(self, points, queries=(), edit=lambda *_: None):
        self.points, self.queries, self.edit = frozenset(points), queries, edit
        self.seen, self.positions = {}, {}

    def within(self, layers):
        share = copy.copy(self)
        share.points = frozenset(point for point in self.points if point[1] in layers)
        return share

    def visit(self, site, layer, values):
        assert (site, layer) not in self.seen
        assert values.dtype == np.float32
        self.seen[site, layer] = values.copy()
        return self.edit((site, layer), values)

    def score(self, layer, scores, positions):
        return self.visit("scores", layer, scores)

    def attend(self, layer, weights, positions):
        self.visit("attention", layer, weights)
        self.positions[layer] = positions


def served(model):
    points = [(site, layer) for layer in range(len(model.facts)) for site in ENGINE_SITES]
    return [
        (site, layer)
        for site, layer in points
        if site not in model.facts[layer].unserved and (site != "embedding" or layer == 0)
    ]


@pytest.fixture
def kernel_calls(monkeypatch):
    """The values and the output of each call of MLX's attention kernel."""
    calls, kernel = [], mx.fast.scaled_dot_product_attention

    def spy(queries, keys, values, **options):
        output = kernel(queries, keys, values, **options)
        calls.append((copy.copy(values), copy.copy(output)))
        return output

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", spy)
    return calls


def check_attention(name, model, probe, stop, kernel_calls):
    """For one token, values come from the cache by the reported positions, which tests those too."""
    calls = iter(kernel_calls)
    for layer, positions in probe.positions.items():
        weights, heads, facts = probe.seen["attention", layer], probe.seen["heads", layer], model.facts[layer]
        assert heads.shape[1:] == (facts.heads, facts.head_dim)
        assert (np.diff(positions) > 0).all()
        assert not weights[:, np.arange(stop - len(heads), stop)[:, None] < positions].any()
        values, output = (
            (np.array(x[0]) for x in next(calls)) if kernel_calls else (None, heads.swapaxes(0, 1))
        )
        if len(heads) == 1 or values is None:
            holder = int(facts.holds.rpartition("of layer ")[2]) if facts.rows == "none" else layer
            tensors = model.owner(holder).read(0, holder)
            values = tensors["latent" if facts.rows == "latent" else "values"].floats()
            values = values[:, positions - (stop - values.shape[1])]
        np.testing.assert_allclose(weights @ values.repeat(facts.heads // len(values), 0), output, atol=2e-5)
        if facts.rows != "latent" or len(heads) > 1:  # one token attends in the latent's space
            assert np.allclose(heads.swapaxes(0, 1), output, atol=1e-6) == (name not in GATED)


def check_scores(name, model, probe, stop):
    """The cache holds the keys and values that were shown, and its keys give the scores."""
    for layer, positions in probe.positions.items():
        scores, weights = probe.seen["scores", layer], probe.seen["attention", layer]
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        share = weights.sum(axis=-1, keepdims=True)  # sinks take the rest
        np.testing.assert_allclose(powers / powers.sum(axis=-1, keepdims=True) * share, weights, atol=1e-6)
        assert np.array_equal(scores == -np.inf, weights == 0)
        if ("queries", layer) not in probe.seen:
            continue
        facts = model.facts[layer]
        holder = int(facts.holds.rpartition("of layer ")[2]) if facts.rows == "none" else layer
        stored = {site: tensor.floats() for site, tensor in model.owner(holder).read(0, holder).items()}
        for site in ("keys", "values"):
            shown = probe.seen[site, holder].swapaxes(0, 1)
            count = min(shown.shape[1], stored[site].shape[1])
            np.testing.assert_array_equal(shown[:, -count:], stored[site][:, -count:])
        places = positions - (stop - stored["keys"].shape[1])
        keys = stored["keys"][:, places[places >= 0]].repeat(facts.heads // len(stored["keys"]), 0)
        products = np.einsum("qhd,hkd->hqk", probe.seen["queries", layer], keys)
        scores = scores[..., places >= 0]
        products, scores = products[scores > -np.inf], scores[scores > -np.inf]
        if cap := SOFT_CAPS.get(name):
            scores = cap * np.arctanh(scores / cap)
        scale = products @ scores / (products @ products)
        np.testing.assert_allclose(scale * products, scores, atol=1e-4 * np.abs(scores).max())


def check_sums(name, model, seen):
    sums = []
    for layer in range(len(model.facts)):
        before = seen.get(("residual", layer - 1) if layer else ("embedding", 0))
        outputs = [seen[site, layer] for site in _OUTPUTS if (site, layer) in seen]
        if outputs and before is not None and ("residual", layer) in seen:
            sums.append(np.allclose(before + sum(outputs), seen["residual", layer], atol=2e-5))
        if before is not None and ("residual_mid", layer) in seen:
            middle = before + seen["attention_output", layer]
            assert np.allclose(middle, seen["residual_mid", layer], atol=2e-5) == (name != "falcon_h1")
    assert all(sums) == (name not in NOT_A_SUM)


def run_with(model, point, values, *watched):
    """The logits and the watched points, after an edit that replaces one."""
    probe = Recorder({point, *watched}, range(3), lambda at, _: values if at == point else None)
    return model.run(0, TOKENS[:3], probe=probe), probe.seen


def check_edits(model, points):
    plain = Recorder(points, range(3))
    logits = model.run(0, TOKENS[:3], probe=plain)
    same = Recorder(points, range(3), lambda point, _: plain.seen[point])
    np.testing.assert_allclose(model.run(0, TOKENS[:3], probe=same), logits, atol=1e-6)
    for site in {site for site, _ in points} - {"attention"}:
        point = next(point for point in points if point[0] == site)
        values, after = plain.seen[point], {("attention_output", point[1])} & set(points)
        edited, seen = run_with(model, point, np.where(np.isinf(values), 0, -values), *after)
        assert np.abs(edited - logits).max() > 1e-5, point
        for each in after:
            assert np.array_equal(seen[each], plain.seen[each]) == (site not in {"embedding", *_ATTENTION})
        if site in ("residual_mid", "neurons"):  # the MLP's output for a token follows from these alone
            output = ("mlp_output", point[1])
            moved = run_with(model, point, values[::-1], output)[1][output]
            assert np.allclose(moved, plain.seen[output][::-1], atol=2e-5) != mixes_tokens(model, site), point


def mixes_tokens(model, site):
    """RWKV's MLP also reads the token before."""
    return site == "residual_mid" and not any(facts.heads for facts in model.facts)


def check_router(name, model, point):
    """The mixture is linear in the weights, also in those of experts that were not chosen."""
    output = ("mlp_output", point[1])
    router = run_with(model, point, None)[1][point]
    assert (np.count_nonzero(router, axis=1) == 2).all()
    others = np.where(router == 0, np.float32([[0.5], [0], [-2]]), 0)
    none, chosen, unchosen, every = (
        run_with(model, point, weights, output)[1][output]
        for weights in (0 * router, router, others, router + others)
    )
    assert [np.allclose(*pair, atol=1e-6) for pair in zip(unchosen, none, strict=True)] == [
        False,
        True,
        False,
    ]
    assert np.allclose(chosen + unchosen, every + none, atol=1e-4) == (name not in NORMED_MIXTURES)


@every_architecture(_QUICK)
def test_all_sites_that_are_said_to_be_served_are_right(name, tmp_path, kernel_calls):
    folder = write_checkpoint(name, tmp_path)
    n_layers, cuts = shape_of(name)
    model, whole = Pipeline(folder, [0, *cuts, n_layers]), Pipeline(folder, [0, n_layers])
    points, unserved = served(model), set(UNSERVED.get(name, ()))
    unserved |= {"router"} if not any(facts.experts for facts in model.facts) else set()
    unserved |= {"neurons"} if all(f.experts or "mlp_output" in f.unserved for f in model.facts) else set()
    assert set(ENGINE_SITES) - {site for site, _ in points} == unserved
    for start, stop in SPANS:
        logits = whole.run(start, TOKENS[start:stop])
        kernel_calls.clear()
        probe = Recorder(points, range(stop - start))
        np.testing.assert_array_equal(model.run(start, TOKENS[start:stop], probe=probe), logits)
        unordered = {"queries", *(_MLP if name in _SIDE_BY_SIDE else ())}
        assert probe.seen.keys() == set(points)
        assert [p for p in probe.seen if p[0] not in unordered] == [
            p for p in points if p[0] not in unordered
        ]
        for site, layer in (point for point in points if point[0] not in PAIR_SITES):
            assert probe.seen[site, layer].shape == (stop - start, *model.facts[layer].shape(site))
        check_attention(name, model, probe, stop, kernel_calls)
        check_scores(name, model, probe, stop)
        if stop == 6:
            check_sums(name, model, probe.seen)
        if (last := ("residual", n_layers - 1)) in points:
            lens = model.engines[-1].unembed(probe.seen[last])
            np.testing.assert_allclose(np.array(lens), logits, atol=1e-5)
    if ("residual", n_layers - 1) not in points:
        with pytest.raises(RequestError, match="no logit lens: the model"):
            model.engines[-1].unembed(np.zeros((1, 32), np.float32))
    check_edits(whole, points)
    if router := next((point for point in points if point[0] == "router"), None):
        check_router(name, whole, router)


@pytest.mark.parametrize("tokens", [1, 40])  # from 64 pairs of a token and an expert, mlx-lm sorts them
def test_every_expert_runs_that_an_edit_gives_a_weight(tokens, tmp_path):
    folder = write_checkpoint("qwen3_moe", tmp_path)
    layer = whole_model(folder).layers[1]
    weights = {name: np.array(array, np.float64) for name, array in tree_flatten(layer.parameters())}
    gate, up, down = (weights[f"mlp.switch_mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
    random = np.random.default_rng(0)
    router = np.float32(random.normal(size=(tokens, 4)) * (random.random((tokens, 4)) < 0.9))
    router[1:2] = 0
    points = [("residual_mid", 1), ("router", 1), ("mlp_output", 1)]
    probe = Recorder(points, edit=lambda point, _: router if point == points[1] else None)
    Pipeline(folder, [0, 4]).run(0, list(range(tokens)), probe=probe)
    x = probe.seen[points[0]]
    x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5) * weights["post_attention_layernorm.weight"]
    gates, ups = np.einsum("td,end->ten", x, gate), np.einsum("td,end->ten", x, up)
    expected = np.einsum("te,ten,edn->td", router, gates / (1 + np.exp(-gates)) * ups, down)
    np.testing.assert_allclose(probe.seen[points[2]], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_a_query_whose_keys_are_all_hidden_reads_nothing(name, tmp_path):
    model = Pipeline(write_checkpoint(name, tmp_path), [0, 4])
    hidden = np.full((2, 3, 3), -np.inf, np.float32)
    logits, seen = run_with(model, ("scores", 1), hidden, ("attention", 1), ("heads", 1))
    assert np.isfinite(logits).all()
    assert not seen["attention", 1].any()
    assert not seen["heads", 1].any()


@pytest.mark.parametrize(
    "name", ["llama", "gemma3_text", pytest.param("bailing_moe", marks=pytest.mark.exhaustive)]
)
def test_in_bfloat16_with_compiled_functions_a_value_patched_onto_itself_changes_no_bit(name, tmp_path):
    folder = write_checkpoint(name, tmp_path, dtype="bfloat16")
    facts = Pipeline(folder, [0, 4]).facts
    mx.enable_compile()
    model = Pipeline(folder, [0, 4])
    assert model.facts == facts
    probe = Recorder(served(model), [2], lambda _, values: values.copy())
    np.testing.assert_array_equal(model.run(0, TOKENS, probe=probe), model.run(0, TOKENS))


@pytest.mark.parametrize("rows", [[], [1]])
def test_the_last_layer_is_probed_at_all_tokens_whichever_logits_are_wanted(rows, tmp_path):
    model = Pipeline(write_checkpoint("llama", tmp_path), [0, 4])
    probe = Recorder([("residual", 3), ("attention", 3)], queries=[0, 4])
    assert len(step(model.engines, 0, TOKENS[:5], rows, probe=probe)) == len(rows)
    assert [values.shape for values in probe.seen.values()] == [(2, 2, 5), (5, 32)]


@pytest.mark.parametrize("name", ["llama+sliding", "falcon_h1"])
def test_a_probe_that_raises_leaves_no_patch_and_no_trace_in_the_cache(name, tmp_path):
    folder = write_checkpoint(name, tmp_path)
    model = Pipeline(folder, [0, 4])
    model.run(0, TOKENS[:4])

    def state():
        patched = mx.array.__add__, mx.softmax, mx.fast.scaled_dot_product_attention, nn.Linear.__call__
        return patched, encode(model.save(0))

    before = state()
    probe = Recorder(served(model), edit=lambda point, _: 1 / 0 if point == ("heads", 2) else None)
    with pytest.raises(ZeroDivisionError):
        model.run(4, [1], probe=probe)
    assert state() == before
    assert_same(model.run_all(4, TOKENS[4:]), whole_logits(folder, [(TOKENS, list(range(4, 16)))]))


def test_an_unserved_site_and_a_replacement_of_another_shape_are_refused(tmp_path):
    model = Pipeline(write_checkpoint("mamba", tmp_path), [0, 4])
    with pytest.raises(RequestError, match="Layer 1 cannot serve the site 'heads': it is recurrent"):
        model.run(0, [1, 2], probe=Recorder([("heads", 1)]))
    with pytest.raises(RequestError, match=r"shape \[2, 32\], and cannot be replaced by \[32, 2\]"):
        model.run(0, [1, 2], probe=Recorder([("residual", 1)], edit=lambda _, values: values.T))


def test_a_model_whose_sites_cannot_be_found_still_generates(tmp_path, monkeypatch):
    folder = write_checkpoint("llama", tmp_path)
    monkeypatch.setattr(probe_sites, "dependencies", None)
    model = Pipeline(folder, [0, 2, 4])
    assert served(model) == []
    assert "could not be followed (TypeError" in model.facts[0].unserved["residual"]
    assert_same(model.run_all(0, TOKENS), whole_logits(folder, [(TOKENS, list(range(16)))]))


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_quantised_model_serves_every_site(name, tmp_path):
    model = Pipeline(converted(name, tmp_path, q_bits=4, q_group_size=32), [0, 2, 4], dtype="float32")
    assert model.facts[0].unserved.keys() == {"router"} | UNSERVED.get(name, set())
    assert model.facts[0].rows == ("keys" if name == "llama" else "latent")
    check_edits(model, served(model))


def test_a_checkpoints_own_code_is_probed_but_has_no_lens_and_no_eviction(tmp_path):
    model = Pipeline(with_own_code(tmp_path), [0, 4], trust_remote_code=True)
    assert [*model.facts[0].unserved, *model.facts[0].unable] == ["router", "evict", "evict_heads"]
    check_edits(model, served(model))
    with pytest.raises(RequestError, match="no logit lens: its head"):
        model.engines[0].unembed(np.zeros((1, 32), np.float32))


def test_a_site_inside_compiled_code_is_refused_and_never_skipped(tmp_path, monkeypatch):
    folder, mlp, compiled = write_checkpoint("llama", tmp_path), llama.MLP.__call__, {}
    late = Pipeline(folder, [0, 4])
    mx.enable_compile()

    def call(this, x):
        if id(this) not in compiled:
            compiled[id(this)] = mx.compile(lambda x: mlp(this, x))
        return compiled[id(this)](x)

    monkeypatch.setattr(llama.MLP, "__call__", call)
    assert Pipeline(folder, [0, 4]).facts[1].unserved["neurons"] == "its MLP is of the model's own kind"
    late.run(0, TOKENS[:3])
    with pytest.raises(RequestError, match="Layer 1 took a path that skips the site 'neurons'"):
        late.run(0, TOKENS[:3], probe=Recorder([("neurons", 1)]))
