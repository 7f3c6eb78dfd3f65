"""What a tensor split gains for one request, and what its ranks take when idle."""

import time
from collections.abc import Iterator

import psutil

import exo_jupyter as exo
from benchmarks.figures import LARGE, SMALL, Figure, medians, random_tokens, size_of
from benchmarks.speed import time_a_stream
from benchmarks.tcp import over_tcp

_IDLE_SECONDS = 10


def one_request(rounds: int) -> Iterator[Figure]:
    prompt = random_tokens(256)
    for source in (SMALL, LARGE):
        with over_tcp():
            far = exo.load(source, strategy="tensor", ranks=2, threads=1, name="far", transport="mpi")
        with (
            far,
            exo.load(source, strategy="tensor", ranks=2, threads=1) as two,
            exo.load(source, threads=1, name="one") as one,
        ):
            runs = [[time_a_stream(model, prompt) for model in (two, far, one)] for _ in range(rounds)]
            idle = idle_percent(two, far) if source == SMALL else None
        for phase in ("decode", "prefill"):
            *pairs, alone = medians([[rates[phase] for rates in run] for run in runs])
            for ranks, rate in zip(("2 ranks", "2 ranks over TCP"), pairs, strict=True):
                name = f"{phase.capitalize()}, {size_of(source)}, tokens/s: a tensor split on {ranks}"
                yield Figure(f"{name} against 1", rate, alone, at_least=1.3)
        if idle is not None:
            yield Figure(
                "The busiest idle rank of a tensor split, % of a core, against 2", idle, 2, at_most=1
            )


def idle_percent(*models: exo.Model) -> float:
    processes = [psutil.Process(rank.pid) for model in models for rank in model.ranks]
    time.sleep(1)  # a rank polls less often the longer it has waited
    for process in processes:
        process.cpu_percent()
    time.sleep(_IDLE_SECONDS)
    return max(process.cpu_percent() for process in processes)
