"""Tokens a second and loading time, against stock mlx-lm. Rounds alternate, so that noise hits both alike."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

import exo_jupyter as exo
from benchmarks.figures import NEW_TOKENS, PLAIN, PROMPT_TOKENS, SMALL, Figure, random_tokens, rates_of

TARGETS = {1: {"decode": 7, "prefill": 15}, 2: {"decode": 5, "prefill": 10}}  # by ranks

_TIME_THE_MAGIC = f"""
import json, time
from IPython import InteractiveShell

shell = InteractiveShell.instance()
began = time.perf_counter()
shell.run_cell("%load_ext exo_jupyter\\n%exo load {SMALL} --ranks 2").raise_error()
print()
print(json.dumps({{"load_seconds": time.perf_counter() - began}}))
"""


def generation(rounds: int) -> Iterator[Figure]:
    ours: dict[int, list[dict[str, float]]] = {ranks: [] for ranks in TARGETS}
    stock = []
    for seed in range(rounds):
        prompt = random_tokens(PROMPT_TOKENS, seed)
        for ranks, runs in ours.items():
            with exo.load(SMALL, ranks=ranks) as model:
                runs.append(time_a_stream(model, prompt))
        stock.append(time_stock(SMALL, prompt))
    for ranks, targets in TARGETS.items():
        for phase, target in targets.items():
            rates = (median(run[phase] for run in runs) for runs in (ours[ranks], stock))
            name = f"{phase.capitalize()} on {ranks} rank{'s' * (ranks > 1)}, tokens/s, against mlx-lm"
            yield Figure(name, *rates, at_least=target)


def loading(rounds: int) -> Iterator[Figure]:
    exo.load(SMALL, ranks=2).unload()  # fills the caches of weights and kernels
    pairs = [
        (_measure("-c", _TIME_THE_MAGIC), _measure("-m", "benchmarks.stock", SMALL)) for _ in range(rounds)
    ]
    seconds = (median(run["load_seconds"] for run in runs) for runs in zip(*pairs, strict=True))
    yield Figure("Warm `%exo load` on 2 ranks, s, against mlx-lm's import and load", *seconds, at_most=2.5)


def time_stock(source: str, prompt: list[int], new: int = NEW_TOKENS) -> dict[str, float]:
    return _measure("-m", "benchmarks.stock", source, json.dumps(prompt), str(new))


def time_a_stream(model: exo.Model, prompt: list[int], new: int = NEW_TOKENS) -> dict[str, float]:
    began = time.perf_counter()
    times = arrivals(model.stream(prompt, max_tokens=new, **PLAIN))
    prefill, decode = rates_of(len(prompt), [began, *times])
    return {"prefill": prefill, "decode": decode}


def arrivals(stream: exo.Stream) -> list[float]:
    """When each token comes, by the caller's clock, so that every hop from the rank counts."""
    return [time.perf_counter() for chunk in stream for _ in chunk.tokens]


def _measure(*arguments: str) -> dict[str, float]:
    # Offline, so that mlx-lm's time holds no request to the Hub.
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return dict(json.loads(done.stdout.splitlines()[-1]))
