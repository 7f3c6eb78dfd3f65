"""Attribution against its definition, worked out in NumPy from each checkpoint's own tensors."""

import pickle

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.interventions import attribution
from exo_jupyter.client.interventions.frozen_norms import FrozenHead, NotLinear, head_trials, split_heads
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.engines.checkpoint import identity
from tests.engines.cpu import tiny
from tests.support.caches import ids
from tests.support.engines import ENGINES, needs_cpu

pytestmark = pytest.mark.ranks_in_threads

PROMPT = ids(12)
SITES = ["embedding", "heads", "attention_output", "mlp_output", "residual"]
VECTOR = np.random.default_rng(0).normal(0, 2, 64).astype(np.float32)


def close(actual, expected, atol=3e-5):
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=1e-4)


def sums_up(parts):
    close(parts.heads.sum() + parts.mlps.sum() + parts.embedding + parts.rest, parts.total)


def defined(config, weights, seen, token, minus=None):
    """TransformerLens's split. `seen` has one token's activations, by site and layer."""
    family, count = config["model_type"], sum(site == "heads" for site, _ in seen)
    centred, offset = family in ("gpt2", "gpt_neox"), family.startswith("gemma")
    epsilon = next(value for name, value in config.items() if "norm_eps" in name)
    final, head, output = {
        "gpt2": ("ln_f", "wte", "h.{}.attn.c_proj"),
        "gpt_neox": ("gpt_neox.final_layer_norm", "embed_out", "gpt_neox.layers.{}.attention.dense"),
    }.get(family, ("model.norm", "lm_head", "model.layers.{}.self_attn.o_proj"))

    def gain(norm, whole):
        return (weights[f"{norm}.weight"] + offset) / np.sqrt(np.mean(whole**2) + epsilon)

    rows = weights.get(f"{head}.weight", weights.get("model.embed_tokens.weight"))
    row = (rows[token] - (0 if minus is None else rows[minus])) / config.get("logits_scaling", 1)
    last = seen["residual", count - 1]
    direction = row * gain(final, last - centred * last.mean())
    direction -= centred * direction.mean()
    heads, biases = [], row @ weights[f"{final}.bias"] if centred else 0
    for layer in range(count):
        matrix, mixed = weights[f"{output.format(layer)}.weight"], seen["heads", layer]
        matrix = (matrix if family == "gpt2" else matrix.T).reshape(*mixed.shape, -1)
        each = np.einsum("hd,hdw->hw", mixed, matrix)
        bias = weights.get(f"{output.format(layer)}.bias", np.zeros(len(last)))
        pulled = direction * config.get("residual_multiplier", 1)
        if offset or family == "olmo2":
            pulled = pulled * gain(f"model.layers.{layer}.post_attention_layernorm", each.sum(axis=0) + bias)
        heads.append(each @ pulled)
        biases += bias @ pulled
    mlps = [seen["mlp_output", layer] @ direction for layer in range(count)]
    return np.array(heads), np.array(mlps), seen["embedding", 0] @ direction, biases, direction


def plain_run(folder, position, edit=lambda *_: None):
    seen = {}

    def note(site, layer, values, positions):
        edited = edit(site, layer, values)
        if site in SITES:
            seen[site, layer] = (values if edited is None else edited)[position]
        return edited

    return Plain(folder).extend(PROMPT, note)[position], seen


@pytest.mark.parametrize(("minus", "position"), [(None, -1), (66, 4)])
def test_a_llamas_logit_is_its_heads_mlps_and_embedding(model, tiny_folder, minus, position):
    logits, seen = plain_run(tiny_folder, position)
    heads, mlps, embedding, _, _ = defined(*checkpoints.llama(), seen, 65, minus)
    parts = model.trace(PROMPT, capture=[], layers=[1]).attribute("A", minus=minus, position=position)
    assert (parts.heads.dtype, parts.mlps.dtype, parts.position) == (np.float32, np.float32, position % 12)
    close(parts.total, logits[65] - (logits[minus] if minus else 0))
    close(parts.heads, heads)
    close(parts.attention, heads.sum(axis=1))
    close(parts.mlps, mlps)
    close(parts.embedding, embedding)
    close([parts.rest, *parts.rest_parts.values()], 0)
    layer, head = np.unravel_index(np.abs(heads).argmax(), heads.shape)
    assert parts.top_heads(1) == [(layer, head, parts.heads[layer, head])]
    close(pickle.loads(pickle.dumps(parts)).heads, heads)


def test_what_edits_add_is_the_rest(model, tiny_folder):
    def edit(site, layer, values):
        if (site, layer) == ("heads", 0):
            return values * (np.arange(4) != 2)[:, None]
        return values + VECTOR if (site, layer) in [("residual", 1), ("attention_output", 2)] else None

    bump = 5 * np.eye(320)[65]
    edits = [
        exo.Ablate(0, heads=[2]),
        exo.Steer(1, VECTOR),
        exo.Steer(2, VECTOR, site="attention_output"),
        exo.Steer(-1, bump, site="logits"),
    ]
    logits, seen = plain_run(tiny_folder, -1, edit)
    heads, mlps, _, _, direction = defined(*checkpoints.llama(), seen, 65, 66)
    parts = model.trace(PROMPT, capture=SITES, edits=edits, logits=False).attribute(65, minus=66)
    assert parts.heads[0, 2] == 0
    close(parts.total, logits[65] + 5 - logits[66])
    close(parts.heads, heads)
    close(parts.mlps, mlps)
    close([parts.rest, parts.rest_parts["edits"]], 2 * VECTOR @ direction + 5)


def test_a_reply_and_a_run_on_a_cache_are_attributed_as_their_tokens_are(model):
    reply = model.generate(PROMPT, max_tokens=3, ignore_eos=True, capture=SITES)
    expected = model.trace(reply.trace.tokens).attribute(65, position=13).heads
    close(reply.trace.attribute(65, position=13).heads, expected)
    with model.prefill(PROMPT) as cache:
        close(cache.trace(reply.tokens).attribute(65, position=-2).heads, expected)


def test_many_layers_are_tried_in_groups(model, monkeypatch):
    trace = model.trace(PROMPT, capture=SITES)
    whole = trace.attribute(65)
    monkeypatch.setattr(attribution, "_TRIAL_BYTES", 3 * 4 * 7 * 64)
    close(trace.attribute(65).heads, whole.heads)


def test_bad_arguments_are_refused(model):
    trace = model.trace(PROMPT, capture=[])
    for arguments, message in [
        ({"token": "AB"}, "token must be one token"),
        ({"token": 65, "minus": 999}, "999"),
        ({"token": 65, "position": 12}, "position must be"),
        ({"token": 65, "position": 1.5}, "position must be a whole number"),
    ]:
        with pytest.raises(exo.RequestError, match=message):
            trace.attribute(**arguments)
    with pytest.raises(exo.RequestError, match=r"attribute\(\) runs on the ranks"):
        pickle.loads(pickle.dumps(trace)).attribute(65)


def written(folder, variant, **changes):
    config, tensors = tiny.model(variant, vocab_size=260, stored=["F32"], **changes)
    checkpoints.write_tokenizer(tiny.write(folder, config, tensors))
    return config, {name: array.astype(np.float64) for name, (_, array) in tensors.items()}


def check_family(folder, variant, **options):
    config, weights = written(folder, variant)
    with exo.load(folder, dtype="float32", **options) as model:
        trace = model.trace(PROMPT, capture=SITES)
        token = PROMPT[-1]  # with a tied head, its embedding's logit is far beyond a cap
        parts = trace.attribute(token, minus=7)
    seen = {(site, n): each[-1] for site in SITES[1:] for n, each in getattr(trace, site).items()}
    seen["embedding", 0] = trace.embedding[-1]
    heads, mlps, embedding, biases, _ = defined(config, weights, seen, token, 7)
    assert parts.total == pytest.approx(trace.logits[-1, token] - trace.logits[-1, 7], abs=1e-6)
    close(parts.heads, heads)
    close(parts.mlps, mlps)
    close(parts.embedding, embedding, 2e-4)
    close(parts.rest_parts["biases"], biases)
    close(parts.rest_parts["cap"], parts.total - heads.sum() - mlps.sum() - embedding - biases, 2e-4)
    sums_up(parts)


@needs_cpu
@pytest.mark.parametrize("variant", ["gpt2", "gemma2", "olmo2", "granite-moe", "neox"])
def test_each_familys_norms_multipliers_and_caps_are_honoured(tmp_path, variant):
    check_family(tmp_path, variant, engine="cpu")


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "variant", ["gpt2", "gemma2", "gemma3", "olmo2", "granite", "granite-moe", "neox", "phi3", "qwen3-moe"]
)
def test_so_they_are_on_each_engine_and_two_ranks(tmp_path, variant, engine):
    check_family(tmp_path, variant, engine=engine, ranks=2)


@pytest.mark.exhaustive
@pytest.mark.ranks_in_processes
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("variant", ["biases", "gemma2"])
def test_so_they_are_in_a_tensor_split(tmp_path, variant, engine):
    check_family(tmp_path, variant, engine=engine, ranks=2, strategy="tensor")


@needs_cpu
def test_a_cap_that_was_passed_over_would_be_refused_rather_than_hidden_in_the_rest(tmp_path, monkeypatch):
    written(tmp_path, "gemma2")
    monkeypatch.setattr(identity, "_LOGIT_CAPS", ())
    with (
        exo.load(tmp_path, engine="cpu", dtype="float32") as model,
        pytest.raises(exo.RequestError, match="the head does more than norm and project"),
    ):
        model.trace(PROMPT).attribute(PROMPT[-1])


@pytest.mark.parametrize("seed", range(8))
def test_heads_are_split_through_a_norm_with_or_without_a_bias_and_with_silent_heads(seed):
    random = np.random.default_rng(seed)
    matrix, gain = random.normal(size=(5, 8, 40)), random.normal(size=40)
    heads = random.normal(size=(5, 8)) * (np.arange(5) <= seed // 2)[:, None]
    bias = random.normal(size=40) * (seed % 2)
    inner = np.einsum("thd,hdw->tw", head_trials(heads), matrix) + bias
    scales = np.sqrt(np.mean(inner**2, axis=1, keepdims=True) + 0.01)
    split = split_heads(gain * inner / scales, 1e-4)
    close(split.heads, gain * np.einsum("hd,hdw->hw", heads, matrix) / scales[1])
    close(split.bias, gain * bias / scales[1])
    if seed > 1:
        with pytest.raises(NotLinear):
            split_heads(np.tanh(inner), 0.03)


def test_a_part_whose_logit_a_cap_flattens_is_still_measured():
    random = np.random.default_rng(0)
    row, residual = random.normal(0, 0.2, (2000, 1)), random.normal(size=2000)

    def unembed(vectors):
        logits = vectors / np.sqrt(np.mean(vectors**2, axis=1, keepdims=True) + 1e-6) @ row
        return (30 * np.tanh(logits / 30)).astype(np.float32).astype(np.float64)

    assert unembed(row.T) == 30
    close(FrozenHead(unembed, 30, False, residual).shares(row.T), row.T @ row / np.sqrt(np.mean(residual**2)))


def test_an_ablated_last_residual_is_refused_as_such(model):
    with pytest.raises(exo.RequestError, match="leave nothing in the last residual"):
        model.trace([5, 6], edits=[exo.Ablate(-1)]).attribute(3)
