"""Adapters on the mlx engine: gradients, and refusals where mlx-lm's code would not apply them rightly."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import llama

from exo_jupyter.conformance.checkpoints import write_random
from exo_jupyter.conformance.low_rank import LowRank
from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.checkpoint.adapter import read_adapter
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.mlx import blas, graph
from exo_jupyter.protocol.errors import LoadError
from tests.engines.mlx.pipeline import load_shard


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("base"), layers=2)


def adapted(base, folder, lora=None, **options):
    engine = load_shard(base, range(2), **options)
    lora = lora or LowRank.of(base, 0, modules="up_proj")
    engine.load_adapter("tuned", read_adapter(lora.write_peft(folder), Checkpoint(base)))
    return engine


@pytest.mark.parametrize(
    ("change", "bits"),
    [(lambda weight: weight * 1.02, None), (lambda weight: mx.concatenate([weight[0::2], weight[1::2]]), 4)],
    ids=["scaled", "reordered and quantised"],
)
def test_a_matrix_that_loading_changes_is_not_adapted(base, change, bits, tmp_path, monkeypatch):
    def sanitize(_, weights):
        return {name: change(each) if "1.mlp.up" in name else each for name, each in weights.items()}

    monkeypatch.setattr(llama.Model, "sanitize", sanitize)
    with pytest.raises(
        LoadError, match=r"changes the weights of model.layers.1.mlp.up_proj .* merge_and_unload"
    ):
        adapted(base, tmp_path, bits=bits)


def bypassing(mlp, x):
    """As a fused kernel does, for one token."""
    up = x @ mlp.up_proj.weight.T if x.shape[1] == 1 else mlp.up_proj(x)
    return mlp.down_proj(mlp.gate_proj(x) * up)


def test_a_matrix_that_a_decode_step_does_not_call_is_not_adapted(base, tmp_path, monkeypatch):
    monkeypatch.setattr(llama.MLP, "__call__", bypassing)
    with pytest.raises(LoadError, match=r"does not always apply model.layers.0.mlp.up_proj"):
        adapted(base, tmp_path)


def test_a_matrix_in_compiled_code_is_not_adapted(base, tmp_path, monkeypatch):
    """That code would keep the adapter of its first call."""
    compiled = {}

    def call(mlp, x):
        if id(mlp) not in compiled:
            compiled[id(mlp)] = mx.compile(lambda x: mlp.up_proj(x))
        return mlp.down_proj(mlp.gate_proj(x) * compiled[id(mlp)](x))

    monkeypatch.setattr(llama.MLP, "__call__", call)
    mx.enable_compile()
    with pytest.raises(LoadError, match="does not always apply"):
        adapted(base, tmp_path)


def test_an_update_that_training_never_reached_needs_no_matrix(base, tmp_path, monkeypatch):
    monkeypatch.setattr(llama.MLP, "__call__", bypassing)
    lora = LowRank.of(base, 0, modules="up_proj")
    for _, b in lora.factors.values():
        b[:] = 0
    segments = [Segment(n, 0, [1, 2], [1], adapter=name) for n, name in enumerate(["tuned", None])]
    np.testing.assert_array_equal(*adapted(base, tmp_path, lora).forward(segments))


def test_a_sequence_without_an_adapter_has_the_graph_of_a_model_without_any(base, tmp_path):
    def operations(engine, adapter=None):
        return graph.operations(engine.forward([Segment(0, 0, [1], [0], adapter=adapter)])[0])

    engine = adapted(base, tmp_path)
    assert (
        len(operations(engine, "tuned"))
        > len(operations(engine))
        == len(operations(load_shard(base, range(2))))
    )


def test_gradients_pass_the_adapter_beside_products_that_leave_mlx(base, tmp_path, monkeypatch):
    """Those of a model without adapters are checked against its slopes."""
    monkeypatch.setattr(blas, "_SMALLEST", 1)
    lora, tokens = LowRank.of(base, 0), [3, 1, 4, 1, 5]
    of_logits = np.random.default_rng(0).standard_normal((1, 320), np.float32)

    def gradients(engine, adapter):
        def backward(site, layer, gradient):
            found[site, layer] = gradient
            return of_logits if site == "logits" else None

        points = frozenset({("embedding", 0), ("heads", 0), ("neurons", 1), ("residual", 1)})
        found, probe = {}, SimpleNamespace(points=points, visit=lambda *_: None, backward=backward)
        engine.forward([Segment(0, 0, tokens, [4], for_gradient=True, adapter=adapter)])
        layer, passed = engine.backward_head(0, [4], probe)
        while layer:
            layer, passed = engine.backward(0, layer - 1, probe, passed)
        return np.concatenate([found[point].ravel() for point in sorted(points)])

    expected = gradients(load_shard(lora.merged(tmp_path / "merged", base), range(2)), None)
    found = gradients(adapted(base, tmp_path / "adapter", lora), "tuned")
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
