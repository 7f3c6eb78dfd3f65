"""Makes the reference of `doctor --self-test` with transformers on PyTorch, which it needs.

python -m tests.references.make_self_test_logits
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from exo_jupyter.cluster.selftest.checkpoint import write_checkpoint
from exo_jupyter.cluster.selftest.comparison import PROMPT_TOKENS, REFERENCE

REPLY_TOKENS = 12


def dequantised(tensors, quantisation):
    """Written from the description of MLX's affine format, with none of the engines' code."""
    weights = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part == "weight" and module in quantisation:
            bits, group = quantisation[module]["bits"], quantisation[module]["group_size"]
            integers = (tensor.long()[..., None] >> torch.arange(0, 32, bits)) & (2**bits - 1)
            scales, biases = (
                tensors[f"{module}.{each}"].float().repeat_interleave(group, 1)
                for each in ("scales", "biases")
            )
            weights[name] = integers.flatten(1) * scales + biases
        elif part == "weight":
            weights[name] = tensor.float()
    return weights


@torch.no_grad()
def make():
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(folder := Path(name))
        config = json.loads((folder / "config.json").read_text())
        weights = dequantised(load_file(folder / "model.safetensors"), config.pop("quantization"))
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=torch.float32, attn_implementation="eager"
    ).eval()
    model.load_state_dict(weights)

    def logits(tokens):
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    tokens = [(37 * index + 11) % 256 for index in range(PROMPT_TOKENS)]
    for _ in range(REPLY_TOKENS):
        tokens.append(int(logits(tokens)[-1].argmax()))
    return {"tokens": np.array(tokens), "logits": logits(tokens)}


if __name__ == "__main__":
    np.savez_compressed(REFERENCE, **make())
