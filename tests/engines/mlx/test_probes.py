"""Every site that `describe` says is served, for every architecture, against what the model computes."""

import copy
from itertools import pairwise

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from exo_jupyter.engines.mlx.probes import probe_sites
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import ENGINE_SITES
from exo_jupyter.protocol.wire import encode
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.mlx.pipeline import Pipeline, assert_same, step, whole_logits
from tests.engines.mlx.test_caches import TOKENS
from tests.engines.mlx.test_survey import with_own_code
from tests.engines.mlx.test_sweep import every_architecture, shape_of
from tests.engines.mlx.test_weights import converted

_QUICK = {"llama", "gpt2", "gpt_oss", "gemma2", "gemma3_text", "gemma3n", "deepseek_v32", "gptj", "granite"}
_QUICK |= {"nemotron_h", "afm7", "qwen3_next"}
SPANS = list(pairwise([0, 6, 7, 8, 11]))  # a chunk, two single tokens that turn a window's ring, a chunk

_ATTENTION, _OUTPUTS = {"attention", "heads"}, {"attention_output", "mlp_output"}
# The sites that no layer serves. docs/architectures.md has the same table.
UNSERVED = {
    **dict.fromkeys(["deepseek_v41", "iquestloopcoder", "nanbeige+looped"], frozenset(ENGINE_SITES)),
    **dict.fromkeys(["longcat_flash", "longcat_flash_ngram"], _ATTENTION | _OUTPUTS),
    **dict.fromkeys(["mamba", "mamba2"], _ATTENTION | {"mlp_output"}),
    "gemma3n": set(ENGINE_SITES) - _ATTENTION,
    "kimi_k3+residuals": {"residual"},
    "rwkv7": _ATTENTION,
    "talkie": _OUTPUTS,
}
# A layer's output is more than its input and its two outputs.
NOT_A_SUM = {"falcon_h1", "gemma4", "gemma4_text", "gemma4_text+shared"}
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


def check_sums(name, model, seen):
    sums = []
    for layer in range(len(model.facts)):
        before = ("residual", layer - 1) if layer else ("embedding", 0)
        outputs = [seen[site, layer] for site in _OUTPUTS if (site, layer) in seen]
        if outputs and before in seen and ("residual", layer) in seen:
            sums.append(np.allclose(seen[before] + sum(outputs), seen["residual", layer], atol=2e-5))
    assert all(sums) == (name not in NOT_A_SUM)


def check_edits(model, points):
    plain = Recorder(points)
    logits = model.run(0, TOKENS[:3], probe=plain)
    same = Recorder(points, edit=lambda point, _: plain.seen[point])
    np.testing.assert_allclose(model.run(0, TOKENS[:3], probe=same), logits, atol=1e-6)
    for site, layer in points:
        if site == "attention" or layer > 1:
            continue
        after = ("attention_output", layer)
        reverse = {(site, layer): -plain.seen[site, layer]}
        probe = Recorder({(site, layer), after} & set(points), edit=lambda at, _, to=reverse: to.get(at))
        assert np.abs(model.run(0, TOKENS[:3], probe=probe) - logits).max() > 1e-5, (site, layer)
        if after in points:
            assert np.array_equal(probe.seen[after], plain.seen[after]) == (
                site not in ("embedding", "heads")
            )


@every_architecture(_QUICK)
def test_all_sites_that_are_said_to_be_served_are_right(name, tmp_path, kernel_calls):
    folder = write_checkpoint(name, tmp_path)
    n_layers, cuts = shape_of(name)
    model, whole = Pipeline(folder, [0, *cuts, n_layers]), Pipeline(folder, [0, n_layers])
    points = served(model)
    assert set(ENGINE_SITES) - {site for site, _ in points} == UNSERVED.get(name, set())
    for start, stop in SPANS:
        logits = whole.run(start, TOKENS[start:stop])
        kernel_calls.clear()
        probe = Recorder(points, range(stop - start))
        np.testing.assert_array_equal(model.run(start, TOKENS[start:stop], probe=probe), logits)
        assert list(probe.seen) == points
        check_attention(name, model, probe, stop, kernel_calls)
        if stop == 6:
            check_sums(name, model, probe.seen)
        if (last := ("residual", n_layers - 1)) in points:
            lens = model.engines[-1].unembed(probe.seen[last])
            np.testing.assert_allclose(np.array(lens), logits, atol=1e-5)
    if ("residual", n_layers - 1) not in points:
        with pytest.raises(RequestError, match="no logit lens: the model"):
            model.engines[-1].unembed(np.zeros((1, 32), np.float32))
    check_edits(whole, points)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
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
    assert not any(facts.unserved for facts in model.facts)
    assert model.facts[0].rows == ("keys" if name == "llama" else "latent")
    check_edits(model, served(model))


def test_a_checkpoints_own_code_is_probed_but_has_no_lens_and_no_eviction(tmp_path):
    model = Pipeline(with_own_code(tmp_path), [0, 4], trust_remote_code=True)
    assert (model.facts[0].unserved, list(model.facts[0].unable)) == ({}, ["evict", "evict_heads"])
    check_edits(model, served(model))
    with pytest.raises(RequestError, match="no logit lens: its head"):
        model.engines[0].unembed(np.zeros((1, 32), np.float32))
