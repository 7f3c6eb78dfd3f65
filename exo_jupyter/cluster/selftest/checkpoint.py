"""The self-test's model: a Llama of 4 MB that is made from a hash, and so is the same on every machine.

It has 16-bit, 8-bit and 4-bit layers, so that one load tries the kernels of all three. After a change here,
make the reference again with `python -m tests.references.make_self_test_logits`.
"""

import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.safetensors_header import TensorEntry, encode_header

KV_HEADS = 4  # and so the most ranks of a tensor split
_HEADS, _HEAD_DIM = 8, 64  # narrower heads would miss a GPU's fused attention
_HIDDEN, _MLP, _VOCAB, _GROUP = 256, 512, 272, 64
_LAYER_BITS = (16, 4, 8, 4)
_MATRICES = {
    "self_attn.q_proj": (_HEADS * _HEAD_DIM, _HIDDEN),
    "self_attn.k_proj": (KV_HEADS * _HEAD_DIM, _HIDDEN),
    "self_attn.v_proj": (KV_HEADS * _HEAD_DIM, _HIDDEN),
    "self_attn.o_proj": (_HIDDEN, _HEADS * _HEAD_DIM),
    "mlp.gate_proj": (_MLP, _HIDDEN),
    "mlp.up_proj": (_MLP, _HIDDEN),
    "mlp.down_proj": (_HIDDEN, _MLP),
}
_EMBEDDING, _END = "model.embed_tokens", "</s>"

_Named = tuple[str, NDArray[Any]]


def write_checkpoint(folder: Path, *, quantised: bool = True) -> None:
    """Unless `quantised`, the same weights are all in float32, for an engine that reads no packed ones.

    A file that is right is left alone: other hosts judge their copies by its modification time.
    """
    documents = {
        "config.json": {
            name: value for name, value in _config().items() if quantised or name != "quantization"
        },
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END},
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    for name, data in (files | {"model.safetensors": _safetensors(quantised)}).items():
        path = folder / name
        if not path.is_file() or path.read_bytes() != data:
            write_whole(path, data)


def _config() -> dict[str, Any]:
    widths = {_EMBEDDING: 4} | {
        f"model.layers.{layer}.{matrix}": bits
        for layer, bits in enumerate(_LAYER_BITS)
        for matrix in _MATRICES
        if bits < 16
    }
    packed = {module: {"bits": bits, "group_size": _GROUP} for module, bits in widths.items()}
    return {
        "model_type": "llama",
        "hidden_size": _HIDDEN,
        "intermediate_size": _MLP,
        "num_hidden_layers": len(_LAYER_BITS),
        "num_attention_heads": _HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": _HEAD_DIM,
        "vocab_size": _VOCAB,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 256,
        "quantization": {"bits": 4, "group_size": _GROUP, **packed},
    }


def _tokenizer() -> dict[str, Any]:
    """A token for each byte, in the symbols of byte-level BPE, and an end token."""
    symbols = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    vocabulary = {symbol: index for index, symbol in enumerate([*symbols, _END])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _safetensors(quantised: bool) -> bytes:
    entries, data = {}, bytearray()
    for name, array in _tensors() if quantised else _unpacked(dict(_tensors())):
        if array.dtype == np.uint32:
            dtype, stored = "U32", array.astype("<u4").tobytes()
        elif quantised:
            dtype, stored = "BF16", (array.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        else:
            dtype, stored = "F32", array.astype("<f4").tobytes()
        entries[name] = TensorEntry(dtype, array.shape, (len(data), len(data) + len(stored)))
        data += stored
    return encode_header(entries) + data


def _unpacked(tensors: dict[str, NDArray[Any]]) -> Iterator[_Named]:
    for name, array in tensors.items():
        module, _, part = name.rpartition(".")
        if array.dtype == np.uint32:
            scales, biases = (tensors[f"{module}.{each}"].repeat(_GROUP, 1) for each in ("scales", "biases"))
            bits = 32 * array.shape[1] // scales.shape[1]
            integers = (array[..., None] >> np.arange(0, 32, bits)) & (2**bits - 1)
            yield name, integers.reshape(scales.shape) * scales + biases
        elif part == "weight":
            yield name, array


def _tensors() -> Iterator[_Named]:
    """Every float has at most 8 significant bits, and so is exact in bfloat16."""
    yield from _quantised(_EMBEDDING, (_VOCAB, _HIDDEN), 4, gain=16)
    for layer, bits in enumerate(_LAYER_BITS):
        prefix = f"model.layers.{layer}"
        yield _norm(f"{prefix}.input_layernorm")
        yield _norm(f"{prefix}.post_attention_layernorm")
        for matrix, shape in _MATRICES.items():
            if bits == 16:
                yield _plain(f"{prefix}.{matrix}", shape, 2**-10)
            else:
                yield from _quantised(f"{prefix}.{matrix}", shape, bits)
    yield _norm("model.norm")
    yield _plain("lm_head", (_VOCAB, _HIDDEN), 2**-9)


def _plain(module: str, shape: tuple[int, int], unit: float) -> _Named:
    return f"{module}.weight", (_noise(module, shape) - 127.5) * unit


def _norm(module: str) -> _Named:
    return f"{module}.weight", (96 + _noise(module, (_HIDDEN,)) // 4) / 128


def _quantised(module: str, shape: tuple[int, int], bits: int, gain: int = 1) -> Iterator[_Named]:
    """In MLX's affine format: a weight is its integer times its group's scale, plus its group's bias."""
    rows, inputs = shape
    steps = gain * (6 + _noise(f"{module}.scales", (rows, inputs // _GROUP)) // 64)
    yield f"{module}.weight", _noise(module, (rows, inputs * bits // 8)).view("<u4")
    yield f"{module}.scales", steps * 2.0 ** -(5 + bits)
    yield f"{module}.biases", steps * -{4: 15 / 1024, 8: 1 / 64}[bits]  # so that the mean is about 0


def _noise(name: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """NumPy's own generators may change from one release to the next."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.uint8).reshape(shape)
