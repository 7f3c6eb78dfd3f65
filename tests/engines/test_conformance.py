"""Our own engines go through the suite as any other does."""

from dataclasses import replace

import pytest

from exo_jupyter.conformance import suite_for
from exo_jupyter.conformance.driver import pipeline
from exo_jupyter.conformance.models import LAYERS
from exo_jupyter.conformance.parts import assembly
from exo_jupyter.conformance.recorder import POINTS
from exo_jupyter.plugins.declaration import CAPABILITIES
from exo_jupyter.plugins.registry import declaration_of, find_plugin
from tests.support.engines import ENGINES, needs


def suite(name, *peers):
    return needs(name)(suite_for(name, peers=[peer for peer in peers if not find_plugin(peer).lack()]))


TestCpu = suite("cpu")
TestMlx = suite("mlx", "cpu")
TestTorch = pytest.mark.slow(suite("torch", "cpu", "mlx"))
TestTinygrad = pytest.mark.slow(suite("tinygrad", "cpu"))

# These start processes, and tests/rank/distributed/tensor_parallel covers the same ground over MPI.
for each in (TestCpu, TestMlx):
    pytest.mark.exhaustive(each.TestTensorParallel)
# For each changed checkpoint, one takes a dry run and the other compiles kernels.
for each in (TestTorch.TestSurvey, TestTinygrad.TestSurvey, TestTinygrad.TestHistories):
    pytest.mark.exhaustive(each)


def more_histories(name):
    class TestMore(suite_for(name).TestHistories):
        examples, seed = 40, 100

    return pytest.mark.exhaustive(needs(name)(TestMore))


TestMoreOnCpu, TestMoreOnMlx, TestMoreOnTorch = map(more_histories, ["cpu", "mlx", "torch"])


@pytest.mark.parametrize("name", [*ENGINES, pytest.param("torch", marks=[pytest.mark.slow, needs("torch")])])
@pytest.mark.parametrize("kind", ["full", "windowed"])
@pytest.mark.parametrize("cache_bits", [None, 16, 8])
def test_they_do_not_pass_by_declining(name, kind, cache_bits, folders):
    try:
        model = pipeline(name, folders[kind], cache_bits)
    except pytest.skip.Exception as skip:
        pytest.fail(skip.msg)
    assert (model.survey.structure.plain_cuts, model.points) == ((1, 2, 3), POINTS)
    assert [model.owner(layer).describe(layer).unable for layer in LAYERS] == [{}] * 4


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_a_capability_brings_its_own_part_and_no_test_that_needs_another(capability, monkeypatch):
    declared = replace(declaration_of("mlx"), capabilities=(capability,), quantises=False)
    monkeypatch.setattr(assembly, "declaration_of", lambda name: declared)
    parts = {name: part for name, part in vars(suite_for("mine")).items() if name.startswith("Test")}
    assert set(parts) == {
        "TestSurvey",
        "TestCore",
        "TestHistories",
        f"Test{capability.title().replace('_', '')}",
    }
    tests = [getattr(part, name) for part in parts.values() for name in dir(part) if name.startswith("test")]
    assert {each for test in tests for each in getattr(test, "needs", ())} <= {capability}
