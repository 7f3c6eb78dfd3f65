"""What a map's check of its prompts and its checkpoint cost, where each prompt is short and cheap to run."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress

import exo_jupyter as exo
from benchmarks.figures import SMALL, Figure, medians


def costs(rounds: int) -> Iterator[Figure]:
    with exo.load(SMALL) as model, tempfile.TemporaryDirectory() as folder:
        runs = [
            (
                _milliseconds(model, 20_000, only_check=True),
                _milliseconds(model, 128, checkpoint=f"{folder}/{number}.jsonl"),
                _milliseconds(model, 128),
            )
            for number in range(rounds)
        ]
    checking, kept, plain = medians(runs)
    yield Figure("Checking a `map`'s prompt, ms, against running it", checking, plain, at_most=0.03)
    yield Figure("A `map`'s prompt with a checkpoint, ms, against none", kept, plain, at_most=1.05)


def _milliseconds(
    model: exo.Model, count: int, *, only_check: bool = False, checkpoint: str | None = None
) -> float:
    """For each prompt. An empty one at the end stops a map after its check."""
    prompts = [[{"role": "user", "content": f"What is {n} plus {n}?"}] for n in range(count)]
    model.clear_prefixes()
    began = time.perf_counter()
    with suppress(exo.RequestError) if only_check else nullcontext():
        model.map([*prompts, *[""] * only_check], max_tokens=4, checkpoint=checkpoint, progress=False)
    return 1000 * (time.perf_counter() - began) / count
