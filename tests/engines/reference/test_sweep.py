"""Every model type that transformers shares with mlx-lm, and each of its settings. It needs PyTorch."""

import os
import subprocess
import sys

import pytest

from tests.engines.reference.configs import MODEL_TYPES

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("check", ["--ranks", "--storings", "--vary="])
@pytest.mark.parametrize("part", range(8))
def test_it_gives_transformers_logits_or_is_refused(check, part):
    """In a process of its own: in this one, the engines may have hidden PyTorch from transformers."""
    command = [sys.executable, "-m", "tests.engines.reference", check, *MODEL_TYPES[part::8]]
    run = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    )
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
