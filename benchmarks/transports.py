"""What encryption costs between two ranks, against Open MPI over TCP."""

from collections.abc import Iterator

import exo_jupyter as exo
from benchmarks.figures import LARGE, SMALL, Figure, medians, random_tokens, size_of
from benchmarks.speed import time_a_stream
from benchmarks.tcp import over_tcp
from benchmarks.tensor import idle_percent

_TARGETS = {("pipeline", "prefill"): 0.95, ("pipeline", "decode"): 0.95, ("tensor", "decode"): 0.85}


def encrypted(rounds: int) -> Iterator[Figure]:
    prompt = random_tokens(256)
    for source in (SMALL, LARGE):
        for strategy, split in (("pipeline", "a pipeline"), ("tensor", "a tensor split")):
            with over_tcp():
                ours, theirs = (
                    exo.load(source, strategy=strategy, ranks=2, threads=1, transport=name, name=name)
                    for name in ("encrypted", "mpi")
                )
            with ours, theirs:
                turns = range(rounds * (3 if source == SMALL else 1))  # short runs are the noisiest
                runs = [[time_a_stream(model, prompt) for model in (ours, theirs)] for _ in turns]
                idle = idle_percent(ours) if source == SMALL else None
            for phase in ("decode", "prefill"):
                name = f"{phase.capitalize()}, {size_of(source)}, {split}, tokens/s: encrypted against MPI"
                rates = medians([[rates[phase] for rates in run] for run in runs])
                yield Figure(name, *rates, at_least=_TARGETS.get((strategy, phase), 0) * (source == LARGE))
            if idle is not None:
                name = f"The busiest idle rank of {split}, encrypted, % of a core, against 2"
                yield Figure(name, idle, 2, at_most=1)
