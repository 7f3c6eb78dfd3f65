"""What the tests of caches and probes share."""

import numpy as np

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from tests.engines.mlx import architectures

GREEDY = {"temperature": 0, "ignore_eos": True}
WINDOWED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def greedy(plain, count, logits=None, edit=None):
    """The reference's next tokens, all of which it then holds."""
    tokens, logits = [], plain.next_logits(edit) if logits is None else logits
    for _ in range(count):
        tokens.append(int(logits.argmax()))
        logits = plain.extend(tokens[-1:], edit)[0]
    return tokens


def write_architecture(name, parent, **sizes):
    folder = architectures.write_checkpoint(name, parent / name, vocab_size=320, **sizes)
    checkpoints.write_tokenizer(folder)
    return folder


def cramped(folder, context, *, spare=50_000, **options):
    """A model whose memory holds one cache of `context` tokens, and hardly more."""
    needed = sum(rank.memory for rank in exo.plan(folder, context=context, **options).ranks)
    return exo.load(folder, context=context, hosts=[exo.Host("localhost", memory=needed + spare)], **options)


def assert_holds_the_same(cache, plain):
    assert (cache.tokens, cache.positions) == (plain.tokens, plain.positions)
    for layer in (1, 3) if plain.length else ():
        assert_close(cache.keys(layer), plain.keys(layer))
        assert_close(cache.values(layer), plain.values(layer))
        assert cache.positions_in(layer, 1) == plain.positions_in(layer, 1)
