"""The conformance suite fails for engines that are wrong."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.broken import CAUGHT_BY

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """Each engine's failures, by their kinds. It runs only the test that is to find its fault."""
    folder = tmp_path_factory.mktemp("broken")
    (metadata := folder / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    points = [f"{name} = tests.engines.broken:{name}.declaration" for name in CAUGHT_BY]
    (metadata / "entry_points.txt").write_text("\n".join(["[exo_jupyter.engines]", *points]))
    suites = [f"Test_{name} = suite_for({name!r})" for name in CAUGHT_BY]
    (folder / "test_it.py").write_text("\n".join(["from exo_jupyter.conformance import suite_for", *suites]))
    parts = [f"test_it.py::Test_{name}::{part}" for name, (part, _) in CAUGHT_BY.items()]
    tests = " or ".join(f"Test_{name} and {words}" for name, (_, words) in CAUGHT_BY.items())
    path = [str(folder), str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--tb=no", "-rfE", *parts, "-k", f"({tests}) and not windowed"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path), "COLUMNS": "400"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout + done.stderr
    found = re.findall(r"^\w+ test_it.py::Test_(\w+)::.*? - ([\w.]+)", done.stdout, re.MULTILINE)
    return {name: {kind.rpartition(".")[2] for each, kind in found if each == name} for name in CAUGHT_BY}


@pytest.mark.parametrize("name", CAUGHT_BY)
def test_a_fault_is_found_by_a_check_and_not_by_a_crash(failures, name):
    assert failures[name]
    assert failures[name] <= {"assert", "AssertionError", "Failed", "Unsupported"}
