import os
import sys
from pathlib import Path

import pytest

from tests.support.lab import Lab, missing_requirement
from tests.support.lab.slurm import Slurm, missing_programs


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.slow)


def _do_without(reason):
    if os.environ.get("CI") and sys.platform == "linux":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    if reason := missing_requirement():
        _do_without(reason)
    with Lab(private=[tmp_path_factory.getbasetemp()], unmeasured=["desk", "studio", "attic"]) as lab:
        yield lab


@pytest.fixture(scope="module")
def slurm(lab):
    if reason := missing_programs():
        _do_without(reason)
    with Slurm(lab) as slurm:
        yield slurm


@pytest.fixture(autouse=True)
def _repaired_lab(request):
    """A test that fails half-way through a fault must not fail the next."""
    lab = request.getfixturevalue("lab") if "lab" in request.fixturenames else None
    yield
    if lab:
        lab.repair()
