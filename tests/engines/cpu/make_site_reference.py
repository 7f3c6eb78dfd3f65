"""Write site_reference.npz: transformers' float32 sites and logits, while `site_edits` changes every site.

From the repository's root, in an environment with torch and transformers:

    python -m tests.engines.cpu.make_site_reference
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tests.engines.cpu.site_edits import RECORDED, TOKENS, VARIANTS, rerouted, rescored, scaled, write

POSITIONS = np.arange(len(TOKENS))
LAST_MATRICES = ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h")
# What reads the residual stream first after attention, if it is not post_attention_layernorm.
MID_READERS = {"gpt2": "ln_2", "olmo2": "mlp"}
MID_READERS |= dict.fromkeys(["gemma2", "gemma3_text"], "pre_feedforward_layernorm")


class Editor:
    """Its methods are hooks. `seen` has each site as it was before its edit, in the layer that ran last."""

    def __init__(self):
        self.seen = {}

    def scale(self, site, tensor):
        self.seen[site] = tensor[-RECORDED:].numpy().copy()
        return torch.from_numpy(scaled(tensor.numpy()))

    def attention(self, eager):
        usual = functional.softmax

        def softmax(scores, *arguments, **options):
            masked = np.where(scores[0].numpy() < -1e30, -np.inf, scores[0].numpy())
            weights = usual(torch.from_numpy(rescored(masked, POSITIONS))[None], *arguments, **options)
            self.seen |= {"scores": masked[:, -RECORDED:], "attention": weights[0, :, -RECORDED:].numpy()}
            return weights

        def forward(module, *arguments, **options):
            self.seen.clear()
            sites = zip(["queries", "keys", "values"], arguments, strict=False)
            edited = [self.scale(site, each[0].transpose(0, 1)).transpose(0, 1)[None] for site, each in sites]
            with patch.object(functional, "softmax", softmax):
                return eager(module, *edited, *arguments[3:], **options)

        return forward

    def residual_mid(self, module, arguments):
        arguments[0][0] = self.scale(
            "residual_mid", arguments[0][0]
        )  # in place, as the layer also adds to it

    def neurons(self, module, arguments):
        return self.scale("neurons", arguments[0][0])[None]

    def router(self, module, arguments):
        hidden, chosen, weights = arguments
        shares = torch.zeros(len(hidden), module.num_experts).scatter(1, chosen, weights).numpy()
        self.seen["router"] = shares[-RECORDED:]
        every = torch.arange(module.num_experts).expand(len(hidden), -1)
        return hidden, every, torch.from_numpy(rerouted(shares, POSITIONS))


def record(variant):
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(
            write(Path(folder), variant),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    editor, source, config = Editor(), sys.modules[type(model).__module__], model.config
    mid = MID_READERS.get(config.model_type, "post_attention_layernorm")
    for name, module in model.named_modules():
        if name.endswith(f".{mid}") and not getattr(config, "use_parallel_residual", False):
            module.register_forward_pre_hook(editor.residual_mid)
        elif name.endswith(LAST_MATRICES):
            module.register_forward_pre_hook(editor.neurons)
        elif name.endswith(".experts"):
            module.register_forward_pre_hook(editor.router)
    attention = editor.attention(source.eager_attention_forward)
    with torch.no_grad(), patch.object(source, "eager_attention_forward", attention):
        logits = model(torch.tensor([TOKENS])).logits[0, -RECORDED:].numpy()
    return {f"{variant} {name}": values for name, values in (editor.seen | {"logits": logits}).items()}


if __name__ == "__main__":
    arrays = {name: values for variant in VARIANTS for name, values in record(variant).items()}
    np.savez_compressed(Path(__file__).with_name("site_reference.npz"), **arrays)
