"""Activation patching as TransformerLens' users write it. It runs in the peers' environment."""

from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge


class TransformerLens:
    def __init__(self, folder: Path, threads: int) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._model = TransformerBridge.boot_transformers(str(folder), device="cpu", dtype=torch.float32)

    def version(self) -> str:
        return f"TransformerLens {version('transformer-lens')} on PyTorch {torch.__version__}"

    def patch_every_head(self, clean: list[int], corrupted: list[int], answers: list[int]) -> np.ndarray:
        """[layers, heads]: the first answer's logit less the second's, with that head from the clean run."""
        model = self._model
        _, cache = model.run_with_cache(torch.tensor([clean]), names_filter=lambda name: "hook_z" in name)

        def patch(heads: torch.Tensor, hook: object, name: str, head: int) -> torch.Tensor:
            heads[:, :, head] = cache[name][:, :, head]
            return heads

        differences = np.empty((model.cfg.n_layers, model.cfg.n_heads), np.float32)
        for layer, head in np.ndindex(differences.shape):
            name = f"blocks.{layer}.attn.hook_z"
            hooks = [(name, partial(patch, name=name, head=head))]
            right, wrong = model.run_with_hooks(torch.tensor([corrupted]), fwd_hooks=hooks)[0, -1, answers]
            differences[layer, head] = right - wrong
        return differences
