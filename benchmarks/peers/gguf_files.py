"""A Llama checkpoint's own weights as GGUF files, made once and kept in the cache."""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks.peers.folders import checkpoint, kept
from exo_jupyter.engines.checkpoint.folder import Checkpoint

_SETTINGS = {
    "add_block_count": "num_hidden_layers",
    "add_context_length": "max_position_embeddings",
    "add_embedding_length": "hidden_size",
    "add_feed_forward_length": "intermediate_size",
    "add_head_count": "num_attention_heads",
    "add_head_count_kv": "num_key_value_heads",
    "add_layer_norm_rms_eps": "rms_norm_eps",
    "add_rope_freq_base": "rope_theta",
    "add_vocab_size": "vocab_size",
}


def gguf_file(source: str, bits: int) -> Path:
    weights = {16: "BF16", 8: "Q8_0", 4: "Q4_0"}[bits]
    if bits == 16:
        return kept(source, f"{weights}.gguf", lambda path: _write(checkpoint(source), path))
    return kept(source, f"{weights}.gguf", lambda path: _quantise(gguf_file(source, 16), path, weights))


def _write(folder: Path, path: Path) -> None:
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    for method, setting in _SETTINGS.items():
        getattr(writer, method)(config[setting])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, info in Checkpoint(folder).tensors.items():
        assert info.dtype == "BF16"
        bits = np.memmap(info.file, np.uint16, "r", info.offset, info.shape)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            bits = bits.reshape(-1, 2, half_head, info.shape[1]).swapaxes(1, 2).reshape(info.shape)
        renamed = names.get_name(name, try_suffixes=[".weight"])
        if bits.ndim == 1:
            writer.add_tensor(renamed, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(renamed, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantise(source: Path, path: Path, weights: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weights}")
    options.pure = True  # or the head would get more bits than ours, and be slower
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source}.")
