"""Each kind of edit, at each kind of site, against the plain reference."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import GREEDY, assert_close, greedy, ids
from tests.support.engines import needs_cpu

pytestmark = pytest.mark.ranks_in_threads

PROMPT = ids(12)
RANDOM = np.random.default_rng(1)
VECTOR, ROWS = RANDOM.normal(0, 2, 64), RANDOM.normal(0, 2, (12, 64))
UNIT = VECTOR / np.linalg.norm(VECTOR)
SCORES = RANDOM.normal(0, 2, (4, 12, 12))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"engine": ["cpu", "mlx"]}, marks=needs_cpu),
        pytest.param({"engine": "cpu", "strategy": "tensor"}, marks=needs_cpu),
        pytest.param({"engine": ["mlx", "cpu"]}, marks=[needs_cpu, pytest.mark.exhaustive]),
        pytest.param(
            {"engine": "mlx", "strategy": "tensor"},
            marks=[pytest.mark.exhaustive, pytest.mark.ranks_in_processes],
        ),
    ],
    ids=str,
)
def layout(request, tiny_folder):
    with exo.load(tiny_folder, ranks=2, **request.param) as model:
        yield model


def at(site, layers, change, where=lambda p: p >= 0):
    """As an edit of the reference: `change(values, positions, layer)`, in the rows `where` says."""

    def edit(at_site, layer, x, positions):
        if at_site == site and layer in layers:
            shape = (-1, 1) if site == "scores" else (-1, *[1] * (x.ndim - 1))
            return np.where(where(positions).reshape(shape), change(x.copy(), positions, layer), x)
        return None

    return edit


def put(index, value):
    def change(x, *_):
        x[index] = value
        return x

    return change


def clamped(value):
    return lambda x, *_: x + np.outer(value - x @ UNIT, UNIT)


def patched_scores(x, positions, _):
    if positions[0] == 0:
        x[2] = SCORES[2]
    return x


EVERY = slice(None)
CASES = {
    "project all": (exo.Project("all", 1e-25 * VECTOR), at("residual", range(4), clamped(0))),
    "clamp": (
        exo.Clamp([0, -1], VECTOR, value=8, site="residual_mid", positions=slice(3, None, 2)),
        at("residual_mid", (0, 3), clamped(8), lambda p: (p >= 3) & (p % 2 == 1)),
    ),
    "reply": (
        exo.Steer(1, VECTOR, positions="reply"),
        at("residual", [1], lambda x, *_: x + VECTOR, lambda p: p >= 12),
    ),
    "prompt": (
        exo.Patch(2, ROWS, site="mlp_output", positions="prompt"),
        at("mlp_output", [2], lambda x, p, _: ROWS[p % 12], lambda p: p < 12),
    ),
    "from the end": (
        exo.Steer(2, ROWS, positions=slice(-3, -1)),
        at("residual", [2], lambda x, p, _: x + ROWS[p % 12], lambda p: (p == 9) | (p == 10)),
    ),
    "by layer": (
        exo.Steer("all", {1: ROWS[1], 3: ROWS[3]}, 0.5),
        at("residual", (1, 3), lambda x, _, layer: x + ROWS[layer] / 2),
    ),
    "neurons": (exo.Patch(3, 9.0, neurons=[100, 3]), at("neurons", [3], put((EVERY, [3, 100]), 9))),
    "a neuron each": (
        exo.Patch(0, [9.0, -4.0], neurons=[-1, 3]),
        at("neurons", [0], put((EVERY, [3, -1]), [-4, 9])),
    ),
    "queries": (exo.Ablate([0, 3], site="queries", heads=3), at("queries", (0, 3), put((EVERY, 3), 0))),
    "keys": (
        exo.Patch("all", VECTOR[:16], site="keys", heads=1, positions=[2, 13]),
        at("keys", range(4), put((EVERY, 1), VECTOR[:16]), lambda p: (p == 2) | (p == 13)),
    ),
    "values": (exo.Ablate("all", site="values", heads=0), at("values", range(4), put((EVERY, 0), 0))),
    "mask": (
        exo.Mask([0, 3], heads=[1, 2], queries=slice(4, None), keys=slice(1, 4)),
        at("scores", (0, 3), put(([1, 2], EVERY, slice(1, 4)), -np.inf), lambda p: p >= 4),
    ),
    "mask the prompt": (
        exo.Mask("all", queries="reply", keys="prompt"),
        at("scores", range(4), put((..., slice(12)), -np.inf), lambda p: p >= 12),
    ),
    "scores": (exo.Patch([1, 2], SCORES, site="scores", heads=2), at("scores", (1, 2), patched_scores)),
    "hook of layers": (
        exo.Hook("all", lambda x, layer: x * (layer + 2), site="attention_output"),
        at("attention_output", range(4), lambda x, _, layer: x * (layer + 2)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_reply_with_the_edit_is_that_of_the_reference(model, tiny_folder, name):
    edit, reference = CASES[name]
    reply = model.generate(PROMPT, max_tokens=5, edits=[edit], capture="logits", **GREEDY)
    plain = Plain(tiny_folder)
    expected = [*plain.extend(PROMPT, reference), *(plain.extend([t], reference)[0] for t in reply.tokens)]
    assert_close(reply.trace.logits, expected)
    assert reply.tokens == np.argmax(expected, axis=1)[11:-1].tolist()
    assert np.abs(expected - Plain(tiny_folder).extend(reply.trace.tokens)).max() > 0.02
    assert model.generate(PROMPT, max_tokens=5, edits=[edit], **GREEDY).tokens == reply.tokens


@pytest.mark.parametrize("name", ["project all", "clamp", "neurons", "values", "mask", "scores"])
def test_a_saved_cache_remembers_the_edit(model, tiny_folder, tmp_path, name):
    (edit, reference), plain = CASES[name], Plain(tiny_folder)
    model.prefill(PROMPT, edits=[edit]).save(tmp_path / "cache")
    cache = model.restore(tmp_path / "cache")
    cache.rewind(2)
    assert_close(cache.logits(), plain.extend(PROMPT, reference)[9])


def test_a_masked_key_gets_no_weight_and_the_others_share_it(model):
    before = model.trace(PROMPT, capture="attention", layers=3).attention[3]
    mask = exo.Mask(3, heads=[2], queries=[-1], keys=[1, 5])
    trace = model.trace(PROMPT, capture=["scores", "attention"], layers=3, edits=[mask])
    before[2, -1, [1, 5]] = 0
    assert_close(trace.attention[3], before / before.sum(axis=-1, keepdims=True))
    assert np.array_equal(trace.scores[3] == -np.inf, before == 0)


def test_a_hook_gets_scores_as_they_are_captured(model):
    def hide(scores):
        scores[2, -1, [1, 5]] = -np.inf
        return scores

    mask = exo.Mask(3, heads=[2], queries=[-1], keys=[1, 5])
    assert_close(*(model.logits(PROMPT, edits=[each]) for each in (mask, exo.Hook(3, hide, site="scores"))))


def test_patching_a_whole_capture_gives_the_donors_result(model):
    donor = model.trace(ids(12, 5), capture=["values", "scores"])
    edits = [exo.Patch("all", donor.values), exo.Patch(range(4), donor.scores)]
    patched = model.trace(PROMPT, capture="heads", edits=edits)
    assert_close(np.stack(patched.heads), np.stack(model.trace(donor.tokens, capture="heads").heads))


def test_edited_logits_are_what_is_sampled_and_scored(model, tiny_folder):
    plain, bias = Plain(tiny_folder), np.zeros(320)
    bias[greedy(plain, 3, plain.extend(PROMPT)[-1])] = -np.inf
    edit, plain = exo.Steer(-1, bias, site="logits"), Plain(tiny_folder)
    reply = model.generate(PROMPT, max_tokens=3, edits=[edit], **GREEDY)
    expected = plain.extend(PROMPT + reply.tokens) + bias
    assert reply.tokens == expected.argmax(axis=1)[11:-1].tolist()
    assert_close(model.score(PROMPT + reply.tokens, edits=[edit])[11:], reply.logprobs)
    assert_close(model.logits(PROMPT, positions=[7, 2], edits=[edit]), expected[[7, 2]])


def test_noise_depends_on_the_seed_the_layer_and_the_position_alone(model):
    def added(**options):
        edits = [exo.Ablate([0, 3]), exo.Noise([0, 3], std=0.5, **options)]
        return np.stack(model.trace(ids(150), capture="residual", layers=[0, 3], edits=edits).residual)

    noise = added(seed=4)
    assert noise.std() == pytest.approx(0.5, rel=0.02)
    assert abs(np.corrcoef(noise[0].ravel(), noise[1].ravel())[0, 1]) < 0.04
    assert abs(np.corrcoef(noise[0, 1:].ravel(), noise[0, :-1].ravel())[0, 1]) < 0.04
    assert np.array_equal(added(seed=4, positions=[149, 7])[:, [7, 149]], noise[:, [7, 149]])
    assert not np.allclose(added(), added())
    edits = [exo.Noise(1, std=2)]
    first, again, other = (
        model.generate(PROMPT, max_tokens=4, edits=edits, seed=n, **GREEDY) for n in (1, 1, 2)
    )
    assert first.logprobs.tolist() == again.logprobs.tolist() != other.logprobs.tolist()


def test_a_cache_that_goes_on_with_its_noise_gets_none_twice(model):
    noise = exo.Noise(1, std=2, positions=-1)
    cache = model.prefill(PROMPT, edits=[noise])
    best = cache.logits().argsort()[::-1][:5].tolist()
    reply = cache.generate(max_tokens=1, top_logprobs=5, edits=[noise], **GREEDY)
    assert [each.token for each in reply.top_logprobs[0]] == best


def test_a_noise_with_another_seed_of_its_own_is_another_edit(model):
    noises = [exo.Noise(1, std=2, seed=seed, positions=-1) for seed in (1, 2)]
    cache = model.prefill(PROMPT, edits=noises[:1])
    for edits, expected in (noises[:1], noises[:1]), (noises[1:], noises):
        reply = cache.fork().generate(max_tokens=1, edits=edits, capture="logits", **GREEDY)
        assert_close(reply.trace.logits[0], model.logits(PROMPT, edits=expected)[-1])


def test_each_head_has_its_own_noise_however_the_edits_divide_them(model):
    whole, apart = (
        model.trace(PROMPT, capture="heads", edits=[exo.Noise(1, 1, seed=1, heads=each) for each in heads])
        for heads in ([range(4)], [[3, 0], [1], [2]])
    )
    assert_close(apart.heads[1], whole.heads[1])


def test_a_function_gets_its_neurons_in_the_order_in_which_they_are_named(model):
    edits = [exo.Read(1, np.copy, neurons=[40, 1]), exo.Hook(1, lambda x: 0 * x + [7, 8], neurons=[40, 1])]
    trace = model.trace(PROMPT, capture="neurons", edits=edits)
    assert_close(trace.reads["copy"], model.trace(PROMPT, capture="neurons").neurons[1][:, [40, 1]])
    assert trace.neurons[1][0, [40, 1]].tolist() == [7, 8]


def test_a_capture_implies_its_site(model):
    trace = model.trace(PROMPT, capture="mlp_output")
    edits = exo.Steer(1, trace.mlp_output), exo.Project("all", trace.mlp_output)
    assert [edit.site for edit in (*edits, exo.Clamp(1, trace.mlp_output, 2))] == ["mlp_output"] * 3


def test_arrays_and_ids_may_be_those_of_mlx(model):
    vector = mx.array(VECTOR.astype(np.float32)).astype(mx.bfloat16)
    expected = model.logits(PROMPT, edits=[exo.Steer(1, np.array(vector.astype(mx.float32)), positions=[2])])
    edit = exo.Steer(mx.array(1), vector, positions=mx.array([2]))
    for prompt in mx.array(PROMPT), mx.array([PROMPT]), list(mx.array(PROMPT)):
        assert np.array_equal(model.logits(prompt, edits=[edit]), expected)
    trace = model.trace(PROMPT, edits=[exo.Read(1, nn.RMSNorm(64, eps=1e-9), name="unit")])
    assert_close((trace.reads["unit"] ** 2).mean(axis=1), np.ones(12))


@pytest.mark.exhaustive
def test_arrays_and_ids_may_be_those_of_pytorch(model):
    import torch

    vector = torch.tensor(VECTOR, dtype=torch.bfloat16, requires_grad=True)
    expected = model.logits(PROMPT, edits=[exo.Steer(1, vector.detach().float().numpy(), positions=[2])])
    edit = exo.Steer(torch.tensor(1), vector, torch.tensor(1.0), positions=torch.tensor([2]))
    for prompt in torch.tensor(PROMPT), torch.tensor([PROMPT]), list(torch.tensor(PROMPT)):
        assert np.array_equal(model.logits(prompt, edits=[edit]), expected)
    encoder = torch.nn.Linear(64, 3, bias=False, dtype=torch.float64)
    trace = model.trace(PROMPT, edits=[exo.Read(1, encoder.forward)])
    assert_close(trace.reads["forward"], trace.residual[1] @ encoder.weight.detach().numpy().T)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: exo.Mask(1, keys=[0]), r"position 0 nothing to attend to.*queries=slice\(1, None\)"),
        (lambda: exo.Mask(1, keys=[12]), "Position 12 would never be run"),
        (lambda: exo.Mask(1, keys=[]), "needs some keys"),
        (lambda: exo.Ablate(1, positions="reply"), "This call has no reply"),
        (lambda: exo.Ablate(1, positions=slice(12, None)), r"slice\(12, None\) has none of them"),
        (lambda: exo.Ablate(1, positions=slice(None, None, -1)), "a slice that goes forward"),
        (lambda: exo.Ablate(1, positions="answer"), "one of 'prompt', 'reply'"),
        (lambda: exo.Ablate([1, -3]), "name one twice"),
        (lambda: exo.Ablate([]), 'a number, some numbers or "all"'),
        (lambda: exo.Ablate(1, neurons=[10**6]), "There is no neuron 1000000"),
        (lambda: exo.Ablate(1, site="keys", heads=2), "no key-value head 2: the layer has 2"),
        (lambda: exo.Ablate(1, heads=1, neurons=1), "has no neurons"),
        (lambda: exo.Ablate("all", experts=1), "has no 'router'.*No layer has"),
        (lambda: exo.Ablate(2, site="logits"), "Name layer -1"),
        (lambda: exo.Project(1, np.zeros(64)), "all zeros"),
        (lambda: exo.Project(1, ROWS[:3]), "rows for 3 tokens"),
        (lambda: exo.Project(1, VECTOR, site="scores"), "Scores have no directions"),
        (
            lambda: exo.Patch(1, SCORES[..., :5], site="scores"),
            r"\(4, 12, 5\), but 'scores' has \[4, tokens, 12\]",
        ),
        (lambda: exo.Patch([0, 1], {0: ROWS}), "no array for layer 1"),
        (lambda: exo.Steer(1, np.full(64, -np.inf)), "NaN or infinity"),
        (lambda: exo.Noise(1, -1), "std must be a number from 0"),
        (lambda: exo.Read(1, np.abs), r"no place for what it returns. Pass it to trace\(\)"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(model, edit, message):
    with pytest.raises(exo.RequestError, match=message):
        model.logits(PROMPT, edits=[edit()])


def test_an_edit_shows_as_it_was_written():
    assert [
        repr(CASES[name][0]) for name in ("project all", "reply", "a neuron each", "queries", "mask")
    ] == [
        "Project('all', <array (64,)>)",
        "Steer(1, <array (64,)>, scale=1, positions='reply')",
        "Patch(0, <array (2,)>, neurons=[-1, 3])",
        "Ablate([0, 3], site='queries', heads=[3])",
        "Mask([0, 3], heads=[1, 2], queries=slice(4, None), keys=slice(1, 4))",
    ]
