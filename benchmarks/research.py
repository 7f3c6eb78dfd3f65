"""Research at scale: harvesting activations, patching in batches, and an edit in every layer."""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import exo_jupyter as exo
from benchmarks.figures import GPT2, PLAIN, PROMPT_TOKENS, SMALL, Figure, Note, medians, random_tokens
from benchmarks.inside import decode_rate
from benchmarks.peers.folders import checkpoint
from benchmarks.peers.programs import THREADS
from benchmarks.peers.remote import PYTHON, Remote

_NAMES = "When {} and John went to the store, John gave a drink to"
_TEXTS = 12  # in each timed harvest
_FEW_TEXTS, _SHORT_TEXT = 300, 64  # for memory: several times as many as are in flight; tokens
_MOST_DIFFERENCE = 0.002  # between the two programs' logits


def research(rounds: int) -> Iterator[Figure | Note]:
    with exo.load(SMALL, ranks=1) as model:
        prefill, last, middle = _harvest_rates(model, rounds)
        name = "Harvesting {} on 1 rank, tokens/s, against prefill"
        yield Figure(name.format("the last layer"), last, prefill, at_least=0.9)
        yield Figure(name.format("layer 15 of 30"), middle, prefill, at_least=1.7)
        name = 'Decode with `Project("all")`{}, ms a token, against none'
        yield Figure(name.format(""), *_projection(model, rounds), at_most=1.15)
    with exo.load(SMALL, ranks=1, bits=4) as model:
        yield Figure(name.format(" at 4 bits"), *_projection(model, rounds), at_most=1.15)
    with exo.load(SMALL, ranks=2) as model:
        prefill, last, middle = _harvest_rates(model, rounds)
        yield Figure("Harvesting the last layer on 2 ranks, tokens/s, against their prefill", last, prefill)
        yield Figure("Harvesting layer 15 of 30 on 2 ranks, tokens/s, against their prefill", middle, prefill)
    yield from _memory()
    yield from _patching(rounds)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _harvest_rates(model: exo.Model, rounds: int) -> list[float]:
    """Tokens a second on the same texts: prefilling them, and harvesting the last and a middle layer."""
    texts = [random_tokens(PROMPT_TOKENS, seed) for seed in range(_TEXTS)]

    def harvest(layer: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            model.harvest(texts, layers=[layer], to=folder, progress=False)

    prefill = partial(model.map, max_tokens=1, progress=False, **PLAIN)
    prefill(texts[:4])  # so that the scheduler knows how large a chunk may be
    works = partial(prefill, texts), partial(harvest, -1), partial(harvest, 15)
    return medians([[_TEXTS * PROMPT_TOKENS / _seconds(work) for work in works] for _ in range(rounds)])


def _projection(model: exo.Model, rounds: int) -> list[float]:
    """Milliseconds a token, with a direction removed in every layer and without."""
    edits = [exo.Project("all", np.random.default_rng(0).normal(size=model.hidden_size))]
    runs = ((decode_rate(model, edits=edits), decode_rate(model)) for _ in range(3 * rounds))
    return medians([[1000 / rate for rate in run] for run in runs])


def _memory() -> Iterator[Figure]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        few, many = fresh.submit(_peaks).result()
    name = f"Peak memory of {{}}, MB: harvesting {10 * _FEW_TEXTS:,} texts, against {_FEW_TEXTS}"
    for whose, *peaks in zip(("the kernel with its Manager", "the rank"), many, few, strict=True):
        yield Figure(name.format(whose), *peaks, at_most=1.15)


def _peaks() -> list[tuple[float, float]]:
    """This process's and the rank's, in MB, after few texts and after ten times as many.

    The first layer comes back fastest, and so is the hardest test of whether anything piles up.
    """
    peaks = []
    with exo.load(SMALL, ranks=1) as model:
        for count in _FEW_TEXTS, 10 * _FEW_TEXTS:
            texts = (random_tokens(_SHORT_TEXT, seed) for seed in range(count))
            with tempfile.TemporaryDirectory() as folder:
                model.harvest(texts, layers=[0], to=folder, progress=False)
            time.sleep(1.5)  # for the next heartbeat
            own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
                1 if sys.platform == "darwin" else 1024
            )
            peaks.append((own / 1e6, model.ranks[0].peak_memory / 1e6))
    return peaks


def _patching(rounds: int) -> Iterator[Figure | Note]:
    if not PYTHON.exists():
        yield Note("TransformerLens is left out: `make peers` installs it")
        return
    with (
        exo.load(GPT2, ranks=1, threads=THREADS, dtype="float32") as model,
        Remote("transformer_lens:TransformerLens", checkpoint(GPT2), THREADS) as peer,
    ):
        task = list(map(model.tokenize, (_NAMES.format("Mary"), _NAMES.format("Anna"), " Mary Anna")))
        ours, theirs = partial(_patch_every_head, model, *task), partial(peer.patch_every_head, *task)
        if (difference := np.abs(ours() - theirs()).max()) > _MOST_DIFFERENCE:
            raise RuntimeError(f"Patching differs from TransformerLens' by {difference:.2g}.")
        rates = medians([(144 / _seconds(ours), 144 / _seconds(theirs)) for _ in range(rounds)])
        yield Figure(
            "Patching GPT-2's 144 heads, heads/s, against a loop in TransformerLens", *rates, at_least=2
        )
        yield Note(f"{peer.version()} gives the same logit differences, within {difference:.1g}")


def _patch_every_head(
    model: exo.Model, clean: list[int], corrupted: list[int], answers: list[int]
) -> np.ndarray:
    """[layers, heads]: the first answer's logit less the second's, with that head from the clean run."""
    heads = model.trace(clean, capture=["heads"], logits=False).heads
    edits = [[exo.Patch(layer, heads[layer], heads=head)] for layer, head in np.ndindex(12, 12)]
    traces = model.map_trace([corrupted] * 144, capture=[], positions=[-1], edits=edits, progress=False)
    right, wrong = np.array([trace.logits[0, answers] for trace in traces]).T
    return (right - wrong).reshape(12, 12)
