"""Write reference.npz: transformers' float32 logits for each tiny model.

From the repository's root, in an environment with torch and transformers:

    python -m tests.engines.cpu.make_reference
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.engines.cpu import tiny


def pair_halves(tensors, head_dim):
    """transformers has no interleaved RoPE for Llama. Reordering each head's outputs has the same effect."""
    for name, (dtype, array) in tensors.items():
        if ".q_proj." in name or ".k_proj." in name:
            pairs = array.reshape(-1, head_dim // 2, 2, array.shape[-1])
            tensors[name] = dtype, pairs.swapaxes(1, 2).reshape(array.shape)


def logits(variant):
    config, tensors = tiny.model(variant)
    if config.pop("rope_traditional", False):
        pair_halves(tensors, config["hidden_size"] // config["num_attention_heads"])
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, loading = AutoModelForCausalLM.from_pretrained(
            tiny.write(Path(folder), config, tensors),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
        assert not any(loading.values()), loading
        return model(torch.tensor([tiny.TOKENS])).logits[0, tiny.ROWS].numpy()


if __name__ == "__main__":
    np.savez(Path(__file__).with_name("reference.npz"), **{name: logits(name) for name in tiny.VARIANTS})
