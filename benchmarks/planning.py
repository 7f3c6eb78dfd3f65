"""How well plans predict, and how quickly a large one is made."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import exo_jupyter as exo
from benchmarks import deepseek
from benchmarks.figures import GRANITE_MOE, LARGE, MEDIUM, NAMES, OLMO, Figure, size_of
from exo_jupyter.config.load_options import load_options
from exo_jupyter.engines.survey import survey
from exo_jupyter.planning.planner import LoadPlan, make_plan
from exo_jupyter.planning.slots import arrange
from exo_jupyter.protocol.files import own_cache
from exo_jupyter.protocol.model_spec import ModelFacts, Survey
from exo_jupyter.protocol.surveys import Surveyed

_CONTEXT = 1024
_CASES = [  # the model, its ranks, and its other options
    (MEDIUM, 1, {}),
    (MEDIUM, 2, {}),
    (MEDIUM, 1, {"dtype": "bfloat16"}),
    (MEDIUM, 1, {"bits": 8}),
    (MEDIUM, 1, {"bits": 4}),
    (LARGE, 1, {}),
    (LARGE, 2, {}),
    (GRANITE_MOE, 1, {"dtype": "bfloat16"}),
    (GRANITE_MOE, 1, {"bits": 4}),
    (OLMO, 1, {"dtype": "bfloat16"}),
]


def predictions(rounds: int, sources: Sequence[str] = tuple(NAMES)) -> Iterator[Figure]:
    for source, ranks, others in (case for case in _CASES if case[0] in sources):
        options = {"ranks": ranks, "context": _CONTEXT, **others}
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
        name = f"{size_of(source)} on {ranks} rank{'s' * (ranks > 1)}"
        name += "".join(f", `{option}={value}`" for option, value in others.items())
        planned, peak = max(peaks, key=lambda pair: (pair[0] < pair[1], abs(pair[0] / pair[1] - 1)))
        yield Figure(f"Planned memory, {name}, MB, against the peak", planned / 1e6, peak / 1e6, 1, 1.15)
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
    return survey(Survey(str(folder), str(folder / "headers"), orders=(("mlx",),))).facts(["mlx"])


def plan_on_many_hosts(facts: ModelFacts, **given: object) -> LoadPlan:
    options, speeds = load_options({"source": "lab/large", **given}), deepseek.hosts()
    slots = arrange(options, list(speeds), Surveyed({"mlx": facts})).slots
    return make_plan(facts, [replace(slot, speed=speeds[slot.machine]) for slot in slots], options)
