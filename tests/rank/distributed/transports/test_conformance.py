import json
import os
import sys
from functools import partial

import pytest

from exo_jupyter.cluster.ranks.transport_choice import can_confine
from tests.rank.distributed.transports.conformance import CHECKS, SIZE, run_checks
from tests.support.memory_transport import MemoryTransport
from tests.support.ranks import encrypted_group, in_thread, in_threads, under_mpirun


def threads(make_group):
    return lambda folder: in_threads(partial(run_checks, folder=folder), make_group())


def mpirun(**settings):
    return partial(under_mpirun, SIZE, "tests.rank.distributed.transports.conformance", **settings)


KINDS = {
    "in memory": threads(lambda: MemoryTransport.group(SIZE, "tensor")),
    "encrypted on one host": threads(lambda: encrypted_group("aaa")),
    "encrypted on three hosts": threads(lambda: encrypted_group("abc")),
    "encrypted on two hosts": threads(lambda: encrypted_group("aba")),
    "mpi over shared memory": mpirun(),
    "mpi over tcp": mpirun(
        changes={"self,sm": "self,tcp"}, variables={"OMPI_MCA_btl_tcp_if_include": "127.0.0.0/8"}
    ),
}
if sys.platform == "linux":
    KINDS["ucx over shared memory"] = mpirun(transport="ucx", variables={"UCX_TLS": "sm,self"})
if can_confine() and os.geteuid() == 0:
    KINDS["ucx over tcp"] = mpirun(
        transport="ucx",
        variables={"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"},
        first="ip route add default dev lo",  # UCX looks for one even to reach 127.0.0.1
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All at once, since they mostly wait."""
    folders = {kind: tmp_path_factory.mktemp("conformance") for kind in KINDS}
    return {kind: (in_thread(KINDS[kind], folder), folder) for kind, folder in folders.items()}


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
@pytest.mark.parametrize("kind", KINDS)
def test_conformance(runs, kind, check):
    running, folder = runs[kind]
    running.result()
    faults = [json.loads((folder / f"{rank}.json").read_text())[check] for rank in range(SIZE)]
    assert not any(faults), "\n".join(faults)
