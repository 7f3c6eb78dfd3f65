"""Starts MPI on this host, alone and with no port, to see that it works."""

import shutil
import subprocess
import sys

from exo_jupyter.agent.programs import mpi_program, prepare_ranks
from exo_jupyter.agent.scratch import private_directory
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.messages.agent import MpiWorks

_SECONDS = 20
_PROGRAM = "from mpi4py import MPI; MPI.COMM_WORLD.Barrier(); print(MPI.Get_library_version().split(',')[0])"
_NO_PORTS = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self"}


def try_mpi() -> MpiWorks:
    scratch = private_directory()
    try:
        environment = prepare_ranks(scratch, b"", 1) | _NO_PORTS
        for name in ("mpirun", "prted"):  # to start either for real would open ports on every interface
            _run(name, [mpi_program(name), "--version"], environment)
        return MpiWorks(_run("mpi4py", [sys.executable, "-P", "-c", _PROGRAM], environment))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _run(name: str, command: list[str], environment: dict[str, str]) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise LoadError(f"{name} did not start within {_SECONDS} s") from None
    except OSError as error:
        raise LoadError(f"{name} cannot be run ({error.strerror})") from None
    if done.returncode:
        reason = _last_line(done.stderr) or f"status {done.returncode}"
        raise LoadError(f"{name} does not start ({reason})")
    return _last_line(done.stdout)


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip("\0\n -").rpartition("\n")[2][:300]
