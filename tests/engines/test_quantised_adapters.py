"""Adapters on weights in MLX's quantised format, which the conformance suite has no way to write."""

import mlx.core as mx
import numpy as np
import pytest

from exo_jupyter.conformance.checkpoints import llama, write
from exo_jupyter.conformance.low_rank import LowRank
from exo_jupyter.conformance.models import TOKENS
from exo_jupyter.conformance.parts.adapters import Adapted
from exo_jupyter.conformance.plain import Plain


@pytest.mark.parametrize("is_stored", [True, False])
def test_an_adapter_adds_to_quantised_weights(engine_name, is_stored, tmp_path):
    (config, weights), packed = llama(vocab=600), {}
    base = write(tmp_path / "base", config, weights)
    for name, weight in weights.items():
        if weight.ndim == 2:
            parts = mx.quantize(mx.array(weight), 64, 4)
            names = (name.removesuffix("weight") + part for part in ("weight", "scales", "biases"))
            packed |= dict(zip(names, map(np.array, parts), strict=True))
            weights[name] = np.array(mx.dequantize(*parts, 64, 4))
    stored = write(tmp_path / "4", config | {"quantization": {"group_size": 64, "bits": 4}}, weights | packed)
    lora = LowRank.of(base, 2, rank=20)
    merged = lora.merged(tmp_path / "merged", write(tmp_path / "32", config, weights))
    folder, bits = (stored, None) if is_stored else (base, 4)
    model = Adapted(engine_name, folder, {"every": lora.write_peft(tmp_path / "every")}, bits=bits)
    # The cpu engine rounds the inputs of quantised matrices to 16 bits.
    np.testing.assert_allclose(model.logits("every"), Plain(merged).extend(TOKENS[:9]), atol=5e-3)
