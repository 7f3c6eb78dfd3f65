"""The programs that are compared, behind one interface, and the rounds in which they take turns."""

import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tokenizers import Tokenizer

import exo_jupyter as exo
from benchmarks.figures import (
    NEW_TOKENS,
    PLAIN,
    PROMPT_TOKENS,
    divergences,
    random_tokens,
    token_rate,
)
from benchmarks.peers.folders import checkpoint, kept
from benchmarks.peers.remote import PYTHON, Remote
from benchmarks.speed import arrivals, time_a_stream

THREADS = 2
CONTEXT = 512
OURS, LLAMA, OPENVINO = "exo-jupyter", "llama.cpp", "OpenVINO"
PEERS = (LLAMA, OPENVINO)
WIDTHS = {16: "bfloat16", 8: "8 bits", 4: "4 bits"}

_SENTENCE = "The lighthouse keeper had not seen a ship for forty days, and when one finally"
_MOST_DIVERGENCE = {16: 0.01, 8: 0.2, 4: 2}  # the programs round weights in different groups


class Program(Protocol):
    def version(self) -> str: ...

    def logits(self, tokens: list[int]) -> np.ndarray:
        """After each token, [tokens, vocab]."""

    def next_logits(self, tokens: list[int]) -> np.ndarray:
        """After the last token, by the path that `rates` times."""

    def rates(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        """Tokens a second in prefill and in greedy decoding."""


class Ours:
    """The `cpu` engine through the public API."""

    def __init__(self, model: exo.Model) -> None:
        self.model = model

    def version(self) -> str:
        return exo.__version__

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.model.logits(tokens)

    def next_logits(self, tokens: list[int]) -> np.ndarray:
        return self.model.logits(tokens, positions=[-1])[0]

    def rates(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        rates = time_a_stream(self.model, prompt, new_tokens)
        return rates["prefill"], rates["decode"]


def rate_after(cache: exo.KVCache) -> float:
    """Tokens a second after what `cache` holds. It is left as it was."""
    times = arrivals(cache.stream(max_tokens=NEW_TOKENS, **PLAIN))
    cache.rewind(NEW_TOKENS)
    return token_rate(times)


def installed() -> bool:
    """Whether the peers are there. If not, it says how to get them."""
    if PYTHON.exists() and all(map(importlib.util.find_spec, ("llama_cpp", "gguf", "numba"))):
        return True
    print("The other programs are left out. On Linux, `make peers` installs them.", file=sys.stderr)
    return False


@contextmanager
def ours(source: str, bits: int = 16, **options: Any) -> Iterator[Ours]:
    options = {"context": CONTEXT} | ({"dtype": "bfloat16"} if bits == 16 else {"bits": bits}) | options
    with exo.load(source, ranks=1, threads=THREADS, engine="cpu", **options) as model:
        yield Ours(model)


def peer(name: str, source: str, bits: int, context: int = CONTEXT) -> Any:
    """A `Program` and a context manager. Its copy of the model is made on the first call."""
    if name == OPENVINO:
        return Remote("openvino:OpenVINO", _openvino_folder(source, bits), THREADS)
    from benchmarks.peers.gguf_files import gguf_file
    from benchmarks.peers.llama import Llama

    return Llama(gguf_file(source, bits), THREADS, context)


def transformers(source: str, dtype: str) -> Remote:
    return Remote("pytorch:Transformers", checkpoint(source), dtype, THREADS)


def tokenize(source: str, text: str) -> list[int]:
    return Tokenizer.from_file(str(checkpoint(source) / "tokenizer.json")).encode(text).ids


def prepare(programs: Mapping[str, Program], source: str, bits: int) -> None:
    """Check that all run the same model as the first, and warm them up."""
    tokens = tokenize(source, _SENTENCE)
    logits = {name: program.next_logits(tokens) for name, program in programs.items()}
    first = next(iter(programs))
    for name, program in programs.items():
        if not (divergence := divergences(logits[first], logits[name])) < _MOST_DIVERGENCE[bits]:
            sys.exit(f"{name} and {first} disagree on {source}: their KL divergence is {divergence:.3g}.")
        program.rates(random_tokens(32, seed=1000), 3)


def take_turns(
    programs: Mapping[str, Program], turn: int, **new_tokens: int
) -> dict[str, tuple[float, float]]:
    """One round's rates. Each round has its own prompt, and another program goes first."""
    names, prompt = list(programs), random_tokens(PROMPT_TOKENS, turn)
    order = names[turn % len(names) :] + names[: turn % len(names)]
    rates = {}
    for name in order:
        # The peers map their files, and while the others ran the system may have dropped those pages.
        programs[name].rates(random_tokens(2, seed=2000 + turn), 2)
        rates[name] = programs[name].rates(prompt, new_tokens.get(name, NEW_TOKENS))
    return rates


def _openvino_folder(source: str, bits: int) -> Path:
    def make(folder: Path) -> None:
        if bits == 16:
            Remote("openvino_files:export", checkpoint(source), folder).close()
        else:
            Remote("openvino_files:compress", _openvino_folder(source, 16), folder, bits).close()

    return kept(source, f"openvino-{bits}", make)
