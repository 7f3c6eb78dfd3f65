"""Digests that tell one model from another, a fine-tune from its base too, without reading all of it."""

import hashlib
import json
import os
from collections import defaultdict

from exo_jupyter.engines.checkpoint import Checkpoint
from exo_jupyter.engines.parts import ends
from exo_jupyter.engines.weight_files import TensorInfo, layer_of

_SAMPLES, _SAMPLE_BYTES = 4, 1024
# They say how a folder was made or is meant to be used, and change no cache.
_INCIDENTAL = {
    *("_name_or_path", "architectures", "auto_map", "transformers_version", "transformers.js_config"),
    *("dtype", "torch_dtype", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
}


def settings_digest(checkpoint: Checkpoint) -> str:
    settings = {name: value for name, value in checkpoint.config.items() if name not in _INCIDENTAL}
    if checkpoint.bits:
        settings["quantised while loading"] = checkpoint.bits
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def layer_digests(checkpoint: Checkpoint, layers: range, is_last: bool) -> list[str]:
    """The first layer's covers the embedding, and the last one's the head. Saved caches carry them."""
    names: dict[int | None, list[str]] = defaultdict(list)
    for name in checkpoint.tensors:
        names[layer_of(name)].append(name)
    if any(names[layer] for layer in layers):  # else there is no telling which files this host has
        first, last, _ = ends(checkpoint)
        names[0] += first
        names[layers[-1]] += last if is_last else []
    return [_digest(checkpoint, names[layer]) for layer in layers]


def _digest(checkpoint: Checkpoint, names: list[str]) -> str:
    digest = hashlib.sha256()
    for info in filter(None, map(checkpoint.tensors.get, sorted(names))):
        digest.update(f"{info.dtype}{list(info.shape)}".encode() + _sample(info))
    return digest.hexdigest()[:16]


def _sample(info: TensorInfo) -> bytes:
    size = min(_SAMPLE_BYTES, info.nbytes)
    starts = (info.offset + (info.nbytes - size) * index // (_SAMPLES - 1) for index in range(_SAMPLES))
    with info.file.open("rb", buffering=0) as file:
        return b"".join(os.pread(file.fileno(), size, start) for start in starts)
