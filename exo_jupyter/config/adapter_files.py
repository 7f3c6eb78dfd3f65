"""Tells a LoRA adapter's folder or repository by its files' names, and finds the base that it names."""

import re
from collections.abc import Collection
from pathlib import Path

from exo_jupyter.protocol.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapters.safetensors")  # PEFT's, and mlx-lm's
PICKLED_ADAPTER = "adapter_model.bin"


def adapter_files(names: Collection[str]) -> list[str]:
    """An adapter's config and weights; none unless both are there. A merged model may keep the config."""
    weights = [name for name in ADAPTER_WEIGHTS if name in names]
    return [ADAPTER_CONFIG, *weights] if weights and ADAPTER_CONFIG in names else []


def has_base(names: Collection[str]) -> bool:
    """Whether a model lies beside the adapter. Some trainers leave its config.json there, and no weights."""
    weights = r"(model.*|weights.*)\.safetensors(\.index\.json)?|pytorch_model.*\.bin"
    return "config.json" in names and any(re.fullmatch(weights, name) for name in names)


def named_base(folder: Path) -> tuple[str, str | None]:
    """The model that the adapter in `folder` says it was trained on, or "", and any revision of that."""
    written = read_json(folder / ADAPTER_CONFIG)
    name = written.get("base_model_name_or_path" if "peft_type" in written else "model")
    revision = written.get("revision")
    return name if isinstance(name, str) else "", str(revision) if revision else None
