"""What this engine promises of caches and probes beyond the interface, at sizes that fill no vector."""

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cpu.support import survey
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import cache_bytes
from tests.engines.conformance import Recorder
from tests.engines.cpu import driver, tiny

TOKENS = tiny.TOKENS


def load(folder, variant, threads=1):
    return driver.load(tiny.write(folder, *tiny.model(variant)), threads=threads)


def run(engine, sequence, start, end, **options):
    (result,) = engine.forward([Segment(sequence, start, TOKENS[start:end], range(end - start), **options)])
    if isinstance(result, Exception):
        raise result
    return result


@pytest.mark.parametrize("variant", ["head-dim", "one-key-head", "qwen3", "mistral-window", "gpt2-inner"])
def test_forking_restoring_and_rereading_change_no_bit(tmp_path, variant):
    engine = load(tmp_path, variant, threads=2)
    expected = run(engine, 0, 0, 150)
    for start, end in [(0, 70), (70, 101)]:
        run(engine, 1, start, end)
    engine.fork(1, 2, 101)
    engine.create(3, 101, range(101))
    for layer in range(4):
        engine.write(3, layer, held := engine.read(1, layer))
        lengths = [np.linalg.norm(held[name].floats(), axis=-1) for name in ("keys", "values")]
        assert_allclose(engine.norms(3, layer), lengths, rtol=1e-5)
    for sequence in (1, 2, 3):
        for start in [100] if "window" in variant else [0, 1, 16, 43, 100]:
            assert_array_equal(run(engine, sequence, start, 101, reread=True), expected[start:101])
        assert_array_equal(run(engine, sequence, 101, 150), expected[101:])


@pytest.mark.parametrize(("variant", "healthy"), [("llama", range(10)), ("mistral-window", range(91, 150))])
def test_a_nan_reaches_only_the_tokens_that_see_it(tmp_path, variant, healthy):
    def poison(site, layer, values):
        return np.where(np.arange(150)[:, None] == 10, np.nan, values)

    engine = load(tmp_path, variant)
    logits = run(engine, 0, 0, 150, probe=Recorder({("embedding", 0)}, edit=poison))
    assert np.isnan(logits[10:91]).all()
    assert_array_equal(logits[healthy], run(engine, 1, 0, 150)[healthy])


def test_a_cache_stays_within_what_the_scheduler_sets_aside(tmp_path):
    engine = load(tmp_path, "qwen3-window")
    costs = [cost for layer in survey(Checkpoint(tmp_path), "auto", "pipeline")[1].caches for cost in layer]
    length = 0
    for count in [1, 150, 99, 6, 1, 31, 1, *[150] * 8]:
        driver.step([engine], [(0, length, TOKENS[:count])])
        length += count
        engine.fork(0, 1, length)
        assert max(engine.cache_bytes(0), engine.cache_bytes(1)) <= cache_bytes(costs, length, 150)


@pytest.mark.parametrize(
    "shorten", [("evict", 0, range(10, 16_000)), ("rewind", 0, 10), ("free", 0)], ids=str
)
def test_released_memory_returns_to_the_system(tmp_path, shorten):
    engine, rows = load(tmp_path, "whole-vectors"), Tensor.of(np.ones((4, 16_000, 32), np.float32))
    engine.create(0, 16_000, range(16_000))
    for layer in range(4):
        engine.write(0, layer, {"keys": rows, "values": rows})
    before, held = psutil.Process().memory_info().rss, 8 * rows.data.nbytes
    getattr(engine, shorten[0])(*shorten[1:])
    assert before - psutil.Process().memory_info().rss > held / 2
    assert engine.cache_bytes() < held / 100


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda engine: engine.fork(0, 1, 51), "cannot go back"),
        (lambda engine: engine.rewind(0, 0), "cannot go back"),
        (lambda engine: engine.rewind(0, 30), "left this model's sliding window"),
        (lambda engine: run(engine, 0, 30, 50, reread=True), "left this model's sliding window"),
        (lambda engine: run(engine, 0, 49, 51, reread=True), "cannot reread 2 tokens"),
        (lambda engine: engine.evict(0, [50]), "from 0 to 49"),
        (lambda engine: engine.read(1, 0), "no cache"),
        (lambda engine: engine.norms(0, 4), "Layer 4"),
        (lambda engine: engine.create(0, 5, [1, 1]), "must ascend"),
        (lambda engine: engine.create(0, 5, [5]), "must ascend"),
        (lambda engine: engine.unembed(np.zeros((2, 61), np.float32)), r"\[rows, 60\]"),
        (lambda engine: run(engine, 0, 50, 51, probe=Recorder({("embedding", 1)})), "no site"),
        (lambda engine: run(engine, 0, 50, 51, probe=Recorder(queries=[1])), "must ascend"),
        (lambda engine: run(engine, 0, 50, 52, probe=Recorder(edit=lambda *_: np.ones(60))), "has the shape"),
    ],
)
def test_what_would_leave_the_kernels_bounds_is_refused(tmp_path, ask, message):
    engine = load(tmp_path, "mistral-window")
    expected = run(engine, 9, 0, 60)
    run(engine, 9, 0, 50)
    engine.fork(9, 0, 50)
    with pytest.raises(RequestError, match=message):
        ask(engine)
    assert_array_equal(run(engine, 0, 50, 60), expected[50:])
