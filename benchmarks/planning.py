"""How well plans predict, and how quickly a large one is made."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import exo_jupyter as exo
from benchmarks import deepseek
from benchmarks.figures import LARGE, MEDIUM, Figure
from exo_jupyter.config.load_options import load_options
from exo_jupyter.engines.survey import survey
from exo_jupyter.planning.planner import LoadPlan, make_plan
from exo_jupyter.planning.slots import arrange
from exo_jupyter.protocol.files import own_cache
from exo_jupyter.protocol.model_spec import ModelFacts, Survey

_CONTEXT = 1024
_CASES = [(MEDIUM, 1, None), (MEDIUM, 2, None), (MEDIUM, 1, 4), (LARGE, 1, None), (LARGE, 2, None)]


def predictions(rounds: int) -> Iterator[Figure]:
    for source, ranks, bits in _CASES:
        options = {"ranks": ranks, "bits": bits, "context": _CONTEXT}
        expected, measured = [], []
        with exo.load(source, **options) as model:
            for _ in range(rounds):
                for record in own_cache().glob("speeds/*"):  # a measurement from this run, not from yesterday
                    record.unlink()
                expected.append((plan := exo.plan(source, **options)).tokens_per_second)
                measured.append(
                    model.generate(
                        "Once", max_tokens=32, ignore_eos=True, speculate=False
                    ).stats.generation_tps
                )
            model.generate(list(range(100, 100 + _CONTEXT - 8)), ignore_eos=True)
            time.sleep(1)  # for the next heartbeat
            peaks = [
                (planned.memory, rank.peak_memory)
                for planned, rank in zip(plan.ranks, model.ranks, strict=True)
            ]
        size = source.split("-")[1] + (f" at {bits} bits" if bits else "")
        name = f"{size} on {ranks} rank{'s' * (ranks > 1)}"
        planned, peak = max(peaks, key=lambda pair: abs(pair[0] / pair[1] - 1))
        yield Figure(f"Planned memory, {name}, MB, against the peak", planned / 1e6, peak / 1e6, 0.85, 1.15)
        yield Figure(
            f"Planned tokens/s, {name}, against measured", median(expected), median(measured), 0.7, 1.3
        )


def scale(rounds: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        deepseek.write_outline(Path(folder))
        survey_outline(Path(folder))  # imports mlx-lm
        seconds = []
        for _ in range(rounds):
            began = time.perf_counter()
            facts = survey_outline(Path(folder))
            surveyed = time.perf_counter()
            plan_on_many_hosts(facts)
            seconds.append((time.perf_counter() - surveyed, time.perf_counter() - began))
    placing, whole = (1000 * median(each) for each in zip(*seconds, strict=True))
    yield Figure("378 GB on 64 hosts, from headers to plan, ms, against 1,000", whole, 1000, at_most=1)
    yield Figure("The placement alone, ms, against 1,000", placing, 1000, at_most=1)


def survey_outline(folder: Path) -> ModelFacts:
    return survey(Survey(str(folder), str(folder / "headers"), "auto", False, wants_mlx=True))


def plan_on_many_hosts(facts: ModelFacts, **given: object) -> LoadPlan:
    options, speeds = load_options({"source": "lab/large", **given}), deepseek.hosts()
    slots, _ = arrange(options, list(speeds), facts)
    return make_plan(facts, [replace(slot, speed=speeds[slot.machine]) for slot in slots], options)
