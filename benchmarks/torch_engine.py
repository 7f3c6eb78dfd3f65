"""What the torch engine costs beside the code that it runs: plain transformers, with the same threads."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import psutil

import exo_jupyter as exo
from benchmarks.batching import decode_rate
from benchmarks.figures import MEDIUM, NEW_TOKENS, PLAIN, PROMPT_TOKENS, Figure, Note, medians, random_tokens
from benchmarks.peers.folders import checkpoint
from benchmarks.speed import time_a_stream
from exo_jupyter.conformance.checkpoints import write_random
from exo_jupyter.plugins.registry import find_plugin

_THREADS, _DTYPE, _MB = 2, "bfloat16", 1e6
_OPTIONS: dict[str, Any] = {"engine": "torch", "dtype": _DTYPE}


def against_plain(rounds: int) -> Iterator[Figure | Note]:
    if lack := find_plugin("torch").lack():
        yield Note(f"The torch engine is left out: {lack.reason}. Install it with `{lack.install}`")
        return
    yield from _speeds(rounds)
    yield from _peaks()


def _speeds(rounds: int) -> Iterator[Figure]:
    with _process() as plain, exo.load(MEDIUM, ranks=1, threads=_THREADS, **_OPTIONS) as model:
        runs = []
        for turn in range(rounds + 1):  # the first warms both up
            prompt = random_tokens(PROMPT_TOKENS, turn)
            ours = time_a_stream(model, prompt, NEW_TOKENS)
            prefill, decode = plain.submit(_plain_rates, checkpoint(MEDIUM), prompt).result()
            runs.append((ours["prefill"], prefill, ours["decode"], decode))
        together = [[decode_rate(model, streams) for streams in (8, 1)] for _ in range(rounds)]
    rates, case = medians(runs[1:]), "360M on `torch`, bfloat16, tokens/s"
    yield Figure(f"Prefill, {case}, against plain transformers", *rates[:2])
    yield Figure(f"Decode, {case}, against plain transformers", *rates[2:], at_least=0.9)
    yield Figure(f"Decode of 8 requests, {case}, against one", *medians(together), at_least=3)


def _peaks() -> Iterator[Figure | Note]:
    with _process() as plain, tempfile.TemporaryDirectory() as folder:
        fixed = plain.submit(_plain_memory, write_random(Path(folder))).result()
    yield Note(f"PyTorch's fixed cost, as plain transformers with a tiny model: {fixed / _MB:.0f} MB")
    with exo.load(MEDIUM, ranks=2, **_OPTIONS) as model:
        model.generate(random_tokens(PROMPT_TOKENS), max_tokens=NEW_TOKENS, **PLAIN)
        time.sleep(1)  # for the next heartbeat
        ranks = [(rank, _children_bytes(rank.pid)) for rank in model.ranks]
    for rank, text_worker in ranks:
        name = f"Peak memory of rank {rank.rank} of 2, 360M on `torch`, MB, against 1.15x its weights + that"
        allowed = (1.15 * rank.weight_bytes + fixed) / _MB
        yield Figure(name, rank.peak_memory / _MB, allowed, at_most=1)
        if text_worker:
            alone = (rank.peak_memory - text_worker) / _MB
            yield Figure("The same without its tokenizer's process, which any engine has", alone, allowed)


def _children_bytes(pid: int | None) -> int:
    return sum(child.memory_info().rss for child in psutil.Process(pid).children())


def _process() -> ProcessPoolExecutor:
    """Plain transformers gets a fresh one, which none of our settings has touched."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@cache
def _plain(folder: Path) -> Any:
    from benchmarks.peers.pytorch import Transformers

    return Transformers(folder, _DTYPE, _THREADS)


def _plain_rates(folder: Path, prompt: list[int]) -> tuple[float, float]:
    return _plain(folder).rates(prompt, NEW_TOKENS)


def _plain_memory(folder: Path) -> int:
    _plain_rates(folder, list(range(PROMPT_TOKENS)))
    return psutil.Process().memory_info().rss  # on Linux, the recorded peak may be that of its parent
