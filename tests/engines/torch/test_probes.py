"""Every site that `describe` says is served, for every architecture, and what a probe may do there.

The references are identities between the sites, hooks on plain transformers, and the mlx engine.
"""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import ENGINE_SITES
from tests.engines.mlx.conftest import _no_kernel_compiler  # noqa: F401
from tests.engines.mlx.test_probes import Recorder, run_with, served
from tests.engines.reference import stored
from tests.engines.torch import site_checks
from tests.engines.torch.site_checks import TOKENS, Model, near
from tests.support.engines import needs

pytestmark = [pytest.mark.slow, needs("torch")]

# Sinks, windows and experts; and an attention of the model's own, which also adds to the stream.
_QUICK = {"gpt_oss", "bloom"}
_RIGHT = {
    engine: {name for name, verdict in stored.verdicts(engine).items() if verdict.outcome == "right"}
    for engine in ("torch", "mlx")
}

_ROWS = {"keys", "values"}
_ATTENTION = _ROWS | {"queries", "scores", "attention", "heads"}
_MLP = {"residual_mid", "router", "neurons", "mlp_output"}
_STREAM = _MLP | {"attention_output"}
# The sites that no layer serves, as `site_checks.lacking` counts them. docs/torch-engine.md has the same.
LACKING = [
    (
        {"residual_mid"},
        "codegen cohere cohere2 cohere2_moe cohere_compass_text falcon gpt_neox gptj nemotron_h phi",
    ),
    (
        _ROWS,
        "axk1 axk2 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 dots3_note dots3_note_text "
        "glm4_moe_lite glm_moe_dsa hy_v4 jetmoe kimi_k25 kimi_linear minicpm3 minimax mistral4 qwen4 "
        "qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text sarvam_mla youtu",
    ),
    (
        _STREAM,
        "bart beam bert bert-generation big_bird blenderbot-small camembert data2vec-text deepseek_v4 "
        "diffllama doge electra ergo ernie gemma3n gemma3n_text git hy_v4 inkling2_text longcat_flash "
        "marian minimax muse_spark mvp plbart rembert roberta roc_bert roformer trocr xlm-roberta "
        "xmod zaya",
    ),
    (_MLP, "falcon_mamba mamba mamba2 zamba zamba2"),
    ({"router", "neurons"}, "jetmoe qwen4 qwen4_text rwkv"),
    (_ATTENTION, "diffllama falcon_mamba inkling2_text longcat_flash mamba mamba2 rwkv"),
    ({"values", "heads"}, "deepseek_v4 jetmoe"),
    ({"attention"}, "granite_swa granitemoe_swa"),
    ({"embedding"}, "deepseek_v4 gemma3n gemma3n_text hy_v4"),
    ({"residual", "residual_mid"}, "deepseek_v4 gemma3n gemma3n_text hy_v4 inkling2_text rwkv"),
    (set(ENGINE_SITES), "dory hrm_text inkling2_loop_text"),
]
# How a model differs from the plain decoder, from what transformers' hooks catch, and from the mlx engine.
PECULIAR = {
    "sinks": ("deepseek_v4 flint gpt_oss hy_v4 mimo_v2_flash"),
    "gated heads": (
        "afmoe beam bitnet laguna lfm3 minicpm5_moe muse_glimmer muse_spark qwen3_5 qwen3_5_moe "
        "qwen3_5_moe_text qwen3_5_text qwen3_next step3p7"
    ),
    "capped or biased scores": ("bloom doge gemma2 inkling_text mpt vaultgemma"),
    "unscaled scores": ("gemma3n gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text gpt_neo"),
    "more than a sum": ("falcon_h1 gemma4 gemma4_text gemma4_unified gemma4_unified_text"),
    "more than attention before the middle": ("falcon_h1"),
    "MLP reads more than the middle": ("inkling_text"),
    "normed mixture": ("afmoe axk1 flex_olmo gemma4 gemma4_text kolibri1 kolibri1_1"),
    # These scale them before attention, and the site is before the scale.
    "queries unlike transformers'": ("opt whisper"),
    # transformers' cache holds a latent or is of its own kind, where mlx-lm's holds keys and values.
    "keys only on mlx": ("deepseek_v2 minicpm3 minimax_m3_vl"),
    "values only on mlx": ("deepseek_v2 minicpm3 minimax_m3_vl"),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    from tests.engines.reference import on_torch

    @cache
    def written(model_type):
        folder = tmp_path_factory.mktemp("sites") / model_type
        on_torch.make(model_type, folder)
        return folder

    return written


@pytest.fixture(scope="module")
def whole(folder_of):
    return cache(lambda name, dtype="float32": Model(folder_of(name), dtype=dtype, edges=[0, 4]))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in _QUICK else pytest.mark.exhaustive)
        for name in sorted(_QUICK | _RIGHT["torch"])
    ],
)
def test_all_sites_that_are_said_to_be_served_are_right(name, folder_of, whole):
    from tests.engines.reference import sites

    model = whole(name) if name in _QUICK else Model(folder_of(name))
    found = site_checks.peculiarities(model)
    found |= site_checks.unlike_transformers(model, sites.theirs(model.folder), sites.TOKENS)
    if name in _RIGHT["mlx"]:
        found |= site_checks.unlike_mlx(model, Model(model.folder, "mlx", edges=[0, len(model.facts)]))
    assert found == {how for how, names in PECULIAR.items() if name in names.split()}
    assert site_checks.lacking(model) == set().union(
        *(each for each, names in LACKING if name in names.split())
    )


def test_an_attention_of_the_models_own_shows_the_weights_that_transformers_reports(whole):
    import torch

    from tests.engines.reference import oracle

    model, queries = whole("bloom"), [1, 4, 8]
    with torch.no_grad():
        theirs = oracle.load(model.folder)(torch.tensor([TOKENS[:14]]), output_attentions=True).attentions
    model.run(0, TOKENS[:5])
    probe = Recorder([("attention", layer) for layer in range(4)], queries)
    model.run(5, TOKENS[5:14], probe=probe)
    for (_, layer), weights in probe.seen.items():
        assert near(weights, theirs[layer][0, :, 5:][:, queries].numpy())


def test_queries_that_a_model_scales_beforehand_are_shown_and_edited_unscaled(folder_of, whole):
    import torch

    from tests.engines.reference import oracle

    plain, found = oracle.load(folder_of("opt")), []
    plain.model.decoder.layers[1].self_attn.q_proj.register_forward_hook(
        lambda _, __, output: found.append(output) or output + 1
    )
    with torch.no_grad():
        logits = plain(torch.tensor([TOKENS])).logits[0].numpy()
    probe = Recorder([("queries", 1)], edit=lambda _, values: values + 1)
    assert near(whole("opt").run(0, TOKENS, probe=probe), logits)
    assert near(probe.seen["queries", 1].reshape(len(TOKENS), -1), found[0][0].numpy())


def test_every_expert_runs_that_an_edit_gives_a_weight(whole):
    import torch

    from tests.engines.reference import oracle

    model, random = whole("gpt_oss"), np.random.default_rng(0)
    shape = len(TOKENS), model.facts[1].experts
    router = np.float32(random.normal(size=shape) * (random.random(shape) < 0.8))
    router[1] = 0
    plain, every = oracle.load(model.folder), torch.arange(shape[1]).expand(shape)
    plain.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda _, given: (given[0], every, torch.from_numpy(router))
    )
    probe = Recorder([("router", 1)], edit=lambda *_: router)
    assert near(model.run(0, TOKENS, probe=probe), oracle.logits(plain, TOKENS))


@pytest.mark.parametrize("name", sorted(_QUICK))
def test_a_query_whose_keys_are_all_hidden_reads_nothing(name, whole):
    hidden = np.full((whole(name).facts[1].heads, 3, 3), -np.inf, np.float32)
    logits, seen = run_with(whole(name), ("scores", 1), hidden, ("heads", 1))
    assert np.isfinite(logits).all()
    assert not seen["heads", 1].any()


@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("bloom", marks=pytest.mark.exhaustive)])
def test_in_bfloat16_a_value_patched_onto_itself_changes_no_bit(name, whole):
    model = whole(name, "bfloat16")
    probe = Recorder(served(model), [2, 9], lambda _, values: values.copy())
    assert_array_equal(model.run(0, TOKENS, probe=probe), model.run(0, TOKENS))


def test_in_float16_no_edit_of_float32_scores_shows_a_token_those_that_follow_it(whole):
    model = whole("mpt", "float16")
    _, seen = run_with(model, ("scores", 1), None)
    hidden = ~np.tri(3, dtype=bool)
    assert np.isneginf(seen["scores", 1][:, hidden]).all()
    _, seen = run_with(model, ("scores", 1), np.zeros_like(seen["scores", 1]), ("attention", 1))
    assert not seen["attention", 1][:, hidden].any()


def test_a_probe_leaves_no_hook_in_the_model_even_if_it_raises(whole):
    model = whole("gpt_oss")
    probe = Recorder(served(model), edit=lambda point, _: 1 / 0 if point == ("router", 2) else None)
    with pytest.raises(ZeroDivisionError):
        model.run(0, TOKENS, probe=probe)
    layers = model.engines[0]._prober._layers
    assert not [part for part in layers.modules() if "forward" in vars(part)]


def test_a_layer_that_takes_another_path_than_in_the_dry_run_is_not_probed_at_a_wrong_place(whole):
    model = whole("bloom")
    mlp = model.engines[0]._prober._layers[1].mlp
    mlp.forward = lambda hidden, residual: type(mlp).forward(mlp, hidden + 0 * hidden, residual)
    try:
        with pytest.raises(RequestError, match="Layer 1 took a path on which the site 'mlp_output' cannot"):
            run_with(model, ("mlp_output", 1), None)
    finally:
        del mlp.forward


@pytest.mark.exhaustive
def test_keys_that_are_appended_only_in_long_sequences_are_not_taken_for_tokens(tmp_path):
    from tests.engines.reference import sweep
    from tests.engines.reference.configs.causal import tiny_settings

    rates = {"compressed_sparse_attention": 8, "heavily_compressed_attention": 16}
    sweep.make("deepseek_v4", tiny_settings("deepseek_v4") | {"compress_rates": rates}, tmp_path / "model")
    facts = Model(tmp_path / "model", edges=[0, 4]).facts
    assert ["attention" in each.unserved for each in facts] == [False, True, True, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["bloom", "gpt_oss", "deepseek_v3"])
def test_sites_are_served_over_rows_in_8_bits_and_after_an_eviction(name, folder_of):
    model, gone = Model(folder_of(name), edges=[0, 4], cache_bits=8), []
    for sequence in range(2):
        model.run(0, TOKENS[:6], sequence=sequence)
        if "evict" not in model.facts[0].unable:
            model.engines[0].evict(sequence, gone := [1, 4])
    probe = Recorder(served(model), range(2))
    assert_array_equal(model.run(6, TOKENS[6:8], probe=probe), model.run(6, TOKENS[6:8], sequence=1))
    assert probe.positions[1].tolist() == [each for each in range(8) if each not in gone]


def test_the_lens_takes_more_rows_than_the_model_has_positions(whole):
    model, probe = whole("opt"), Recorder([("residual", 3)])
    logits = model.run(0, TOKENS, probe=probe)
    lens = model.engines[0].unembed(np.tile(probe.seen["residual", 3], (40, 1)))
    assert near(lens, np.tile(logits, (40, 1)))
