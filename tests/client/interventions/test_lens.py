import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.interventions import lens as lens_module
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import assert_close, ids
from tests.support.engines import log_softmax

pytestmark = pytest.mark.ranks_in_threads

VECTORS = np.random.default_rng(0).normal(0, 2, (5, 64))


def test_the_lens_follows_named_tokens(model, tiny_folder):
    plain, residuals = Plain(tiny_folder), []
    plain.extend(
        ids(9), lambda site, layer, values, _: residuals.append(values) if site == "residual" else None
    )
    logits = plain.unembed(np.array(residuals))[1:3, [8, 2]]
    lens = model.trace(ids(9), layers=[1, 2], positions=[-1, 2], logits=False).lens(tokens=["B", 65, "B"])
    own = logits[..., [66, 65, 66]]
    assert (lens.layers, lens.tokens[1, 1].tolist(), list(lens.pieces[0, 1])) == (
        [1, 2],
        [66, 65, 66],
        list("BAB"),
    )
    assert_close(lens.logits, own)
    assert_close(lens.probs, np.exp(log_softmax(logits))[..., [66, 65, 66]])
    assert lens.ranks.tolist() == (logits[..., None, :] > own[..., None]).sum(axis=-1).tolist()


def test_any_vectors_can_be_unembedded(model, tiny_folder, monkeypatch):
    monkeypatch.setattr(lens_module, "_REQUEST_BYTES", 2 * 4 * 64)
    logits = Plain(tiny_folder).unembed(VECTORS)
    found = model.unembed(VECTORS)
    assert found.tokens.tolist() == np.argsort(-logits)[:, :10].tolist()
    assert found.ranks.tolist() == [list(range(10))] * 5
    assert_close(found.logits, -np.sort(-logits)[:, :10])
    assert_close(found.probs, -np.sort(-np.exp(log_softmax(logits)))[:, :10])
    assert model.unembed(VECTORS[3], top_k=2).tokens.tolist() == found.tokens[3, :2].tolist()
    assert_close(model.unembed(VECTORS, tokens=np.array([7, 3])).logits, logits[:, [7, 3]])
    assert model.unembed(VECTORS[0], tokens="A").pieces.tolist() == ["A"]


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        (VECTORS.T, {}, r"must be \[64\], or \[n, 64\] with at least one row, not \[64, 5\]"),
        (VECTORS[:0], {}, "at least one row"),
        (VECTORS * np.nan, {}, "NaN or infinite"),
        (VECTORS, {"top_k": 321}, "top_k must be"),
        (VECTORS, {"tokens": []}, "tokens is empty"),
        (VECTORS, {"tokens": ["A", "BC"]}, r"tokens\[1\] must be one token"),
        (VECTORS, {"tokens": [320]}, "320"),
    ],
)
def test_bad_arguments_are_refused(model, vectors, options, message):
    with pytest.raises(exo.RequestError, match=message):
        model.unembed(vectors, **options)
