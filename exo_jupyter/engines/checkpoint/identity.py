"""What tells one model from another, a fine-tune from its base too. Saved caches carry it.

Those of version 1 carry digests of the config's very text, and of samples of every tensor.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from exo_jupyter.engines.checkpoint.config_reader import is_inert
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import HEAD, layer_of
from exo_jupyter.engines.checkpoint.weight_digests import layer_digests
from exo_jupyter.engines.checkpoint.weight_files import OnProgress, TensorInfo
from exo_jupyter.engines.checkpoint.weight_map import ends
from exo_jupyter.protocol.description import Llama3Scaling
from exo_jupyter.protocol.llm.requests import Outlined
from exo_jupyter.protocol.model_spec import Layer, LayerFacts
from exo_jupyter.protocol.wire import encode

_SAMPLES, _SAMPLE_BYTES = 4, 1024
# The description's windows and RoPEs stand for these, and the weights show whether the head is tied.
_RESOLVED = {"rope_parameters", "rope_theta", "sliding_window", "tie_word_embeddings"}
_INCIDENTAL = {
    *("_name_or_path", "architectures", "auto_map", "transformers_version", "transformers.js_config"),
    *("dtype", "torch_dtype", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
}
_LOGIT_CAPS = ("final_logit_softcapping", "logits_soft_cap")
_LLAMAS = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


def identified_layers(
    checkpoint: Checkpoint,
    layers: range,
    is_last: bool,
    describe: Callable[[int], LayerFacts],
    report: OnProgress,
) -> tuple[Layer, ...]:
    """The facts and the digests of a shard's layers. Call it once the engine has loaded."""
    digests = layer_digests(checkpoint, layers, is_last, report)
    return tuple(map(Layer, map(describe, layers), digests, _sampled_digests(checkpoint, layers, is_last)))


def outline(checkpoint: Checkpoint, layers: tuple[Layer, ...]) -> Outlined:
    """What rank 0 tells clients about the whole model. `layers` are those of all ranks."""
    settings = _setting_digests(checkpoint), _settings_digest_v1(checkpoint)
    cap = next(filter(None, map(checkpoint.config.get, _LOGIT_CAPS)), 0)
    return Outlined(
        layers, *settings, _was_right_in_v1(checkpoint), json.dumps(checkpoint.config), float(cap)
    )


def config_digest(checkpoint: Checkpoint) -> str:
    """Of config.json as it is written, so that no upgrade of transformers changes it."""
    return _json_digest(
        {name: value for name, value in checkpoint.written.items() if name not in _INCIDENTAL}
    )


def _setting_digests(checkpoint: Checkpoint) -> dict[str, str]:
    """A digest for each setting, as a later transformers may declare more. Those that it lacks share one."""
    description = checkpoint.description
    settings = {name: value for name, value in description.settings.items() if name not in _INCIDENTAL}
    named: dict[str, Any] = {"model_type": description.model_type, "bits": checkpoint.bits}
    if description.defaults:
        settings = {
            name: value for name, value in settings.items() if not is_inert(name) and name not in _RESOLVED
        }
        named |= {name: settings.pop(name) for name in description.defaults if name in settings}
        named |= {"rope_parameters": encode(description.ropes).hex(), "sliding_window": description.windows}
    named["other settings"] = {name: value for name, value in settings.items() if value is not None}
    return {name: _json_digest(value) for name, value in named.items()}


def _was_right_in_v1(checkpoint: Checkpoint) -> bool:
    """Whether no correction has touched this model on either engine. A file tells of a missed window."""
    description, config = checkpoint.description, checkpoint.config
    if description.model_type == "gpt2":
        usual = {"activation_function": "gelu_new", "scale_attn_weights": True}
        usual |= {"scale_attn_by_inverse_layer_idx": False}
    else:
        usual = {"hidden_act": "silu", "no_rope_layer_interval": 4}
    return (
        description.model_type in (*_LLAMAS, "gpt2")
        and all(config.get(name, value) == value for name, value in usual.items())
        and all(
            rope.fraction == rope.amplitude == 1 and isinstance(rope.scaling, Llama3Scaling | None)
            for rope in filter(None, description.ropes)
        )
        and not description.warning  # of a head that was passed over
    )


def _settings_digest_v1(checkpoint: Checkpoint) -> str:
    settings = {name: value for name, value in checkpoint.written.items() if name not in _INCIDENTAL}
    rope = settings.get("rope_parameters")
    respelled = settings["model_type"] in _LLAMAS
    if respelled and isinstance(rope, dict) and "rope_theta" in rope:
        settings |= {"rope_theta": rope["rope_theta"], "rope_scaling": settings.get("rope_scaling") or rope}
    if checkpoint.bits:
        settings["quantised while loading"] = checkpoint.bits
    return _json_digest(settings)


def _sampled_digests(checkpoint: Checkpoint, layers: range, is_last: bool) -> Iterator[tuple[str, str]]:
    """For each layer: as files of version 1 have it, and as those of version 2 without `all_weights` do."""
    names = checkpoint.tensors
    has_head = any(HEAD.search(name) and layer_of(name) is None for name in {*names, *checkpoint.index})
    tied = checkpoint.written.get("tie_word_embeddings") is True or not has_head
    every = _samples(checkpoint, names, tied, layers, is_last)
    used = _samples(checkpoint, checkpoint.names, checkpoint.description.tied, layers, is_last)
    for first, second in zip(every, used, strict=True):
        yield _digest(b"".join(first)), _digest(b"".join(sorted(second)))


def _samples(
    checkpoint: Checkpoint, names: Collection[str], tied: bool, layers: range, is_last: bool
) -> Iterator[list[bytes]]:
    """For each layer, a sample of each of its tensors, in the order of their names."""
    by_layer: dict[int | None, list[str]] = defaultdict(list)
    for name in filter(checkpoint.tensors.__contains__, names):
        by_layer[layer_of(name)].append(name)
    if any(by_layer[layer] for layer in layers):  # else there is no telling which files this host has
        first, last = ends(by_layer[None], tied)
        by_layer[0] += first
        by_layer[layers[-1]] += last if is_last else []
    for layer in layers:
        infos = (checkpoint.tensors[name] for name in sorted(by_layer[layer]))
        # A tower's file may be absent.
        yield [_sample(info) for info in infos if info.file not in checkpoint.damaged]


def _sample(info: TensorInfo) -> bytes:
    size = min(_SAMPLE_BYTES, info.nbytes)
    starts = (info.offset + (info.nbytes - size) * index // (_SAMPLES - 1) for index in range(_SAMPLES))
    with info.file.open("rb", buffering=0) as file:
        data = b"".join(os.pread(file.fileno(), size, start) for start in starts)
    return f"{info.dtype}{list(info.shape)}".encode() + data


def _json_digest(value: Any) -> str:
    return _digest(json.dumps(value, sort_keys=True).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
