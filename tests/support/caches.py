"""What the tests of caches and probes share."""

import numpy as np

from tests.engines.mlx import architectures
from tests.support import checkpoints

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


def write_architecture(name, parent):
    folder = architectures.write_checkpoint(name, parent / name, vocab_size=320)
    checkpoints.write_tokenizer(folder)
    return folder
