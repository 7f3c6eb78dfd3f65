"""What ranks and helper processes import where PyTorch is installed."""

import os
import subprocess
import sys

import pytest

# Each process that imports it leaves a file.
STAND_IN = "import os, pathlib; (pathlib.Path(__file__).parents[1] / f'imported-by-{os.getpid()}').touch()"
PROGRAM = """
import pathlib, sys
import pytest

import exo_jupyter as exo

def hook(x):
    import torch
    return x

with exo.load(sys.argv[1], ranks=1, engine="mlx") as model:
    for edits in ([], [exo.Hook(3, hook)]):
        model.generate("Hi", max_tokens=1, edits=edits)
        print(len(list(pathlib.Path(sys.argv[2]).glob("imported-by-*"))))
"""


@pytest.mark.real_survey
def test_no_process_of_a_load_imports_pytorch_until_a_hook_does(tmp_path, tiny_folder):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text(STAND_IN)
    (tmp_path / "torch-2.99.0.dist-info").mkdir()
    (tmp_path / "torch-2.99.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.99.0\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    importers = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, tiny_folder, tmp_path], env=os.environ | {"PYTHONPATH": path}
    )
    assert importers.split() == [b"0", b"1"]
