"""llama.cpp through its C interface, with its default settings and nothing around it but an argmax."""

import ctypes
import logging
import time
from pathlib import Path
from typing import Self

import llama_cpp
import numpy as np

from benchmarks.figures import rates_of

logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)


class Llama:
    def __init__(self, file: Path, threads: int, context: int) -> None:
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(file), llama_cpp.llama_model_default_params()
        )
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {file}. Delete it, and it is made again.")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_threads = options.n_threads_batch = threads
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def version(self) -> str:
        return llama_cpp.__version__

    def logits(self, tokens: list[int]) -> np.ndarray:
        self._keep(0)
        self._decode(tokens, all_logits=True)
        return np.stack([self._row(index) for index in range(len(tokens))])

    def next_logits(self, tokens: list[int]) -> np.ndarray:
        self._keep(0)
        self._decode(tokens)
        return self._row(-1).copy()

    def rates(self, prompt: list[int], new_tokens: int, cached: int = 0) -> tuple[float, float]:
        """The first `cached` tokens of the prompt are those of the last call, and are not read again."""
        self._keep(cached)
        tokens, times = prompt[cached:], [time.perf_counter()]
        for _ in range(new_tokens):
            self._decode(tokens)
            tokens = [int(self._row(-1).argmax())]
            times.append(time.perf_counter())
        return rates_of(len(prompt) - cached, times)

    def _keep(self, length: int) -> None:
        """Cut the cache back."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, length, -1)

    def _decode(self, tokens: list[int], all_logits: bool = False) -> None:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(array, len(tokens))
        if all_logits:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")

    def _row(self, index: int) -> np.ndarray:
        """A token's logits, until the next step."""
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, index), (self._vocab,))
