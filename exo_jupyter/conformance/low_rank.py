"""Seeded LoRA adapters for any checkpoint, as PEFT and mlx-lm save them, and their merged models."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import load_file, save_file

from exo_jupyter.conformance.checkpoints import Weights
from exo_jupyter.protocol.arrays import Floats

EVERY_MATRIX = r"(_proj|lm_head|embed_tokens)$"  # of a Llama


class LowRank:
    """`factors` has A and B for each module, whose weight has the inputs first only if it is an embedding."""

    def __init__(self, factors: dict[str, tuple[Floats, Floats]], scale: float) -> None:
        self.factors, self.scale = factors, scale
        self.rank = len(next(iter(factors.values()))[0])

    @classmethod
    def seeded(
        cls,
        shapes: Mapping[str, Sequence[int]],
        seed: int,
        rank: int = 4,
        scale: float = 2.0,
        modules: str = EVERY_MATRIX,
    ) -> Self:
        """`shapes` are those of a checkpoint's tensors, unquantised."""
        random, factors = np.random.default_rng(seed), {}
        for name, shape in sorted(shapes.items()):
            module, _, kind = name.rpartition(".")
            if kind == "weight" and len(shape) == 2 and re.search(modules, module):
                outputs, inputs = shape[::-1] if _is_table(module) else shape
                a, b = random.normal(0, inputs**-0.5, (rank, inputs)), random.normal(0, 0.2, (outputs, rank))
                factors[module] = a.astype(np.float32), (b / rank**0.5).astype(np.float32)
        return cls(factors, scale)

    @classmethod
    def of(cls, base: Path, seed: int, **options: Any) -> Self:
        return cls.seeded({name: each.shape for name, each in _weights(base).items()}, seed, **options)

    def updates(self) -> Weights:
        """What it adds to each tensor."""
        products = {module: self.scale * b @ a for module, (a, b) in self.factors.items()}
        return {
            f"{module}.weight": each.T if _is_table(module) else each for module, each in products.items()
        }

    def peft_tensors(self) -> Weights:
        tensors: Weights = {}
        for module, factors in self.factors.items():
            name = f"base_model.model.{module}." + (
                "lora_embedding_{}" if _is_table(module) else "lora_{}.weight"
            )
            tensors |= {name.format(letter): each for letter, each in zip("AB", factors, strict=True)}
        return tensors

    def write_peft(self, folder: Path, tensors: Weights | None = None, **settings: Any) -> Path:
        targets = sorted({module.rpartition(".")[2] for module in self.factors})
        config = {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.rank * self.scale}
        config |= {"target_modules": targets} | settings
        return _write(folder, config, "adapter_model.safetensors", tensors or self.peft_tensors())

    def write_mlx(self, folder: Path, **settings: Any) -> Path:
        tensors: Weights = {}
        for module, (a, b) in self.factors.items():
            tensors |= {f"{module}.lora_a": a.T.copy(), f"{module}.lora_b": b.T.copy()}
        config = {"fine_tune_type": "lora", "lora_parameters": {"rank": self.rank, "scale": self.scale}}
        return _write(folder, config | settings, "adapters.safetensors", tensors)

    def merged(self, folder: Path, base: Path) -> Path:
        """A copy of `base` with the updates in its weights."""
        weights = _weights(shutil.copytree(base, folder))
        for name, update in self.updates().items():
            weights[name] += update
        save_file(weights, folder / "model.safetensors")
        return folder


def _is_table(module: str) -> bool:
    return module.endswith(("embed_tokens", "wte", "embed_in"))


def _weights(folder: Path) -> Weights:
    return load_file(folder / "model.safetensors")


def _write(folder: Path, config: Mapping[str, Any], name: str, tensors: Weights) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / name)
    return folder
