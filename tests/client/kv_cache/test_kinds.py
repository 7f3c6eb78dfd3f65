"""Layers that hold something other than plain keys and values, against stock mlx-lm."""

import mlx.core as mx
import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from tests.support.caches import GREEDY, assert_close, ids, write_architecture
from tests.support.engines import log_softmax, stock_logits

pytestmark = pytest.mark.ranks_in_threads


@pytest.fixture(autouse=True)
def _no_kernel_compiler():
    mx.disable_compile()
    yield
    mx.enable_compile()


def check_reuse_and_files(model, folder, tmp_path):
    first = model.generate(ids(20), max_tokens=3, **GREEDY)
    prompt = [*ids(20), *first.tokens, 1, 2]
    reply = model.generate(prompt, max_tokens=1, **GREEDY)
    expected = stock_logits(folder, [*prompt, 7])
    assert reply.usage.cached_tokens == 22
    assert_close(reply.logprobs[0], log_softmax(expected[-2]).max())
    model.prefill(prompt).fork().save(tmp_path / "cache")
    cache = model.restore(tmp_path / "cache")
    assert cache.fork().generate(max_tokens=1, **GREEDY).tokens == reply.tokens
    assert_close(cache.extend([7]), expected[-1])


def test_a_small_context_with_a_window_in_every_layer(tmp_path):
    windows = {"sliding_window": 16, "layer_types": ["sliding_attention"] * 4}
    with exo.load(checkpoints.write_random(tmp_path / "windows", context=40, **windows)) as model:
        cache = model.prefill(ids(40))
        shortest = 24 + np.argsort(cache.key_norms()[..., 24:].mean(axis=(0, 1)))[:8]
        cache.compress("key_norm", keep=8, recent=0)
        assert cache.positions == sorted(shortest)  # and none of those that have left the window
        with pytest.raises(exo.RequestError, match=r"reached position 40.*evicted ones too"):
            cache.generate()


def test_a_latent_cache(tmp_path):
    folder = write_architecture("deepseek_v3", tmp_path)
    with exo.load(folder, ranks=2, engine="mlx") as model:
        check_reuse_and_files(model, folder, tmp_path)
        cache = model.prefill(ids(10))
        with pytest.raises(exo.RequestError, match=r"no keys of its own: it holds .*latent.*state\(3\)"):
            cache.keys(-1)
        assert_close(cache.key_norms(3)[0], np.linalg.norm(cache.state(3)["latent"], axis=-1))
        cache.compress("attention", keep=6)
        assert cache.state(0)["latent"].shape[1] == 6


def test_a_hybrid_of_recurrent_and_attention_layers(tmp_path):
    folder = write_architecture("qwen3_next", tmp_path)
    with exo.load(folder, ranks=2, engine="mlx") as model:
        check_reuse_and_files(model, folder, tmp_path)
        cache = model.prefill(ids(10))
        attending = [each.layer for each in cache.layers if each.rows == "keys"]
        assert 0 < len(attending) < 4
        assert "recurrent" in cache.layers[0].holds
        for refused in (lambda: cache.keys(0), lambda: cache.rewind(1), lambda: cache.evict([1])):
            with pytest.raises(exo.RequestError, match="recurrent"):
                refused()

        trace, received = model.trace(ids(10)), cache.attention_received()
        assert list(trace.attention) == attending
        assert np.isnan(received[0]).all()
        assert_close(received[attending[0]], trace.attention[attending[0]].sum(axis=1))
        with pytest.raises(exo.RequestError, match=r"Layer 0 has no 'attention'.*Layers that have: "):
            model.trace(ids(10), capture=["attention"], layers=[0])


@pytest.mark.slow
def test_a_model_without_attention_says_so(tmp_path):
    folder = write_architecture("mamba2", tmp_path)
    with exo.load(folder, ranks=2, engine="mlx") as model:
        check_reuse_and_files(model, folder, tmp_path)
        with pytest.raises(exo.RequestError, match="No layer has"):
            model.trace(ids(5), capture=["attention"])
        with pytest.raises(exo.RequestError, match="This model has no attention to capture"):
            _ = model.trace(ids(5)).attention
        with pytest.raises(exo.RequestError, match="has no rows"):
            model.prefill(ids(5)).key_norms()
