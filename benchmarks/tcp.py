"""Ranks on this machine that talk as if they were on several: by TCP, on the loopback interface."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from exo_jupyter.agent.programs import mpi_program
from exo_jupyter.cluster.deployment import supervisor
from exo_jupyter.cluster.ranks.launchers import MPIRUN_VARIABLE
from exo_jupyter.protocol.transports import Place

_LAUNCHER = """#!{python}
import os, sys

arguments = sys.argv[1:]
arguments[arguments.index("self,sm")] = "self,tcp"
os.execv({mpirun!r}, [{mpirun!r}, "--mca", "btl_tcp_if_include", "127.0.0.0/8", *arguments])
"""


@contextmanager
def over_tcp() -> Iterator[None]:
    """Applies to the models that are loaded meanwhile, on the `mpi` and the `encrypted` transport."""

    def places(ranks: Sequence[object], wiring: object) -> tuple[Place, ...]:
        return tuple(Place(f"host {rank}", "127.0.0.1") for rank in range(len(ranks)))

    with tempfile.TemporaryDirectory() as scratch:
        launcher = Path(scratch, "mpirun")
        launcher.write_text(_LAUNCHER.format(python=sys.executable, mpirun=mpi_program("mpirun")))
        launcher.chmod(0o700)
        with (
            mock.patch.dict(os.environ, {MPIRUN_VARIABLE: str(launcher)}),
            mock.patch.object(supervisor, "places_of", places),
        ):
            yield
