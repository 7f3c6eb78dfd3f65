"""Seeded LoRA adapters for the tiny Llama, as PEFT and mlx-lm save them, and their merged models."""

import json
import shutil

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

RANK, SCALE = 4, 2.0
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head")


def write_peft(folder, base, seed, **settings):
    tensors = {}
    for module, (a, b) in _factors(base, seed).items():
        prefix = f"base_model.model.{module}"
        tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK * SCALE, "target_modules": TARGETS}
    config |= {"base_model_name_or_path": str(base), "revision": None} | settings
    return _write(folder, config, "adapter_model.safetensors", tensors)


def write_mlx(folder, base, seed, **settings):
    tensors = {}
    for module, (a, b) in _factors(base, seed).items():
        tensors |= {f"{module}.lora_a": a.T.copy(), f"{module}.lora_b": b.T.copy()}
    config = {"model": str(base), "fine_tune_type": "lora", "lora_parameters": {"rank": RANK, "scale": SCALE}}
    return _write(folder, config | settings, "adapters.safetensors", tensors)


def merged(folder, base, seed):
    """A copy of `base` with that seed's updates in its weights."""
    weights = load_file(shutil.copytree(base, folder) / "model.safetensors")
    for module, (a, b) in _factors(base, seed).items():
        weights[f"{module}.weight"] += SCALE * b @ a
    save_file(weights, folder / "model.safetensors")
    return folder


def _factors(base, seed):
    random, factors = np.random.default_rng(seed), {}
    with safe_open(base / "model.safetensors", "numpy") as file:
        for name in sorted(file.keys()):
            if (module := name.removesuffix(".weight")).endswith(TARGETS):
                outputs, inputs = file.get_slice(name).get_shape()
                shapes = (RANK, inputs), (outputs, RANK)
                factors[module] = [random.normal(0, 0.07, shape).astype(np.float32) for shape in shapes]
    return factors


def _write(folder, config, name, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / name)
    return folder
