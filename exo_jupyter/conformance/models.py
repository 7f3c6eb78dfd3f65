"""The models on which the suite runs: four layers, of which the second and the last may have a window."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from exo_jupyter.conformance.checkpoints import Weights, llama, write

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


def tiny_model(**settings: Any) -> tuple[dict[str, Any], Weights]:
    """As `checkpoints.llama`, but with norms whose weights matter."""
    (config, weights), random = llama(context=1024, **settings), np.random.default_rng(1)
    for name, weight in weights.items():
        if "norm" in name:
            weight[:] = random.uniform(0.7, 1.3, weight.shape)
    return config, weights


@cache
def model_folder(scratch: Path, kind: str) -> Path:
    return write(scratch / kind, *tiny_model(**KINDS[kind]))
