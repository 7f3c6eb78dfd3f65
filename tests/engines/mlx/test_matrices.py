"""Every architecture's matrices are those of its files and of its activations, or are refused."""

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.engines.matrix_checks import ENDS, QKV, matrices_of, not_in_the_files, unlike_their_sites
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.mlx.pipeline import Pipeline
from tests.engines.mlx.test_caches import TOKENS
from tests.engines.mlx.test_sweep import every_architecture, shape_of
from tests.engines.mlx.test_weights import converted

# The matrices that are refused in some layer, although it has their site.
REFUSED = {
    **dict.fromkeys(["afm7", "deepseek_v2", "gemma3n", "minicpm3"], QKV),
    "falcon_h1": {"output", "mlp_output", *ENDS},
    "hunyuan+shared": {"key", "value"},
    "iquestloopcoder": ENDS,
    "talkie": {"unembedding"},
    "youtu_llm": {"value"},
}


@every_architecture({"qwen3_next"})
def test_each_matrix_is_in_the_files_and_makes_its_activations(name, tmp_path):
    n_layers, cuts = shape_of(name)
    model = Pipeline(write_checkpoint(name, tmp_path), [0, *cuts[:1], n_layers])
    before = model.run(0, TOKENS)
    found, refused = matrices_of(model)
    assert refused == REFUSED.get(name, set())
    assert_array_equal(model.run(0, TOKENS), before)
    # The one normalises its head, and the other adds the embeddings of n-grams.
    assert not_in_the_files(found, tmp_path) == ({"unembedding"} if name == "baichuan_m1" else set())
    assert unlike_their_sites(found, model) <= ({"embedding"} if name == "longcat_flash_ngram" else set())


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
