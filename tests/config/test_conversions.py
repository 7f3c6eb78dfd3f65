"""The commands that a refusal prints, run as they stand. They need PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.support import loras

pytestmark = pytest.mark.exhaustive

TOKENS = [1, 5, 9, 33]


def follow_the_remedy(folder):
    with pytest.raises(exo.LoadError) as refusal:
        exo.plan(folder)
    commands = [line for line in str(refusal.value).splitlines()[1:] if "pip install" not in line]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["sh", "-c", "\n".join(commands)], cwd=folder.parent, env=os.environ | {"PATH": path}, check=True
    )


def assert_gives_logits_of(folder, wanted):
    with exo.load(folder, dtype="float32") as model:
        np.testing.assert_allclose(model.logits(TOKENS), Plain(wanted).extend(TOKENS), atol=1e-4)


def test_a_pickle_is_saved_again(tmp_path, tiny_folder):
    folder = checkpoints.write_random(tmp_path / "my model")
    program = "import torch, safetensors.torch as s; "
    program += "torch.save(s.load_file('model.safetensors'), 'pytorch_model.bin')"
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
    (folder / "model.safetensors").unlink()
    follow_the_remedy(folder)
    assert_gives_logits_of(folder, tiny_folder)


def test_a_pickled_adapter_is_saved_again(tmp_path, tiny_folder):
    folder = loras.write_peft(tmp_path / "my lora", tiny_folder, seed=1)
    wanted = loras.merged(tmp_path / "wanted", tiny_folder, seed=1)
    program = "import torch, safetensors.torch as s; "
    program += "torch.save(s.load_file('adapter_model.safetensors'), 'adapter_model.bin')"
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
    (folder / "adapter_model.safetensors").unlink()
    follow_the_remedy(folder)
    assert_gives_logits_of(folder, wanted)
