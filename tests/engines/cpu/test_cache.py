"""What this engine promises of caches and probes beyond the interface, at sizes that fill no vector."""

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from exo_jupyter.conformance.driver import some_heads
from exo_jupyter.conformance.recorder import Recorder
from exo_jupyter.engines.base import Segment, Shard, TensorShare
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cpu.kv_cache.block_pool import BlockPool
from exo_jupyter.engines.cpu.survey import survey
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Portion, Survey, cache_bytes
from tests.engines.cpu import driver, tiny

TOKENS = tiny.TOKENS


def load(folder, variant, threads=1, cache_bits=None):
    return driver.load(tiny.write(folder, *tiny.model(variant)), threads=threads, cache_bits=cache_bits)


def costs_of(folder, cache_bits=None):
    _, facts = survey(Checkpoint(folder), Survey(str(folder), cache_bits=cache_bits))
    return [cost for layer in facts.caches for cost in layer]


def run(engine, sequence, start, end, **options):
    (result,) = engine.forward([Segment(sequence, start, TOKENS[start:end], range(end - start), **options)])
    if isinstance(result, Exception):
        raise result
    return result


@pytest.mark.parametrize("variant", ["head-dim", "one-key-head", "qwen3", "mistral-window", "gpt2-inner"])
@pytest.mark.parametrize("cache_bits", [None, 16, 8])
def test_forking_restoring_and_rereading_change_no_bit(tmp_path, variant, cache_bits):
    engine = load(tmp_path, variant, 2, cache_bits)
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


@pytest.mark.parametrize("cache_bits", [None, 16, 8])
def test_threads_that_share_a_long_head_change_no_bit(tmp_path, cache_bits):
    """One cached head of four panels and two groups, so that four threads each take a piece."""
    folder = tiny.write(tmp_path, *tiny.model("head-dim", head_dim=64, num_key_value_heads=1))
    results = []
    for threads in (1, 4):
        engine = driver.load(folder, threads=threads, cache_bits=cache_bits)
        driver.logits([engine], TOKENS * 2)
        engine.evict(0, range(280, 300), some_heads(20)[:, :1])
        segments = [Segment(0, 297, TOKENS[-3:], range(3), reread=True), Segment(0, 300, [5], [0])]
        results.append(np.concatenate([engine.forward([each])[0] for each in segments]))
    assert np.isfinite(results).all()
    assert_array_equal(*results)


@pytest.mark.parametrize("cache_bits", [None, 16, 8])
@pytest.mark.parametrize("variant", ["head-dim", "qwen3-window"])
def test_a_cache_takes_what_the_scheduler_sets_aside(tmp_path, variant, cache_bits):
    engine, length = load(tmp_path, variant, cache_bits=cache_bits), 0
    costs = costs_of(tmp_path, cache_bits)
    for count in [1, 43, 19, 1, 1, 31, 1, *[43] * 8]:
        driver.step([engine], [(0, length, TOKENS[:count])])
        length += count
        spare = cache_bytes(costs, length, 43) - engine.cache_bytes()
        assert spare >= 0 if "window" in variant else spare == 0


def test_eight_bits_hold_over_three_and_a_half_times_the_tokens(tmp_path):
    tiny.write(tmp_path, *tiny.model("whole-vectors"))
    assert costs_of(tmp_path)[0].per_token > 3.5 * costs_of(tmp_path, 8)[0].per_token


def test_forks_share_every_block_that_neither_has_changed(tmp_path):
    engine = load(tmp_path, "llama")
    column = cache_bytes(costs_of(tmp_path), 32, 32)  # a block for each head
    run(engine, 0, 0, 150)
    steps = [
        (lambda: engine.fork(0, 1, 140), 5),
        (lambda: run(engine, 1, 140, 141), 6),
        (lambda: engine.evict(1, range(70, 102)), 7),
        (lambda: engine.swap_out(1, 70), 5),
        (lambda: engine.swap_in(1), 7),
        (lambda: engine.free(0), 4),
        (lambda: engine.fork(1, 1, 64), 2),
        (lambda: run(engine, 1, 0, 5), 1),
        (lambda: engine.free(1), 0),
    ]
    for step, columns in steps:
        step()
        assert engine.cache_bytes() == columns * column


@pytest.mark.parametrize("block_bytes", [(384, 576), (2176, 2176), (4096, 4096)], ids=str)
def test_releasing_blocks_spares_those_that_share_their_pages(block_bytes):
    pool, noise = BlockPool(*block_bytes), np.random.default_rng(0)
    contents = noise.integers(1, 256, (3000, sum(block_bytes)), np.uint8)
    blocks = np.concatenate([pool.add(part) for part in np.split(contents, 10)])  # the pool grows
    order = noise.permutation(3000)
    for begin in range(0, 3000, 600):
        assert_array_equal(pool.read(blocks[order[begin:]]), contents[order[begin:]])
        pool.release(blocks[order[begin : begin + 600]])
    assert pool.nbytes == 0
    assert pool.read(blocks).any(axis=1).mean() < 0.05  # the system gives zeros for a page that it took back


def test_a_slice_takes_its_own_heads_of_the_whole_models_mask(tmp_path):
    whole, heads, evicted = load(tmp_path, "llama"), some_heads(70), some_heads(40, seed=1)
    run(whole, 0, 0, 70)
    whole.evict(0, range(70), ~heads)
    share = TensorShare(Portion(heads=(3, 6), mlp=(48, 83), vocabulary=(16, 37)), peers=None)
    second = driver.CpuEngine(Checkpoint(tmp_path), Shard(range(4), share=share), lambda *_: None)
    second.create(0, 70, range(70), heads)
    for layer in range(4):
        second.write(
            0, layer, {name: Tensor.of(each.raw()[1:]) for name, each in whole.read(0, layer).items()}
        )
    for engine in (whole, second):
        engine.evict(0, range(10, 50), evicted)
    for layer in range(4):
        assert_array_equal(second.read(0, layer)["keys"].raw(), whole.read(0, layer)["keys"].raw()[1:])


def test_a_sequence_that_cannot_be_swapped_out_is_freed(tmp_path, monkeypatch):
    engine = load(tmp_path, "llama")
    run(engine, 0, 0, 50)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "config.json"))
    with pytest.raises(RequestError, match="could not be set aside"):
        engine.swap_out(0, 0)
    assert engine.cache_bytes() == 0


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
        (lambda engine: engine.evict(0, [3], np.ones((4, 1, 1), bool)), "mask of heads"),
        (lambda engine: engine.read(1, 0), "no cache"),
        (lambda engine: (engine.swap_out(9, 0), run(engine, 9, 50, 51)), "swapped out"),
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
