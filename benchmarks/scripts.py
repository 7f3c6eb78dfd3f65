"""How soon a script has its model, when `exo-jupyter serve` holds it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.figures import SMALL, Figure

_SCRIPT = f"import exo_jupyter as exo; exo.connect(); exo.load({SMALL!r}); print(flush=True)"


def second_run(rounds: int) -> Iterator[Figure]:
    command = [sys.executable, "-m", "exo_jupyter.commands.cli", "serve", "--port", "0"]
    with tempfile.TemporaryDirectory() as config:
        # As for an installed package, the first run leaves its modules compiled.
        environment = os.environ | {"XDG_CONFIG_HOME": config, "PYTHONDONTWRITEBYTECODE": ""}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
            try:
                server.stdout.readline()
                first, *later = (_seconds_to_model(environment) for _ in range(1 + rounds))
            finally:
                server.terminate()
    name = "A script's second run, from its start to its model, s, against"
    yield Figure(f"{name} 1", median(later), 1, at_most=1)
    yield Figure(f"{name} its first", median(later), first)


def _seconds_to_model(environment: dict[str, str]) -> float:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", _SCRIPT], env=environment, stdout=subprocess.PIPE) as script:
        if not script.stdout.readline():
            sys.exit("The script got no model.")
        return time.perf_counter() - began
