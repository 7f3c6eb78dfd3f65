"""The models on which the suite runs: four layers, of which the second and the last may have a window."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from exo_jupyter.conformance.checkpoints import Weights, llama, write
from exo_jupyter.conformance.plain import Array
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.llm.weights import MatrixRole

TOKENS: list[int] = np.random.default_rng(3).integers(0, 320, 700).tolist()
LAYERS = range(4)
WINDOW = 20
KINDS: dict[str, dict[str, Any]] = {
    "full": {},
    # transformers' Llama has no windows. Its Mistral is a Llama that has.
    "windowed": {
        "model_type": "mistral",
        "head_dim": 16,
        "sliding_window": WINDOW,
        "layer_types": ["full_attention", "sliding_attention"] * 2,
    },
}
_MODULES: dict[MatrixRole, str] = {
    "embedding": "model.embed_tokens",
    "query": "{}.self_attn.q_proj",
    "key": "{}.self_attn.k_proj",
    "value": "{}.self_attn.v_proj",
    "output": "{}.self_attn.o_proj",
    "mlp_output": "{}.mlp.down_proj",
    "unembedding": "lm_head",
}


def tiny_model(**settings: Any) -> tuple[dict[str, Any], Weights]:
    """As `checkpoints.llama`, but with norms whose weights matter, and any biases that it is to have."""
    (config, weights), random = llama(context=1024, **settings), np.random.default_rng(1)
    for name, weight in list(weights.items()):
        if "norm" in name:
            weight[:] = random.uniform(0.7, 1.3, weight.shape)
        elif "_proj" in name and config.get("mlp_bias" if ".mlp." in name else "attention_bias"):
            weights[name.replace("weight", "bias")] = random.normal(0, 0.2, len(weight)).astype(np.float32)
    return config, weights


@cache
def model_folder(scratch: Path, kind: str) -> Path:
    return write(scratch / kind, *tiny_model(**KINDS[kind]))


def stored_matrix(folder: Path, role: MatrixRole, layer: int) -> Array:
    """As `SupportsWeights` lays it out."""
    weight = load_file(folder / "model.safetensors")[
        _MODULES[role].format(f"model.layers.{layer}") + ".weight"
    ]
    return weight.T if "output" in role else weight


def as_tensor(values: Array, dtype: str) -> Tensor:
    """In bfloat16 the low bits are cut off."""
    if dtype == "bfloat16":
        return Tensor.of((values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16), dtype)
    return Tensor.of(values.astype(dtype))
