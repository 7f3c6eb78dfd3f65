"""A token that runs again does so with the edits that made its row."""

import numpy as np
import pytest
from safetensors import safe_open

import exo_jupyter as exo
from exo_jupyter.client.tensor_file import TensorReader, TensorWriter
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import GREEDY, assert_close, greedy, ids
from tests.support.engines import log_softmax, needs_cpu

pytestmark = pytest.mark.ranks_in_threads

ROWS = np.random.default_rng(0).normal(0, 3, (20, 64)).astype(np.float32)
HEADS = ROWS.reshape(20, 4, 16)
NOTHING = [exo.Steer(0, np.zeros(64))]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"engine": ["cpu", "mlx"]}, marks=needs_cpu),
        pytest.param({"engine": "cpu", "strategy": "tensor"}, marks=[needs_cpu, pytest.mark.exhaustive]),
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


def at(point, change):
    """As an edit of the reference."""
    return lambda site, layer, x, positions: change(x, positions) if (site, layer) == point else None


def patched_last(x, positions):
    return np.where((positions == 19)[:, None], ROWS[0], x)


EDITS = {
    "patch": (exo.Patch(1, ROWS[0], positions=-1), at(("residual", 1), patched_last)),
    "steer": (exo.Steer(2, ROWS, site="mlp_output"), at(("mlp_output", 2), lambda x, p: x + ROWS[p])),
    "heads": (exo.Steer(2, HEADS, heads=[3, 0, 1, 2]), at(("heads", 2), lambda x, p: x + HEADS[p])),
    "ablate": (exo.Ablate(0, site="mlp_output"), at(("mlp_output", 0), lambda x, _: 0 * x)),
    "hook": (exo.Hook(1, lambda x: np.sin(3 * x)), at(("residual", 1), lambda x, _: np.sin(3 * x))),
}


@pytest.mark.parametrize("name", EDITS)
def test_the_last_token_keeps_its_edits_through_every_change(model, tiny_folder, tmp_path, name):
    (edit, reference), plain = EDITS[name], Plain(tiny_folder)
    expected = plain.extend(ids(20), reference)[-1]
    assert np.abs(expected - plain.next_logits()).max() > 0.1
    original = model.prefill(ids(20), edits=[edit])
    cache = original.fork()
    original.free()

    reply = cache.generate(max_tokens=3, edits=NOTHING, **GREEDY)
    assert reply.tokens == greedy(plain.fork(), 3, expected)
    cache.extend([1, 2], edits=[exo.Hook(1, np.negative)])
    cache.rewind(5)
    assert_close(cache.logits(), expected)

    for change in (lambda each: each.evict([3, 19]), lambda each: each.rewind(1)):
        change(cache)
        cache.save(tmp_path / "cache")
        restored = model.restore(tmp_path / "cache")
        plain.rewind(plain.length - cache.next_position)
        plain.evict({3, 19} & {*plain.positions})
        assert_close(cache.logits(), plain.next_logits(reference))
        assert_close(restored.logits(), plain.next_logits(reference))
    restored.compress("recent", keep=5)
    plain.evict(range(13))
    if name == "hook":
        with pytest.raises(exo.RequestError, match=r"A file holds no code.*extend the cache first"):
            restored.logits()
        assert_close(restored.extend([7]), plain.extend([7])[0])
    else:
        assert_close(restored.logits(), plain.next_logits(reference))


def test_attention_is_recomputed_with_the_edits_of_each_row(model):
    first = [exo.Steer(0, ROWS[0]), exo.Hook(1, lambda x: x - x.mean(0), positions=range(100))]
    later = [exo.Ablate(1, positions=[101, 105])]
    cache = model.prefill(ids(100), edits=first)
    cache.extend(ids(10, 1), edits=[first[0], *later])
    trace = model.trace(cache.tokens, edits=[*first, *later])
    assert_close(cache.attention_received(), np.stack(trace.attention).sum(axis=2))


@pytest.mark.parametrize(
    "edits",
    [
        [exo.Steer(1, ROWS[0]), exo.Steer(-3, 2 * ROWS[0], 0.5)],
        [
            exo.Hook(1, lambda x: x + ROWS[0]),
            exo.Hook(1, lambda x: x + ROWS[0]),
        ],
    ],
    ids=["steer", "hook"],
)
def test_going_on_with_the_same_edit_applies_it_once(model, tiny_folder, tmp_path, edits):
    plain, steered = Plain(tiny_folder), at(("residual", 1), lambda x, _: x + ROWS[0])
    expected = greedy(plain, 4, plain.extend(ids(20), steered)[-1], steered)
    model.prefill(ids(20), edits=edits[:1]).save(tmp_path / "cache")
    cache = model.restore(tmp_path / "cache")
    replies = [cache.generate(max_tokens=2, edits=[edit], **GREEDY) for edit in edits[::-1]]
    whole = model.generate(ids(20), max_tokens=4, edits=edits[:1], **GREEDY)
    assert [token for reply in replies for token in reply.tokens] == expected
    assert_close(np.concatenate([reply.logprobs for reply in replies]), whole.logprobs)


def test_a_hook_that_differs_by_a_number_is_another_edit(model, tiny_folder):
    plain = Plain(tiny_folder)
    plain.extend(ids(20), at(("residual", 1), lambda x, _: 2 * x))
    cache = model.prefill(ids(20), edits=[exo.Hook(1, lambda x: 2 * x)])
    reply = cache.generate(max_tokens=1, edits=[exo.Hook(1, lambda x: 3 * x)], **GREEDY)
    assert_close(
        reply.logprobs[0], log_softmax(plain.next_logits(at(("residual", 1), lambda x, _: 6 * x))).max()
    )


def test_a_hook_that_mixes_rows_gets_them_all_again_after_an_eviction(model, tiny_folder):
    plain, mean = Plain(tiny_folder), []

    def centred(x, _):
        mean.append(x[:-1].mean(0))
        return x - mean[0]

    plain.extend(ids(20), at(("residual", 1), centred))
    cache = model.prefill(ids(20), edits=[exo.Hook(1, lambda x: x - x[:-1].mean(0))])
    cache.evict(range(5, 15))
    plain.evict(range(5, 15))
    assert_close(cache.logits(), plain.next_logits(at(("residual", 1), lambda x, _: x - mean[0])))


def test_a_hook_that_does_not_repeat_itself_keeps_its_result_or_is_refused(model):
    calls = []
    cache = model.prefill(ids(20), edits=[exo.Hook(1, lambda x: calls.append(x) or x + len(calls))])
    before = cache.logits()
    cache.extend([1])
    cache.rewind(1)
    assert_close(cache.logits(), before)
    cache.evict(range(5, 15))
    with pytest.raises(exo.RequestError, match=r"does not repeat its results.*extend the cache first"):
        cache.logits()
    assert cache.extend([1]).shape == before.shape


@pytest.mark.parametrize(
    ("edits", "problem"),
    [
        ("[", "list of edits cannot be read"),
        ("[]", "stray tensor 'edits.0.positions'"),
        ('[{"kind":"Steer","layer":1,"site":"residual","heads":null}]', "'edits.0.values' is missing"),
        ('[{"kind":"Ablate","layer":9,"site":"residual","heads":null}]', "no layer 9"),
    ],
)
def test_a_file_whose_edits_do_not_fit_is_refused(model, tmp_path, edits, problem):
    good, bad = tmp_path / "good", tmp_path / "bad"
    model.prefill(ids(5), edits=[exo.Ablate(1, positions=[2, 4])]).save(good)
    with safe_open(good, "np") as file:
        assert file.get_tensor("edits.0.positions").tolist() == [2, 4]
    with good.open("rb") as source, (tmp_path / "spool").open("w+b") as spool, bad.open("wb") as target:
        reader, writer = TensorReader(source, good.stat().st_size), TensorWriter(spool)
        for name in reader.entries:
            writer.add(name, reader.read(name))
        del reader.metadata["sha256"]
        writer.finish(target, reader.metadata | {"edits": edits})
    with pytest.raises(exo.RequestError, match=problem):
        model.restore(bad)


def test_what_a_cache_hands_out_of_its_rows_is_read_only(model):
    cache = model.prefill(ids(5))
    for array in (cache.keys(0), cache.values(0), *cache.state(0).values()):
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 0


def test_hundreds_of_edits_all_apply_and_a_late_bad_one_is_named(model, tiny_folder):
    edits = [exo.Steer(1, ROWS[n % 20] / 50) for n in range(250)]
    total = sum(ROWS[n % 20] / 50 for n in range(250))
    expected = Plain(tiny_folder).extend(ids(8), at(("residual", 1), lambda x, _: x + total))
    assert_close(model.logits(ids(8), edits=edits), expected)
    with pytest.raises(exo.RequestError, match=r"edits\[250\]"):
        model.logits(ids(8), edits=[*edits, exo.Steer(1, ROWS[0], positions=[8])])
