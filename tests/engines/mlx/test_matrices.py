"""Every architecture's matrices are those of its files and of its activations, or are refused."""

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.weights import MATRIX_SITES
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.mlx.pipeline import Pipeline
from tests.engines.mlx.test_caches import TOKENS
from tests.engines.mlx.test_probes import Recorder, served
from tests.engines.mlx.test_sweep import every_architecture, shape_of
from tests.engines.mlx.test_weights import converted

_QKV, _ENDS = {"query", "key", "value"}, {"embedding", "unembedding"}
# The matrices that are refused in some layer, although it has their site.
REFUSED = {
    **dict.fromkeys(["afm7", "deepseek_v2", "gemma3n", "minicpm3"], _QKV),
    "falcon_h1": {"output", "mlp_output", *_ENDS},
    "hunyuan+shared": {"key", "value"},
    "iquestloopcoder": _ENDS,
    "talkie": {"unembedding"},
    "youtu_llm": {"value"},
}


def matrices_of(model):
    """Those that are served, by role and layer, and the roles that are refused although their site is not."""
    last, found, refused = len(model.facts) - 1, {}, set()
    places = [(role, layer) for role in MATRIX_SITES for layer in range(last + 1)]
    for role, layer in [("embedding", 0), *places, ("unembedding", last)]:
        try:
            found[role, layer] = model.owner(layer).matrix(role, layer)
        except RequestError:
            if MATRIX_SITES.get(role) not in model.facts[layer].unserved:
                refused.add(role)
    return found, refused


def activations_of(model, tokens):
    """Each token runs alone, at position 0, where RoPE changes nothing: [tokens, n] for each site."""
    points = [point for point in served(model) if point[0] not in ("scores", "attention")]
    probes = [Recorder(points) for _ in tokens]
    logits = [model.run(0, [token], probe=probe) for token, probe in zip(tokens, probes, strict=True)]
    seen = {point: np.stack([probe.seen[point].ravel() for probe in probes]) for point in points}
    return seen | {"logits": np.concatenate(logits)}


def in_same_order(computed, seen):
    """Norms, biases and multipliers lie between them, so each column need only be much like its own."""
    likeness = np.abs(np.corrcoef(computed.T, seen.T))[: computed.shape[1], computed.shape[1] :]
    return (likeness.diagonal() > 0.9 * likeness.max(axis=0)).all()


@every_architecture({"qwen3_next"})
def test_each_matrix_is_in_the_files_and_makes_its_activations(name, tmp_path):
    n_layers, cuts = shape_of(name)
    model = Pipeline(write_checkpoint(name, tmp_path), [0, *cuts[:1], n_layers])
    before = model.run(0, TOKENS)
    found, refused = matrices_of(model)
    assert refused == REFUSED.get(name, set())
    assert_array_equal(model.run(0, TOKENS), before)

    tensors = {key: each for key, each in load_file(tmp_path / "model.safetensors").items() if each.ndim == 2}
    for (role, layer), matrix in found.items():
        ours = [each for key, each in tensors.items() if role in _ENDS or layer_of(key) in (layer, None)]
        rows = {row.tobytes() for each in ours for row in (*each, *each.T)}
        is_normalised = (name, role) == ("baichuan_m1", "unembedding")
        assert all(row.tobytes() in rows for row in matrix) != is_normalised, (role, layer)

    tokens = range(1, 41)
    seen = activations_of(model, tokens)
    for (role, layer), matrix in found.items():
        stream = seen.get(("residual", layer - 1) if layer else ("embedding", 0))
        inputs, product, site = {
            "embedding": (np.eye(64)[tokens], matrix, ("embedding", 0)),
            "unembedding": (seen.get(("residual", layer)), matrix.T, "logits"),
            "output": (seen.get(("heads", layer)), matrix, ("attention_output", layer)),
            "mlp_output": (seen.get(("neurons", layer)), matrix, ("mlp_output", layer)),
        }.get(role) or (stream, matrix.T, (MATRIX_SITES[role], layer))
        adds_ngrams = (name, role) == ("longcat_flash_ngram", "embedding")
        if inputs is not None and site in seen and not adds_ngrams:
            centred = inputs - inputs.mean(axis=1, keepdims=True)  # as by a LayerNorm
            assert any(in_same_order(each @ product, seen[site]) for each in (inputs, centred)), (role, layer)


@pytest.mark.parametrize(
    "options",
    [
        {"q_bits": 3, "q_group_size": 32},
        *(
            pytest.param({"q_mode": mode}, marks=pytest.mark.exhaustive)
            for mode in ("mxfp4", "nvfp4", "mxfp8")
        ),
    ],
    ids=str,
)
def test_any_rows_of_a_quantised_matrix_are_dequantised(options, tmp_path):
    folder = converted("llama", tmp_path, **options)
    (engine,), stored = Pipeline(folder, [0, 4]).engines, mx.load(str(folder / "model.safetensors"))
    packing = {key.removeprefix("q_"): value for key, value in options.items()}
    for role, module in {"key": "self_attn.k_proj", "mlp_output": "mlp.down_proj"}.items():
        parts = [stored.get(f"model.layers.1.{module}.{part}") for part in ("weight", "scales", "biases")]
        wide = [
            each.astype(mx.float32) if each is not None and each.dtype == mx.bfloat16 else each
            for each in parts
        ]
        whole = np.array(mx.dequantize(*wide, dtype=mx.float32, **packing))
        for rows in (slice(None), slice(5, 9), slice(20, 41), slice(7, 7)):
            assert_array_equal(engine.matrix(role, 1, rows), (whole if role == "key" else whole.T)[rows])


def test_looking_for_a_matrix_in_bfloat16_leaves_compiling_on(tmp_path):
    folder = write_checkpoint("gemma3_text", tmp_path, dtype="bfloat16")
    traces = []
    mx.enable_compile()
    model = Pipeline(folder, [0, 4])
    assert model.engines[0].matrix("query", 3).shape == (32, 32)
    compiled = mx.compile(traces.append)
    for _ in range(2):
        compiled(mx.array(0))
    assert len(traces) == 1
