"""The commands that a refusal prints, run as they stand. One needs PyTorch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import exo_jupyter as exo
from tests.support import checkpoints
from tests.support.plain import Plain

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
    with exo.load(folder) as model:
        np.testing.assert_allclose(model.logits(TOKENS), Plain(wanted).extend(TOKENS), atol=1e-4)


def test_a_pickle_is_saved_again(tmp_path, tiny_folder):
    folder = checkpoints.write_random(tmp_path / "my model")
    program = "import torch, safetensors.torch as s; "
    program += "torch.save(s.load_file('model.safetensors'), 'pytorch_model.bin')"
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
    (folder / "model.safetensors").unlink()
    follow_the_remedy(folder)
    assert_gives_logits_of(folder, tiny_folder)


def test_an_adapter_of_mlx_lm_is_fused(tmp_path):
    config, weights = checkpoints.llama()
    folder, matrix = checkpoints.write(tmp_path / "tuned", config, weights), "model.layers.3.self_attn.q_proj"
    down, up = (np.random.default_rng(0).normal(0, 0.2, shape).astype("f") for shape in [(64, 2), (2, 64)])
    save_file({f"{matrix}.lora_a": down, f"{matrix}.lora_b": up}, folder / "adapters.safetensors")
    lora = {"rank": 2, "scale": 2.0, "dropout": 0.0, "keys": ["self_attn.q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": lora}))
    follow_the_remedy(folder)
    weights[f"{matrix}.weight"] += 2 * (down @ up).T
    assert_gives_logits_of(tmp_path / "merged", checkpoints.write(tmp_path / "wanted", config, weights))
