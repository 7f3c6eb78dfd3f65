"""The reference for caches and probes, against stock mlx-lm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from exo_jupyter.conformance.checkpoints import write_random
from exo_jupyter.conformance.plain import Plain
from tests.support.engines import stock_logits

TOKENS = np.random.default_rng(2).integers(0, 320, 30).tolist()
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}


@pytest.mark.parametrize("settings", [{}, WINDOWED])
def test_logits_match_however_the_tokens_arrive(tmp_path, settings):
    plain = Plain(write_random(tmp_path, **settings))
    first = plain.extend([*TOKENS[:12], 5, 6])[:12]
    plain.fork().extend([7])
    plain.rewind(2)
    expected = stock_logits(tmp_path, TOKENS)
    assert_allclose(np.concatenate([first, plain.extend(TOKENS[12:])]), expected, atol=1e-4)
    assert_allclose(plain.next_logits(), expected[-1], atol=1e-4)
    assert plain.tokens == TOKENS


def test_keys_match_and_eviction_is_a_mask(tiny_folder):
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    model, _ = load_model(tiny_folder)
    caches, evicted = make_prompt_cache(model), [0, 7, 8, 19]
    mask = np.tri(30, dtype=bool)
    mask[20:, evicted] = False
    x = model.model.embed_tokens(mx.array([TOKENS]))
    for layer, cache in zip(model.layers, caches, strict=True):
        x = layer(x, mx.array(mask), cache)

    plain = Plain(tiny_folder)
    plain.extend(TOKENS[:20])
    plain.evict(evicted)
    assert_allclose(plain.extend(TOKENS[20:]), model.lm_head(model.model.norm(x))[0, 20:], atol=1e-4)
    assert plain.positions == sorted(set(range(30)) - set(evicted))
    assert_allclose(plain.keys(3), np.array(caches[3].keys)[0][:, plain.positions], atol=1e-4)
    assert_allclose(plain.values(3), np.array(caches[3].values)[0][:, plain.positions], atol=1e-4)
