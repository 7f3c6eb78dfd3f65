"""mpirun's command line.

mpirun never runs ssh itself. It runs a stub that prints the arguments meant for each host's daemon, and the
Manager starts that daemon through the host's agent. So every host has its own Python path, user and ssh
settings, and mpirun never sees a name that a user typed.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from exo_jupyter.agent.programs import mpi_program, python_module
from exo_jupyter.cluster.hosts.crew import Wiring
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.transports import TransportName

MPIRUN_VARIABLE = "EXO_JUPYTER_MPIRUN"

_MARK = "exo-daemon-request"
# What comes before the first option is shell code, which would start the daemon at this machine's path.
# How many words it has depends on the user's login shell.
_STUB = (
    'host=$1; for word; do case "$word" in --*) break;; esac; shift; done; '
    f'printf "%s\\n" "{_MARK} $host $*"; exec sleep 2147483647\n'
)
_NODE = re.compile(r"exo-node-(\d+)")


def mpirun_command(
    hosts: Sequence[str],
    pythons: Mapping[str, str],
    wiring: Wiring | None,
    scratch: Path,
    transport: TransportName,
) -> list[str]:
    """`hosts` has an entry for each rank."""
    command = [
        os.environ.get(MPIRUN_VARIABLE) or mpi_program("mpirun"),
        *("--output", "tag", "--map-by", ":OVERSUBSCRIBE"),
        *("--bind-to", "none"),  # by default a rank is pinned to one core
        *(_ucx_options() if transport == "ucx" else _own_layer_options(hosts)),
    ]
    if wiring:
        (scratch / "stub").write_text(_STUB)
        command += [
            *("--prtemca", "plm_ssh_agent", f"/bin/sh {scratch}/stub"),
            *("--prtemca", "plm_ssh_no_tree_spawn", "1"),
            *("--prtemca", "plm_ssh_num_concurrent", str(len(hosts) + 1)),
            *("--prtemca", "routed_radix", str(len(hosts) + 1)),  # every daemon talks to mpirun directly
            *("--prtemca", "prte_if_include", wiring.control.subnets),
            *("--mca", "btl_tcp_if_include", wiring.data.subnets, "--mca", "btl_tcp_disable_family", "6"),
            # In pieces, so that on a slow link the ranks' pings get through between them.
            *("--mca", "btl_tcp_rdma_pipeline_frag_size", str(2**19)),
        ]
    parts = []
    for host, ranks in groupby(hosts):
        count = len(list(ranks))
        node = LOCALHOST if host == LOCALHOST else f"exo-node-{hosts.index(host)}"
        rank = python_module("exo_jupyter.rank", python=pythons[host])
        parts += [":", "--host", f"{node}:{count}", "-n", str(count), "--wdir", "/", *rank]
    return command + parts[1:]


def _own_layer_options(hosts: Sequence[str]) -> list[str]:
    # Without tcp, ranks open no port.
    return ["--mca", "pml", "ob1", "--mca", "btl", "self,sm,tcp" if len(set(hosts)) > 1 else "self,sm"]


def _ucx_options() -> list[str]:
    return [
        *("--mca", "pml", "ucx", "--mca", "btl", "self"),
        # Open MPI would decline UCX where it finds no RDMA device.
        *("--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"),
        *(word for name in ucx_settings() for word in ("-x", name)),
    ]


def ucx_settings() -> list[str]:
    """The names of UCX's own variables that are set on this machine. They hold for every host."""
    return [name for name in os.environ if name.startswith("UCX_")]


def daemon_request(line: str) -> tuple[int, tuple[str, ...]] | None:
    """If `line` is the stub's: the first rank of the host that it is for, and the daemon's arguments."""
    if not line.startswith(_MARK):
        return None
    _, node, *arguments = shlex.split(line.removesuffix(")"))  # for sh and ksh, that code opens a subshell
    found = _NODE.fullmatch(node)
    assert found
    # Unless told to stay, the daemon leaves its keeper's session, where nothing could end it.
    return int(found[1]), ("--leave-session-attached", *(word for word in arguments if word != "--daemonize"))


def with_host_names(line: str, hosts: Sequence[str]) -> str:
    return _NODE.sub(lambda found: hosts[int(found[1])] if int(found[1]) < len(hosts) else found[0], line)
