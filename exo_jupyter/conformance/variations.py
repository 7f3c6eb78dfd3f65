"""Changes to the tiny Llama that an engine might pass over. It must honour each, or decline it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from exo_jupyter.conformance.checkpoints import Weights, write
from exo_jupyter.conformance.models import as_tensor, tiny_model
from exo_jupyter.protocol.safetensors_header import TensorEntry, encode_header

_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = _STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_STORED = {"float16": "F16", "bfloat16": "BF16"}

# Settings of `tiny_model`, but for "stored", the type in the files, and "tied", which leaves out the head.
VARIATIONS: dict[str, dict[str, Any]] = {
    "linear RoPE": {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "attention_bias": {"attention_bias": True},
    "a tied head": {"tie_word_embeddings": True, "tied": True},
    "rms_norm_eps": {"rms_norm_eps": 0.02},
    "bfloat16 weights": {"stored": "bfloat16"},
    "Llama 3's RoPE, in rope_parameters": {"rope_parameters": _LLAMA3 | {"rope_theta": 900.0}},
    "mlp_bias": {"mlp_bias": True},
    "head_dim": {"head_dim": 24},
    "a head that the config calls tied": {"tie_word_embeddings": True},
    "float16 weights": {"stored": "float16"},
    "YaRN": {"rope_scaling": _STRETCH | {"rope_type": "yarn"}},
    "rope_theta": {"rope_theta": 500.0},
    "a window in every layer": {"model_type": "mistral", "sliding_window": 7},
    "one key head": {"kv_heads": 1},
    "hidden_act": {"hidden_act": "gelu_pytorch_tanh"},
}
# Those that one model can have together. An engine may need seconds for each model.
GROUPS = [list(VARIATIONS)[slice(*ends)] for ends in [(0, 5), (5, 10), (10, 14), (14, 15)]]


def write_varied(folder: Path, names: Iterable[str]) -> tuple[Path, Path]:
    """A checkpoint with these variations, and the same in float32 for the reference."""
    settings = {key: value for name in names for key, value in VARIATIONS[name].items()}
    stored, is_tied = settings.pop("stored", None), settings.pop("tied", False)
    config, weights = tiny_model(**settings)
    if "rope_parameters" in config:
        del config["rope_theta"]
    if is_tied:
        del weights["lm_head.weight"]
    given = write(folder / "given", config, weights)
    if not stored:
        return given, given
    return given, write(folder / "widened", config, _narrow(given / "model.safetensors", weights, stored))


def _narrow(file: Path, weights: Weights, dtype: str) -> Weights:
    """Store them in 16 bits, and return what is left of them. safetensors takes no bfloat16 from NumPy."""
    tensors = {name: as_tensor(weight, dtype) for name, weight in weights.items()}
    ends = np.cumsum([len(each.data) for each in tensors.values()]).tolist()
    header = {
        name: TensorEntry(_STORED[dtype], each.shape, (end - len(each.data), end))
        for (name, each), end in zip(tensors.items(), ends, strict=True)
    }
    file.write_bytes(encode_header(header, {"format": "pt"}) + b"".join(t.data for t in tensors.values()))
    return {name: each.floats() for name, each in tensors.items()}
