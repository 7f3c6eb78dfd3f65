"""How soon a script has its model, when `exo-jupyter serve` holds it."""

import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.figures import SMALL, Figure
from benchmarks.served import served

_SCRIPT = f"import exo_jupyter as exo; exo.connect(); exo.load({SMALL!r}); print(flush=True)"


def second_run(rounds: int) -> Iterator[Figure]:
    with served() as server:
        first, *later = (_seconds_to_model(server.environment) for _ in range(1 + rounds))
    name = "A script's second run, from its start to its model, s, against"
    yield Figure(f"{name} 1", median(later), 1, at_most=1)
    yield Figure(f"{name} its first", median(later), first)


def _seconds_to_model(environment: dict[str, str]) -> float:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", _SCRIPT], env=environment, stdout=subprocess.PIPE) as script:
        if not script.stdout.readline():
            sys.exit("The script got no model.")
        return time.perf_counter() - began
