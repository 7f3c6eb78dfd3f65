"""An adapter of the tiny Llama for each seed, which names its base as a trainer's does."""

import numpy as np
from safetensors import safe_open

from exo_jupyter.conformance.low_rank import LowRank

RANK, SCALE = 4, 2.0
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head")


def write_peft(folder, base, seed, **settings):
    settings = {"base_model_name_or_path": str(base), "revision": None} | settings
    return LowRank(_factors(base, seed), SCALE).write_peft(folder, **settings)


def write_mlx(folder, base, seed, **settings):
    return LowRank(_factors(base, seed), SCALE).write_mlx(folder, **{"model": str(base)} | settings)


def merged(folder, base, seed):
    """A copy of `base` with that seed's updates in its weights."""
    return LowRank(_factors(base, seed), SCALE).merged(folder, base)


def _factors(base, seed):
    random, factors = np.random.default_rng(seed), {}
    with safe_open(base / "model.safetensors", "numpy") as file:
        for name in sorted(file.keys()):
            if (module := name.removesuffix(".weight")).endswith(TARGETS):
                outputs, inputs = file.get_slice(name).get_shape()
                shapes = (RANK, inputs), (outputs, RANK)
                factors[module] = [random.normal(0, 0.07, shape).astype(np.float32) for shape in shapes]
    return factors
