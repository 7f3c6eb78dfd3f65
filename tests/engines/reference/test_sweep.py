"""Every model type on each engine that runs it, and each of its settings. It needs PyTorch."""

import os
import subprocess
import sys

import pytest

from tests.engines.reference import stored

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1800)]

MODEL_TYPES = list(stored.verdicts())


@pytest.mark.parametrize(("engine", "module"), [("mlx", "shared"), ("torch", "causal")])
def test_the_recorded_types_are_all_that_the_libraries_have(engine, module):
    program = f"from tests.engines.reference.configs.{module} import MODEL_TYPES; print(*MODEL_TYPES)"
    found = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert found == list(stored.verdicts(engine))


def sweep(*arguments):
    """In a process of its own: in this one, the engines may have hidden PyTorch from transformers."""
    command = [sys.executable, "-m", "tests.engines.reference", *arguments]
    run = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    )
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]


@pytest.mark.parametrize("check", ["--ranks", "--storings", "--vary="])
@pytest.mark.parametrize("part", range(8))
def test_it_gives_transformers_logits_or_is_refused(check, part):
    sweep(check, *MODEL_TYPES[part::8])


@pytest.mark.parametrize("part", range(8))
def test_on_torch_it_gives_transformers_logits_or_is_refused(part):
    sweep("--torch", *list(stored.verdicts("torch"))[part::8])


@pytest.mark.parametrize("model_type", ["bloom", "falcon", "gpt_neo", "llama", "mpt", "opt"])
def test_on_torch_each_setting_is_followed_or_refused(model_type):
    sweep("--torch", "--vary=", model_type)


@pytest.mark.parametrize("part", [*range(4), "settings", "real"])
def test_adapters_give_pefts_logits_or_are_refused(part):
    right = [name for name, verdict in stored.verdicts().items() if verdict.outcome == "right"]
    names = [part] if isinstance(part, str) else right[part::4]
    command = [sys.executable, "-m", "tests.engines.reference.adapters", *names]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]


def test_the_sites_of_the_mlx_engine_hold_transformers_activations():
    right = [name for name, verdict in stored.verdicts().items() if verdict.outcome == "right"]
    command = [sys.executable, "-m", "tests.engines.reference.sites", *right]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
