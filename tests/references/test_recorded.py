"""Tiny models with experts and windows against the recorded sample. `test_accuracy.py` has the real ones."""

import numpy as np
import pytest

import exo_jupyter as exo
from tests.references import tiny
from tests.references.experiments import TOLERANCE, Recorded, check, check_lacking_sites, error, sketch
from tests.support.engines import needs, needs_cpu


@pytest.mark.slow
@pytest.mark.ranks_in_threads
@pytest.mark.parametrize(
    ("variant", "engine"),
    [
        *((variant, "mlx") for variant in tiny.RECORDED),
        *(pytest.param(variant, "cpu", marks=needs_cpu) for variant in tiny.RECORDED),
        pytest.param("qwen3-moe", "torch", marks=needs("torch")),  # test_live.py has the others
    ],
)
def test_the_inside_equals_pytorchs(tmp_path, variant, engine):
    reference = Recorded(variant)
    names = [name for name in reference.names if engine != "cpu" or not name.startswith("gradient")]
    with exo.load(tiny.write(tmp_path, variant), engine=engine, ranks=2, dtype="float32") as model:
        check_lacking_sites(model, reference.facts)
        check(model, reference, names)


@pytest.mark.parametrize("reduce", [np.asarray, sketch])
@pytest.mark.parametrize("wrong", [5.0, np.nan, -np.inf])
def test_one_wrong_value_shows_beside_a_huge_first_token(reduce, wrong):
    theirs = np.random.default_rng(0).normal(size=(10, 12, 64)).astype(np.float32)
    theirs[0] *= 1e5
    ours = theirs.copy()
    assert error(reduce(ours), reduce(theirs)) == 0
    ours[7, 3, 11] = wrong
    assert not error(reduce(ours), reduce(theirs)) <= TOLERANCE
