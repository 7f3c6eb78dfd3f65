"""lm-evaluation-harness through our route, against its own `hf` back end."""

import contextlib
from collections.abc import Iterator, Sequence

from benchmarks.figures import SMALL, Figure, Note, medians
from benchmarks.peers.folders import checkpoint
from benchmarks.peers.programs import THREADS
from benchmarks.peers.remote import PYTHON, Remote
from benchmarks.served import Served, served

TASKS = {
    "endings": "multiple choice of endings",
    "letters": "multiple choice of letters",
    "perplexity": "perplexity",
}
MOST_DIFFERENCE = 0.001  # of a logprob, for each token
_BATCH_SIZES = (1, 8, 32)  # of `hf`, whose best counts

Scores = Sequence[tuple[float, bool, int]]


@contextlib.contextmanager
def harness_on(server: Served, source: str, **options: object) -> Iterator[Remote]:
    key = server.run(
        f"exo.load({source!r}, name='scored', dtype='float32', **{options}); print(exo.api_key())"
    )
    try:
        with Remote("harness:Harness", checkpoint(source), THREADS, server.url, key, "scored") as harness:
            yield harness
    finally:
        server.run("exo.get('scored').unload()")


def difference(ours: Scores, theirs: Scores) -> float:
    """The largest among the requests, for each of its tokens."""
    return max(
        abs(mine[0] - logprob) / tokens for mine, (logprob, _, tokens) in zip(ours, theirs, strict=True)
    )


def against_hf(rounds: int) -> Iterator[Figure | Note]:
    if not PYTHON.exists():
        yield Note("lm-evaluation-harness is left out: `make peers` installs it")
        return
    with served() as server, harness_on(server, SMALL, ranks=1, threads=THREADS) as harness:

        def ours(task: str) -> tuple[float, Scores]:
            server.run("exo.get('scored').clear_prefixes()")  # and with them, the logprobs of the last round
            return harness.run(task)

        for task, words in TASKS.items():
            tried = {size: harness.run(task, size) for size in _BATCH_SIZES}
            best = min(tried, key=lambda size: tried[size][0])
            differs = difference(ours(task)[1], tried[best][1])
            seconds = medians([(ours(task)[0], harness.run(task, best)[0]) for _ in range(rounds)])
            yield Figure(f"The harness on {words}, s, against `hf` in batches of {best}", *seconds, at_most=1)
            yield Figure(
                "Its largest difference for a token, against the bound", differs, MOST_DIFFERENCE, at_most=1
            )
        yield Note(harness.version())
