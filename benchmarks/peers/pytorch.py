"""transformers on PyTorch, with nothing around it but an argmax. It runs in the peers' environment."""

import time
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.figures import rates_of


class Transformers:
    def __init__(self, folder: Path, dtype: str, threads: int) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        for weights in self._model.parameters():
            weights.data = weights.data.clone()  # or an expert's first use would wait for the mapped file

    def version(self) -> str:
        return f"{transformers.__version__} on PyTorch {torch.__version__}"

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self._model(torch.tensor([tokens])).logits[0].float().numpy()

    def next_logits(self, tokens: list[int]) -> np.ndarray:
        return self.logits(tokens)[-1]

    def rates(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        tokens, cache, times = torch.tensor([prompt]), None, [time.perf_counter()]
        with torch.inference_mode():
            for _ in range(new_tokens):
                output = self._model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
                tokens, cache = output.logits.argmax(-1), output.past_key_values
                times.append(time.perf_counter())
        return rates_of(len(prompt), times)
