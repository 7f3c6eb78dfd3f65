"""What the interface promises, for both engines, against stock mlx-lm."""

import numpy as np
import pytest

from exo_jupyter.engines.base import Segment
from exo_jupyter.protocol.arrays import Boundary
from tests.engines.conformance import shard_of
from tests.support.engines import ENGINES, stock_logits

TOKENS = np.random.default_rng(1).integers(0, 320, (3, 30)).tolist()


@pytest.mark.parametrize("first", ENGINES)
@pytest.mark.parametrize("second", ENGINES)
def test_any_two_engines_run_a_ragged_batch(tiny_folder, first, second):
    head, tail = shard_of(first, tiny_folder, range(1)), shard_of(second, tiny_folder, range(1, 4))
    starts, logits = [0, 0, 0], [[], [], []]
    for lengths in ([17, 1, 0], [1, 9, 29], [12, 20, 1]):
        spans = [
            (n, starts[n], TOKENS[n][starts[n] : starts[n] + length])
            for n, length in enumerate(lengths)
            if length
        ]
        hidden = head.forward([Segment(*span) for span in spans])
        results = tail.forward(
            [Segment(*span, range(len(span[2])), h) for span, h in zip(spans, hidden, strict=True)]
        )
        for (n, _, tokens), result in zip(spans, results, strict=True):
            starts[n] += len(tokens)
            logits[n].append(result)  # fetched only after later steps
    for tokens, parts in zip(TOKENS, logits, strict=True):
        fetched = np.concatenate([tail.fetch(part) for part in parts])
        assert fetched.dtype == np.float32
        np.testing.assert_allclose(fetched, stock_logits(tiny_folder, tokens), atol=1e-3)


@pytest.mark.parametrize("name", ENGINES)
def test_freeing_releases_only_that_sequence(tiny_folder, name):
    engine = shard_of(name, tiny_folder, range(4))
    assert engine.cache_bytes() == 0
    engine.forward([Segment(n, 0, TOKENS[n][:-1]) for n in range(2)])
    both = engine.cache_bytes()
    for _ in range(2):
        engine.free(0)
    assert engine.cache_bytes() == both / 2 > 0
    (logits,) = engine.forward([Segment(1, 29, TOKENS[1][-1:], [0])])
    np.testing.assert_allclose(engine.fetch(logits), stock_logits(tiny_folder, TOKENS[1])[-1:], atol=1e-3)


@pytest.mark.parametrize("name", ENGINES)
def test_a_failed_segment_leaves_the_others_unharmed(tiny_folder, name):
    head, tail = shard_of(name, tiny_folder, range(2)), shard_of(name, tiny_folder, range(2, 4))
    (hidden,) = head.forward([Segment(1, 0, TOKENS[1])])
    bad, good = tail.forward(
        [Segment(0, 0, TOKENS[0], [0], Boundary(())), Segment(1, 0, TOKENS[1], [4, 29], hidden)]
    )
    assert isinstance(bad, Exception)
    np.testing.assert_allclose(tail.fetch(good), stock_logits(tiny_folder, TOKENS[1])[[4, 29]], atol=1e-3)
