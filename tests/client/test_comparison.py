import tracemalloc

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client import batch, comparison
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.display.presenter import view_of
from tests.support.caches import ids
from tests.support.engines import log_softmax

pytestmark = pytest.mark.ranks_in_threads

TEXTS = [ids(9, 1), ids(30, 2), ids(1, 3)]


@pytest.fixture(scope="module")
def base(tiny_folder):
    with exo.load(tiny_folder, name="base") as model:
        yield model


@pytest.fixture(scope="module")
def tuned_folder(tmp_path_factory):
    """The tiny Llama, with another MLP in layer 2."""
    config, weights = checkpoints.llama()
    weights["model.layers.2.mlp.down_proj.weight"] *= 0.5
    return checkpoints.write(tmp_path_factory.mktemp("tuned"), config, weights)


def plain_run(folder, tokens):
    residuals = []
    logits = Plain(folder).extend(
        tokens, lambda site, _, x, at: residuals.append(x) if site == "residual" else None
    )
    return log_softmax(logits), np.array(residuals)


def divergence(p, q):
    return (np.exp(p) * (p - q)).sum(axis=-1)


def test_drift_and_divergence_equal_the_reference(base, tiny_folder, tuned_folder, monkeypatch):
    monkeypatch.setattr(comparison, "_LOGITS_AT_ONCE", 4 * 320)
    with exo.load(tuned_folder, name="tuned", ranks=2) as tuned:
        found = exo.compare(base, tuned, iter(TEXTS))
    distances, all_kl = [], []
    for text, kl, tokens in zip(TEXTS, found.kl, found.tokens, strict=True):
        (p, ours), (q, theirs) = plain_run(tiny_folder, text), plain_run(tuned_folder, text)
        assert (tokens.tolist(), kl.dtype) == (text, np.float32)
        np.testing.assert_allclose(kl, divergence(p, q), atol=1e-5)
        distances.append(np.linalg.norm(theirs - ours, axis=-1) / np.linalg.norm(ours, axis=-1))
        all_kl += divergence(p, q).tolist()
    np.testing.assert_allclose(found.drift, np.hstack(distances).mean(axis=1), atol=1e-5)
    assert found.drift[1] < 1e-5 < 0.1 < found.drift[2]
    assert found.mean_kl == pytest.approx(np.mean(all_kl), abs=1e-5)


def test_models_of_other_shapes_have_only_a_divergence(base, tiny_folder, tmp_path):
    with exo.load(checkpoints.write_random(tmp_path, layers=2), name="short") as short:
        found = exo.compare(base, short, TEXTS[:1])
    expected = divergence(*(plain_run(folder, TEXTS[0])[0] for folder in (tiny_folder, tmp_path)))
    np.testing.assert_allclose(found.kl[0], expected, atol=1e-4)
    with pytest.raises(exo.RequestError, match="base has 4 layers of width 64, and tuned has 2 layers"):
        _ = found.drift
    assert "no drift" in view_of(found).text


@pytest.mark.parametrize(
    ("vocab", "message"), [(300, "320 and 300 logits"), (320, "260 is '' in base, and 'aa'")]
)
def test_another_tokenizer_is_refused(base, tmp_path, vocab, message):
    checkpoints.write_tokenizer(
        checkpoints.write_random(tmp_path, vocab=vocab), [2 * each for each in "abcdef"]
    )
    with exo.load(tmp_path, name="other") as other, pytest.raises(exo.RequestError, match=message):
        exo.compare(base, other, ["a"])


def test_bad_arguments_are_refused(base, monkeypatch):
    for arguments, message in [
        ((base, "tuned", ["a"]), "tuned must be a Model"),
        ((base, base, "a"), r"For one, pass \[text\]"),
        ((base, base, []), "texts is empty"),
        ((base, base, ["a", None]), r"texts\[1\] is refused"),
        ((base, base, ["a", [999]]), r"texts\[1\]"),
    ]:
        with pytest.raises(exo.RequestError, match=message):
            exo.compare(*arguments)
    monkeypatch.setattr(comparison, "room_for_arrays", lambda: 10**5)
    with pytest.raises(exo.RequestError, match=r"texts\[1\] has 30 tokens.*Cut it"):
        exo.compare(base, base, TEXTS)


def test_memory_does_not_grow_with_the_texts(base, monkeypatch):
    monkeypatch.setattr(batch, "_WAITING_BYTES", 1)
    each = 60 * 4 * (320 + 4 * 64)

    def peak(count):
        tracemalloc.start()
        try:
            assert exo.compare(base, base, (ids(60, seed) for seed in range(count))).mean_kl < 1e-9
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < peak(4) + 12 * each
