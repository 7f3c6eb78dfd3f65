"""A model folder: its config, and its weights."""

from pathlib import Path
from typing import Any

from exo_jupyter.engines.weight_files import WeightFiles, read_json
from exo_jupyter.protocol.errors import LoadError

# mlx-lm reads only the older spelling of RoPE settings for these, and would silently use its default base.
_OLD_ROPE_SPELLING = {"llama", "mistral", "qwen2", "qwen3", "smollm3"}


class Checkpoint(WeightFiles):
    """
    Attributes:
        bits: What the weights are to be quantised to while loading; None if they are taken as they are.
    """

    def __init__(self, folder: Path, headers: Path | None = None, bits: int | None = None) -> None:
        self.config = _read_config(folder)
        self.bits = _bits_to_make(folder, self.config, bits)
        super().__init__(folder, headers)


def quantization_of(config: dict[str, Any]) -> dict[str, Any] | None:
    """The settings of a checkpoint that is stored quantised."""
    inner = (config.get("text_config") or {}).get("quantization_config")
    found = config.get("quantization") or config.get("quantization_config") or inner
    return found if isinstance(found, dict) else None


def _bits_to_make(folder: Path, config: dict[str, Any], bits: int | None) -> int | None:
    if not bits or (settings := quantization_of(config)) is None:
        return bits
    if (stored := settings.get("bits")) == bits:
        return None
    raise LoadError(
        f"The model in {folder} is already quantised{f' to {stored} bits' if stored else ''}, and is not "
        f"quantised again. Leave out bits={bits}, or load the model that it was made from."
    )


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if not isinstance(config.get("model_type"), str):
        raise LoadError(
            f"{folder} has no config.json with a model_type. Give the folder that holds config.json, "
            "the tokenizer and the safetensors weights."
        )
    rope = config.get("rope_parameters")
    if config["model_type"] in _OLD_ROPE_SPELLING and isinstance(rope, dict) and "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
        config["rope_scaling"] = config.get("rope_scaling") or rope
    return config
