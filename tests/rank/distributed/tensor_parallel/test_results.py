"""A tensor split through the public API, against the plain reference and transformers."""

import os

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.driver import close
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.conformance.recorder import DENSE_SITES
from tests.support.caches import GREEDY, WINDOWED, assert_close, greedy, ids
from tests.support.engines import needs_cpu
from tests.test_accuracy import PROMPTS, SMOL, TOLERANCE, check_inside, reference_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Six heads in three groups, a bias on every matrix, and windows in some layers."""
    sizes = {"hidden": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
    config, weights = checkpoints.llama(**sizes, attention_bias=True, mlp_bias=True, **WINDOWED)
    random = np.random.default_rng(1)
    for name in [name for name in weights if "_proj" in name]:
        weights[name.replace("weight", "bias")] = random.normal(0, 0.3, len(weights[name])).astype(np.float32)
    return checkpoints.write(tmp_path_factory.mktemp("tensor") / "odd", config, weights)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("cpu", 2), marks=needs_cpu, id="cpu 2"),
        pytest.param(("mlx", 3), marks=pytest.mark.slow, id="mlx 3"),
    ],
)
def model(request, folder):
    engine, ranks = request.param
    with exo.load(folder, strategy="tensor", engine=engine, ranks=ranks, threads=2) as model:
        yield model


@pytest.fixture(scope="module")
def pipeline(folder):
    with exo.load(folder, name="whole") as model:
        yield model


def test_every_rank_has_all_layers_and_some_heads(model, folder):
    expected = {2: [range(4), range(4, 6)], 3: [range(2), range(2, 4), range(4, 6)]}[len(model.ranks)]
    assert [(rank.layers, rank.heads) for rank in model.ranks] == [(range(4), heads) for heads in expected]
    stored = (folder / "model.safetensors").stat().st_size
    assert sum(rank.weight_bytes for rank in model.ranks) == pytest.approx(stored, rel=0.03)
    shown = model._repr_mimebundle_()["text/plain"]
    assert all(words in shown for words in ("tensor split", "Heads", "4–5"))
    assert "4-5" in repr(model).partition("heads")[2]


def test_logits_of_a_prompt_in_several_chunks(model, folder):
    assert_close(model.logits(ids(450)), Plain(folder).extend(ids(450)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", [pytest.param("cpu", marks=needs_cpu), "mlx"])
@pytest.mark.parametrize("cache_bits", [16, 8])
def test_each_rank_rounds_its_heads_as_a_narrow_cache_should(tmp_path, engine, cache_bits):
    folder = checkpoints.write(tmp_path, *checkpoints.llama(hidden=128, **WINDOWED))
    expected, unrounded = Plain(folder, cache_bits).extend(ids(40)), Plain(folder).extend(ids(40))
    with exo.load(folder, strategy="tensor", engine=engine, ranks=2, cache_bits=cache_bits) as model:
        cache = model.prefill(ids(39))
        logits = model.logits(ids(40))
        close(cache.logits(), expected[-2], cache_bits)
    close(logits, expected, cache_bits)
    # That tolerance allows for a few numbers that round the other way, and so would for no rounding at all.
    assert np.median(abs(logits - expected)) < np.median(abs(logits - unrounded)) / 2


def test_batched_replies_are_those_of_each_alone(model, folder):
    prompts = [ids(5 + 7 * seed, seed) * 2 for seed in range(6)]
    replies = model.map(prompts, max_tokens=20, progress=False, **GREEDY)
    for prompt, reply in zip(prompts, replies, strict=True):
        plain = Plain(folder)
        assert reply.tokens == greedy(plain, 20, plain.extend(prompt)[-1])


def test_a_prefix_is_reused_and_a_schema_is_kept(model, pipeline):
    model.generate(ids(12, 9), max_tokens=1, **GREEDY)
    options = {"max_tokens": 30, "seed": 3, "temperature": 1.0, "schema": {"enum": ["left", "right"]}}
    reply = model.generate([*ids(12, 9), 1], **options)
    assert reply.usage.cached_tokens >= 11
    assert reply.text == pipeline.generate([*ids(12, 9), 1], **options).text
    assert reply.text in ('"left"', '"right"')


def test_a_trace_and_its_edits_count_heads_across_ranks(model, folder):
    seen, plain = {}, Plain(folder)

    def edit(site, layer, values, positions):
        if (site, layer) == ("heads", 1):
            values[:, [1, 5]] = 0
        if (site, layer) == ("mlp_output", 2):
            values[3] += 1
        seen[site, layer] = values
        return values

    logits = plain.extend(ids(20), edit)
    steer = exo.Steer(2, np.ones(96), site="mlp_output", positions=[3])
    trace = model.trace(
        ids(20), capture=DENSE_SITES, edits=[exo.Ablate(1, site="heads", heads=[1, 5]), steer]
    )
    assert_close(trace.logits, logits)
    for (site, layer), values in seen.items():
        assert_close(trace.embedding if site == "embedding" else getattr(trace, site)[layer], values)
    assert (
        trace.lens(top_k=1).tokens[1, :, 0].tolist() == plain.unembed(seen["residual", 1]).argmax(-1).tolist()
    )


def test_one_rank_runs_a_hook_and_all_go_on_from_its_result(model, folder, tmp_path):
    def noisy(heads):
        with (tmp_path / "calls").open("a") as file:
            file.write(f"{os.getpid()} {heads.shape}\n")
        return heads + np.random.default_rng().normal(size=heads.shape)

    trace = model.trace(ids(8), capture=["heads"], edits=[exo.Hook(2, noisy, site="heads")])
    assert (tmp_path / "calls").read_text() == f"{model.ranks[0].pid} (8, 6, 16)\n"
    expected = Plain(folder).extend(ids(8), lambda *at: trace.heads[2] if at[:2] == ("heads", 2) else None)
    assert_close(trace.logits, expected)


def test_a_hooks_error_ends_only_its_request(model, folder):
    cache, plain = model.prefill(ids(6)), Plain(folder)
    plain.extend(ids(6))
    pids = [rank.pid for rank in model.ranks]
    for site in ("heads", "residual"):
        with pytest.raises(exo.RequestError, match=r"(?s)Hook at layer 1, on rank 0.*ZeroDivisionError"):
            cache.extend([1, 2], edits=[exo.Hook(1, lambda x: 1 / 0, site=site)])
    assert_close(cache.extend([3]), plain.extend([3])[0])
    assert [rank.pid for rank in model.ranks] == pids


def test_caches_are_read_and_pruned_as_a_whole(model, pipeline, folder):
    cache, other, plain = model.prefill(ids(14)), pipeline.prefill(ids(14)), Plain(folder)
    plain.extend(ids(14))
    for each in (cache, other, plain):
        each.evict([2, 5])
        each.rewind(1)
    assert_close(cache.keys(1), plain.keys(1))
    assert_close(cache.values(2), plain.values(2))
    assert_close(cache.key_norms()[3], np.linalg.norm(plain.keys(3), axis=-1))
    assert_close(cache.attention_received(), other.attention_received())
    for each in (cache, other):
        each.compress("attention", keep=6)
    assert cache.positions == other.positions
    assert_close(cache.fork().extend([7]), other.extend([7]))
    assert [size > 0 for size in cache.rank_bytes] == [True] * len(model.ranks)
    assert "Heads" in cache._repr_mimebundle_()["text/plain"]


def test_a_saved_cache_moves_between_strategies(model, pipeline, folder, tmp_path):
    plain = Plain(folder)
    plain.extend(ids(30))
    expected = plain.extend([9])[0]
    for source, target in [(model, pipeline), (pipeline, model)]:
        source.prefill(ids(30)).save(tmp_path / source.name)
        assert_close(target.restore(tmp_path / source.name).extend([9]), expected)


@needs_cpu
def test_three_key_heads_on_two_ranks_equal_transformers():
    reference = reference_for(SMOL)
    with exo.load(SMOL, strategy="tensor", ranks=2) as model:
        assert [rank.heads for rank in model.ranks] == [range(6), range(6, 9)]
        np.testing.assert_allclose(model.logits(PROMPTS[SMOL])[-1], reference["last_logits"], **TOLERANCE)
        reply = model.generate(PROMPTS[SMOL], temperature=0, max_tokens=len(reference["greedy"]))
        assert reply.tokens == reference["greedy"].tolist()
        check_inside(model, SMOL)
