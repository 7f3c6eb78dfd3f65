"""What the engine promises beyond the right logits: laziness, precision and memory."""

import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchGLU

from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.mlx.blas import widen_on_cpu
from exo_jupyter.protocol.arrays import Boundary, Tensor
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.mlx.pipeline import (
    assert_same,
    load_shard,
    load_shards,
    split_logits,
    step,
    whole_logits,
)
from tests.support.mlx_operations import pending_operations


def test_a_step_can_be_built_on_a_token_that_is_not_yet_computed(tmp_path):
    folder = write_checkpoint("llama", tmp_path)
    engine = load_shard(folder, range(4))
    token = step([engine], 0, [1, 2, 3], [2]).argmax(axis=-1)
    logits = step([engine], 3, token, [0])
    assert pending_operations(token) > 0
    engine.submit([logits])
    assert_same(
        engine.fetch(mx.concatenate([logits, step([engine], 4, [5], [0])])),
        whole_logits(folder, [([1, 2, 3, token.item(), 5], [3, 4])]),
    )


@pytest.mark.parametrize("name", ["llama", "mamba", "iquestloopcoder"])
def test_a_chunk_without_rows_is_computed_at_once(name, tmp_path):
    engine = load_shard(write_checkpoint(name, tmp_path), range(4))
    logits = step([engine], 0, [1, 2, 3], [])
    assert (logits.shape, logits.dtype) == ((0, 64), mx.float32)
    arrays = engine._store.to_read(0).arrays()
    assert arrays
    assert pending_operations(*arrays) == 0


@pytest.mark.parametrize("name", ["llama", "gemma3n", "rwkv7"])
@pytest.mark.parametrize("rows", [[], [127]])
def test_the_head_is_computed_only_for_the_wanted_rows(name, rows, tmp_path):
    vocab_size = 32768
    folder = write_checkpoint(name, tmp_path, vocab_size)
    engine = load_shard(folder, range(6 if name == "gemma3n" else 4))
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    engine.fetch(step([engine], 0, [1] * 128, rows))
    assert mx.get_peak_memory() - before < 128 * vocab_size * 4 / 2


@pytest.mark.parametrize("name", ["llama+sliding", "llama4", "longcat_flash_ngram"])
def test_long_decoding_stays_right_and_leaves_no_growing_graph(name, tmp_path):
    folder = write_checkpoint(name, tmp_path)
    engines = load_shards(folder, [0, 2, 4])
    steps = [([token % 64 for token in range(250)], []), *(([token], [0]) for token in range(38))]
    assert_same(split_logits(engines, steps), whole_logits(folder, steps))
    assert [pending_operations(*engine._store.to_read(0).arrays()) for engine in engines] == [0, 0]


def test_a_float32_hidden_state_from_another_engine_is_run_in_the_files_dtype(tmp_path):
    first, last = load_shards(write_checkpoint("llama", tmp_path, dtype="bfloat16"), [0, 2, 4])
    own = step([first], 0, [1, 2, 3], [])
    assert (own.layout, own.tensors[0].dtype, own.tensors[0].shape) == (None, "bfloat16", (1, 3, 32))
    foreign = Boundary((Tensor.of(own.tensors[0].floats()),))
    expected, actual = last.forward(
        [Segment(0, 0, [1, 2, 3], [2], own), Segment(1, 0, [1, 2, 3], [2], foreign)]
    )
    np.testing.assert_array_equal(last.fetch(actual), last.fetch(expected))


def test_float32_widens_the_activations_and_on_a_cpu_leaves_the_matrices_as_stored(tmp_path):
    folder = write_checkpoint("llama", tmp_path, dtype="bfloat16")
    engines = load_shards(folder, [0, 2, 4], dtype="float32")
    assert_same(split_logits(engines), whole_logits(folder, dtype=mx.float32))
    growth = engines[0].weight_bytes / load_shard(folder, range(2)).weight_bytes
    assert growth == pytest.approx(1 if mx.default_device() == mx.cpu else 2, abs=0.01)


def test_keys_that_no_later_layer_reads_are_not_sent(tmp_path):
    first = load_shard(write_checkpoint("gemma4_text", tmp_path), range(2))
    assert [tensor.shape for tensor in step([first], 0, [1, 2, 3], []).tensors] == [(1, 3, 32)]


def test_a_failed_segment_leaves_the_others_unharmed(tmp_path):
    folder = write_checkpoint("llama", tmp_path)
    engine = load_shard(folder, range(4))
    segments = [Segment(0, 5, [1], [0]), Segment(1, 0, [1, 2], [2]), Segment(2, 0, [1, 2], [0, 1])]
    gap, bad_row, good = engine.forward(segments)
    assert "position 5" in str(gap)
    assert "segment of 2 tokens" in str(bad_row)
    assert_same(engine.fetch(good), whole_logits(folder, [([1, 2], [0, 1])]))


def test_cache_bytes_count_only_a_shards_own_layers_until_they_are_freed(tmp_path):
    engines = load_shards(write_checkpoint("llama", tmp_path), [0, 1, 4])
    step(engines, 0, [1, 2, 3], [])
    layer = 2 * 256 * 16 * 4  # keys and values, rows reserved, one head's width, float32
    assert [engine.cache_bytes() for engine in engines] == [layer, 3 * layer]
    engines[1].free(0)
    engines[1].free(0)
    assert engines[1].cache_bytes() == 0


def test_cache_bytes_follow_every_change_and_measure_no_idle_sequence_again(tmp_path, monkeypatch):
    engine = load_shard(write_checkpoint("llama", tmp_path), range(4))
    for change in [
        lambda: step([engine], 0, [1] * 200, []),
        lambda: step([engine], 200, [1] * 700, []),
        lambda: engine.rewind(0, 20),
        lambda: engine.evict(0, [3, 4]),
        lambda: engine.create(1, 20, engine._store.to_read(0).single[0].positions),
        lambda: engine.write(1, 0, engine.read(0, 0)),
    ]:
        change()
        held = [array for each in engine._store._sequences.values() for array in each.arrays()]
        assert engine.cache_bytes() == sum(array.nbytes for array in held)
    monkeypatch.setattr("exo_jupyter.engines.mlx.kv_cache.sequence_caches.arrays_of", None)
    assert engine.cache_bytes() == sum(array.nbytes for array in held)


@pytest.mark.parametrize("tokens", [1, 5, 40], ids=["few experts", "all experts", "sorted"])
def test_16_bit_experts_run_on_a_cpu(tokens):
    mx.random.seed(0)
    experts = SwitchGLU(32, 32, 8, bias=True)
    experts.apply(lambda weight: weight + 0.1 * mx.random.normal(weight.shape))
    x, indices = mx.random.normal((1, tokens, 32)), mx.random.randint(0, 8, (1, tokens, 2))
    expected = experts(x, indices)
    experts.set_dtype(mx.float16)
    widen_on_cpu(experts)
    actual = experts(x.astype(mx.float16), indices)
    assert actual.dtype == mx.float16
    np.testing.assert_allclose(np.array(actual), np.array(expected), atol=0.01)


def test_the_engine_imports_under_a_low_limit_on_open_files():
    script = (
        "from resource import *; setrlimit(RLIMIT_NOFILE, (256, 1024));"
        "import exo_jupyter.engines.mlx.engine;"
        "print(getrlimit(RLIMIT_NOFILE))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "(1024, 1024)"
