"""The default load of a user who is not root, whose private network needs a user namespace too."""

import subprocess
import sys
from pathlib import Path

import pytest

from exo_jupyter.conformance import checkpoints
from tests.support.lab.disks import CHECKOUT, Mount
from tests.support.lab.namespaces import Namespaces

_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
_PROGRAM = """
import os, sys, psutil
import exo_jupyter as exo

with exo.load(sys.argv[1], ranks=2, engine="mlx") as model:
    rank = model.ranks[0].pid
    apart = os.readlink(f"/proc/{rank}/ns/net") != os.readlink("/proc/self/ns/net")
    print(model.transport, apart, psutil.Process(rank).uids().real, model.logits([1, 2, 3]).shape)
"""


@pytest.mark.usefixtures("lab")  # for its requirements
def test_mpi_runs_confined_as_that_user(tmp_path):
    folder = checkpoints.write_random(tmp_path / "tiny")
    for file in folder.iterdir():
        file.chmod(0o644)
    # Root's home and pytest's folder let nobody else in, so only what is needed from them is shown.
    shown = {Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), CHECKOUT}
    mounts = [Mount(Path.home()), Mount("/tmp"), *(Mount(each, each) for each in sorted(shown))]
    machine = Namespaces("laptop", [*mounts, Mount("/tmp/tiny", folder)])
    try:
        if subprocess.run(machine.command(*_NOBODY, "unshare", "-Urn", "true")).returncode:
            expected = "encrypted False"  # this system forbids it
        else:
            expected = "mpi True"
        environment = ("env", "HOME=/tmp", "MLX_DISABLE_COMPILE=1")
        said = machine.configure(*_NOBODY, *environment, sys.executable, "-c", _PROGRAM, "/tmp/tiny")
    finally:
        machine.close()
    assert said == f"{expected} 65534 (3, 320)\n"
