"""Matrix products that leave MLX for BLAS, and those that a batch shares."""

import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.mlx.batching import BatchedPasses
from exo_jupyter.engines.mlx.blas import use_blas
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.mlx.pipeline import assert_same, load_shard, whole_logits

needs_blas = pytest.mark.skipif(
    sys.platform != "linux" or mx.default_device() != mx.cpu, reason="MLX is fast here by itself"
)
INPUTS = 256


def holder(module):
    model = nn.Module()
    model.part = module
    return model


def calls(kind, rows):
    """A large module, how to call it, and with what. The first two take more than one block."""
    x = mx.random.normal((1, rows, INPUTS))
    if kind == "experts":
        chosen = mx.random.randint(0, 3, (1, rows, 2))
        module = SwitchLinear(INPUTS, 256, 3)
        module.bias = mx.random.normal((3, 256))
        return module, "__call__", [x[:, :, None, None], chosen]
    if kind == "tied head":
        return nn.Embedding(4100, INPUTS), "as_linear", [x]
    return nn.Linear(INPUTS, 4100), "__call__", [x]


@needs_blas
@pytest.mark.parametrize("rows", [1, 7, 40])
@pytest.mark.parametrize("form", ["float32", "bfloat16", "3 bits", "mxfp4"])
@pytest.mark.parametrize("kind", ["linear", "tied head", "experts"])
def test_blas_gives_what_mlx_gives(kind, form, rows, monkeypatch):
    mx.random.seed(0)
    module, method, (x, *rest) = calls(kind, rows)
    if form == "3 bits":
        module = module.to_quantized(group_size=64, bits=3)
    elif form == "mxfp4":
        module = module.to_quantized(group_size=32, bits=4, mode="mxfp4")
    expected = np.array(getattr(module, method)(x, *rest))
    if form == "bfloat16":
        module.set_dtype(mx.bfloat16)
        x = x.astype(mx.bfloat16)
    use_blas(holder(module), {"part.weight"})
    products, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda *a, **k: products.append(a) or matmul(*a, **k))
    actual = getattr(module, method)(x, *rest)
    assert products or ("scales" in module and rows == 1)
    assert actual.dtype == x.dtype
    tolerance = (2e-2 if form == "bfloat16" else 1e-5) * np.abs(expected).max()
    np.testing.assert_allclose(np.array(actual.astype(mx.float32)), expected, atol=tolerance, strict=True)


@needs_blas
def test_a_product_inside_a_compiled_function_stays_in_mlx():
    module, _, (x,) = calls("linear", 2)
    expected = module(x)
    use_blas(holder(module), {"part.weight"})
    mx.enable_compile()
    assert mx.allclose(mx.compile(lambda x: module(x))(x), expected, atol=1e-5)


def test_a_batch_uses_each_matrix_once(tmp_path, monkeypatch):
    engine = load_shard(write_checkpoint("llama", tmp_path), range(4))
    rows, original = [], nn.Linear.__call__
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: rows.append(x.shape[1]) or original(self, x))
    engine.forward([Segment(0, 0, [1], [0]), Segment(1, 0, [2, 3], [0, 1]), Segment(2, 0, [4], [0])])
    assert rows == [4] * (4 * 7 + 1)


def test_a_dense_batch_joins_its_rows_three_times_in_a_layer(tmp_path, monkeypatch):
    engine = load_shard(write_checkpoint("llama", tmp_path), range(4))
    joins, original = [], mx.concatenate
    monkeypatch.setattr(mx, "concatenate", lambda *a, **k: joins.append(len(a[0])) or original(*a, **k))
    engine.forward([Segment(number, 0, [1], [0]) for number in range(3)])
    assert joins == [3] * (4 * 3 + 1)


def test_an_input_that_is_altered_in_place_is_joined_again():
    model = holder(nn.Linear(4, 2, bias=False))

    def attempt():
        x = mx.ones((1, 1, 4))
        before = model.part(x)
        x *= 2
        return bool(mx.allclose(model.part(x), 2 * before))

    assert BatchedPasses(model).run([attempt, attempt]) == [True, True]


def test_a_segment_that_fails_leaves_its_batch_unharmed(tmp_path):
    folder = write_checkpoint("llama", tmp_path)
    engine = load_shard(folder, range(4))
    first, failed, last = engine.forward(
        [Segment(0, 0, [1, 2], [0, 1]), Segment(1, 5, [3], [0]), Segment(2, 0, [4, 5], [0, 1])]
    )
    assert "cannot go on at position 5" in str(failed)
    assert_same(engine.fetch(first), whole_logits(folder, [([1, 2], [0, 1])]))
    assert_same(engine.fetch(last), whole_logits(folder, [([4, 5], [0, 1])]))


def test_a_product_that_fails_is_raised_in_each_pass_that_shared_it():
    model = holder(nn.Linear(4, 2))

    def attempt(width):
        try:
            return model.part(mx.ones((1, width))).shape
        except ValueError:
            return "refused"

    passes = [lambda width=width: attempt(width) for width in (3, 4, 3)]
    assert BatchedPasses(model).run(passes) == ["refused", (1, 2), "refused"]
