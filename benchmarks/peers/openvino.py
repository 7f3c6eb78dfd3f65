"""OpenVINO GenAI with its default settings. It runs in the peers' environment."""

from functools import cached_property
from pathlib import Path

import numpy as np
import openvino
import openvino_genai


class OpenVINO:
    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads
        self._first_tokens: set[int] = set()

    def version(self) -> str:
        return openvino_genai.__version__

    def logits(self, tokens: list[int]) -> np.ndarray:
        """GenAI shows none, so these come from the runtime under it, which has the same kernels."""
        self._runtime.reset_state()
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return self._runtime.infer(inputs)["logits"][0]

    def next_logits(self, tokens: list[int]) -> np.ndarray:
        """After checking that the pipeline, which is what gets timed, makes the choice that they imply."""
        logits = self.logits(tokens)[-1]
        del self._runtime  # it holds a copy of the weights
        (choice,) = self._generate(tokens, 1).tokens[0]
        if logits[choice] < logits.max() - 0.5:  # the two round their caches differently
            raise RuntimeError(f"GenAI chose token {choice}, and its runtime {logits.argmax()}.")
        return logits

    def rates(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        result = self._generate(prompt, new_tokens)
        assert len(result.tokens[0]) == new_tokens
        first, whole = result.perf_metrics.get_ttft().mean, result.perf_metrics.get_generate_duration().mean
        return 1000 * len(prompt) / first, 1000 * (new_tokens - 1) / (whole - first)

    def _generate(self, prompt: list[int], new_tokens: int) -> openvino_genai.EncodedResults:
        if prompt[0] in self._first_tokens:
            raise ValueError("An earlier prompt began alike, and the prefix cache would skip that part.")
        self._first_tokens.add(prompt[0])
        settings = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        return self._pipeline.generate(openvino.Tensor(np.array([prompt])), settings)

    @cached_property
    def _pipeline(self) -> openvino_genai.LLMPipeline:
        return openvino_genai.LLMPipeline(self._folder, "CPU", INFERENCE_NUM_THREADS=self._threads)

    @cached_property
    def _runtime(self) -> openvino.InferRequest:
        file, settings = self._folder / "openvino_model.xml", {"INFERENCE_NUM_THREADS": self._threads}
        return openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
