"""Eviction from some heads, as transformers computes it: one pass, with a mask for each layer and head.

To write head_masks.npz, from the repository's root, in an environment with torch:

    python -m tests.engines.reference.head_masks
"""

import tempfile
from pathlib import Path

import numpy as np

from tests.engines.cpu import tiny

FILE = Path(__file__).with_suffix(".npz")
VARIANTS = ["llama", "qwen3-window", "mistral-window", "gpt2"]
ROWS = [70, 71, 85, 109, 110, 111, 148, 149]  # those whose logits are recorded


def evictions(kv_heads):
    """For each length at which rows are evicted, which go from each head: [layers, kv_heads, length]."""
    noise = np.random.RandomState(0)  # whose stream is frozen
    masks = {n: noise.rand(4, kv_heads, n) < noise.rand(4, kv_heads, 1) for n in (70, 110)}
    masks[70][1, 0], masks[110][2] = True, True  # a head, and later a layer, is left with nothing
    return masks


def _transformers_logits(variant):
    import torch
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as name:
        folder = tiny.write(Path(name), *tiny.model(variant))
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    heads, count = model.config.num_attention_heads, len(tiny.TOKENS)
    kv_heads = getattr(model.config, "num_key_value_heads", heads)
    hidden = np.zeros((4, kv_heads, count, count), bool)  # by query and key
    for length, evicted in evictions(kv_heads).items():
        hidden[:, :, length:, :length] |= evicted[:, :, None]
    hidden = torch.from_numpy(hidden.repeat(heads // kv_heads, axis=1))

    def mask_further(module, args, kwargs):
        """The causal mask and the window remain transformers' own."""
        mask = torch.where(hidden[module.layer_idx], -torch.inf, kwargs["attention_mask"])
        return args, kwargs | {"attention_mask": mask}

    for name, module in model.named_modules():
        if name.endswith((".self_attn", ".attn")):
            module.register_forward_pre_hook(mask_further, with_kwargs=True)
    with torch.no_grad():
        return model(torch.tensor([tiny.TOKENS]), use_cache=False).logits[0, ROWS].numpy()


if __name__ == "__main__":
    np.savez(FILE, **{variant: _transformers_logits(variant) for variant in VARIANTS})
