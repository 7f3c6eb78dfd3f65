"""Every site, edit, weight, gradient and attribution against PyTorch, on each engine and split."""

from functools import lru_cache

import pytest

import exo_jupyter as exo
from tests.references import tiny
from tests.references.experiments import TOLERANCE, check, check_lacking_sites, error, named
from tests.support.engines import needs_cpu
from tests.test_accuracy import GPT2, SMOL

pytestmark = [pytest.mark.exhaustive, pytest.mark.ranks_in_threads, pytest.mark.timeout(600)]

SOURCES = [*tiny.VARIANTS, GPT2, SMOL]
SPLITS = [("pipeline", 1), ("pipeline", 2), ("pipeline", 3), ("tensor", 2), ("tensor", 3)]
SLICED_ON_MLX = ("mistral-alternating", "gemma2", "qwen3-moe", SMOL)


def layouts():
    for source in SOURCES:
        for strategy, ranks in SPLITS:
            yield pytest.param(source, "cpu", strategy, ranks, marks=needs_cpu)
            if strategy == "pipeline":
                yield source, "mlx", strategy, ranks
                yield source, "torch", strategy, ranks
            elif source in SLICED_ON_MLX:
                yield pytest.param(source, "mlx", strategy, ranks, marks=pytest.mark.ranks_in_processes)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A function from a source to what can be loaded, and its reference. It keeps one model at a time."""
    from tests.references.hooked import Live, tokens_for  # only a run of these tests needs PyTorch

    @lru_cache(1)
    def prepare(source):
        if source not in tiny.VARIANTS:
            return source, Live(source, tokens_for(source))
        folder = tiny.write(tmp_path_factory.mktemp("live"), source)
        return folder, Live(folder, tiny.TOKENS)

    return prepare


@pytest.mark.parametrize(("source", "engine", "strategy", "ranks"), list(layouts()))
def test_the_inside_equals_pytorchs(prepared, record_property, source, engine, strategy, ranks):
    location, reference = prepared(source)
    names = named(reference, "sites", "lens", "cache", "attribution", "vocabulary", "weights")
    edits, gradients = named(reference, "edit"), named(reference, "gradient")
    through = named(reference, "gradient-through")
    # Where a pass is slow, the splits take turns.
    turn = SPLITS.index((strategy, ranks))
    if source not in tiny.VARIANTS:
        edits, through = edits[turn :: 1 if engine == "cpu" else 3], through[turn::16]
    for name in edits:  # or an edit that did nothing would pass
        assert error(reference[name]["logprobs"], reference["sites"]["logprobs"]) > 2 * TOLERANCE, name

    with exo.load(location, engine=engine, strategy=strategy, ranks=ranks, dtype="float32") as model:
        check_lacking_sites(model, reference.facts)
        errors = check(model, reference, names + edits + (gradients + through) * (engine != "cpu"))
    record_property("errors", errors)
