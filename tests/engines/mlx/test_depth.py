"""A pass that stops early shows a probe what a whole one does, and runs no later layer."""

from itertools import pairwise

import numpy as np
import pytest

from exo_jupyter.engines.base import Segment
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.mlx.pipeline import load_shard
from tests.engines.mlx.test_caches import TOKENS
from tests.engines.mlx.test_probes import Recorder
from tests.engines.mlx.test_sweep import every_architecture, shape_of

SPANS = list(pairwise([0, 6, 7, 8, 11]))  # a chunk, two single tokens that turn a window's ring, a chunk


def seen_at(engine, point, depths):
    """The activations at `point`, when each of SPANS runs to its own of `depths`."""
    seen = []
    for (start, stop), depth in zip(SPANS, depths, strict=True):
        probe = Recorder([point])
        (result,) = engine.forward([Segment(0, start, TOKENS[start:stop], probe=probe, depth=depth)])
        assert not isinstance(result, Exception), result
        seen.append(probe.seen[point])
        engine.swap_out(0, 0)
        engine.swap_in(0)
    return np.concatenate(seen)


@every_architecture({"gemma3_text", "lfm2", "gemma4_text+shared"})
def test_a_pass_that_stops_early_computes_the_same(name, tmp_path):
    folder = write_checkpoint(name, tmp_path)
    layers = range(shape_of(name)[0])
    engine = load_shard(folder, layers)
    for layer in layers:
        served = {"residual", "heads", "mlp_output"} - engine.describe(layer).unserved.keys()
        for site in sorted(served)[-1:]:
            whole = seen_at(engine, (site, layer), [None] * 4)
            for depths in [layer + 1] * 4, [None] + [layer + 1] * 3:
                np.testing.assert_array_equal(seen_at(engine, (site, layer), depths), whole)


@pytest.mark.parametrize("cache_bits", [None, 8])
def test_the_later_layers_hold_next_to_nothing(cache_bits, tmp_path):
    engine = load_shard(write_checkpoint("gemma2", tmp_path), range(4), cache_bits=cache_bits)
    for start in 0, 256:
        engine.forward([Segment(0, start, [5] * 256), Segment(1, start, [5] * 256, depth=1)])
    assert engine.cache_bytes(1) < 0.3 * engine.cache_bytes(0)
