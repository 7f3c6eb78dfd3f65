"""Which transport a load takes, what it says about it, and what then listens."""

import asyncio
import os
import socket
import warnings

import psutil
import pytest

import exo_jupyter as exo
from exo_jupyter.cluster.ranks import transport_choice
from exo_jupyter.rank.distributed.transports.joining import ucx_devices
from tests.support.listening import listening
from tests.support.processes import descendants

PLATFORMS = {"localhost": "Linux x86_64", "lab": "Linux x86_64", "studio": "Darwin arm64"}
HERE, APART = ["localhost"] * 2, ["localhost", "lab"]

needs_confinement = pytest.mark.skipif(
    not (os.environ.get("CI") and os.geteuid() == 0) and not transport_choice.can_confine(),
    reason="this system allows no private network",
)


@pytest.mark.parametrize(
    ("choice", "hosts", "confinable", "taken", "confined", "is_open"),
    [
        ("auto", HERE, True, "mpi", True, False),
        ("auto", HERE, False, "encrypted", False, False),
        ("auto", APART, True, "encrypted", False, False),
        ("auto", ["lab", "lab"], True, "encrypted", False, False),
        ("auto", ["localhost"], True, "encrypted", False, False),
        ("encrypted", HERE, True, "encrypted", False, False),
        ("mpi", HERE, True, "mpi", True, False),
        ("mpi", HERE, False, "mpi", False, True),
        ("mpi", ["lab", "lab"], True, "mpi", False, True),
        ("mpi", ["lab"], True, "mpi", False, False),
        ("ucx", HERE, True, "ucx", True, False),
        ("ucx", APART, True, "ucx", False, True),
    ],
)
def test_only_a_choice_by_name_exposes_anything(
    monkeypatch, choice, hosts, confinable, taken, confined, is_open
):
    monkeypatch.setattr(transport_choice, "can_confine", lambda: confinable)
    plan = asyncio.run(transport_choice.choose_transport(choice, hosts, PLATFORMS))
    assert (plan.name, plan.confined, bool(plan.exposure)) == (taken, confined, is_open)
    assert ("--transport mpi" in plan.note) == ((choice, hosts) == ("auto", APART))


def test_ucx_with_settings_of_its_own_keeps_the_machines_devices(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "rc,self")
    plan = asyncio.run(transport_choice.choose_transport("ucx", HERE, PLATFORMS))
    assert (plan.confined, bool(plan.exposure)) == (False, True)


def test_ucx_is_refused_on_a_mac():
    with pytest.raises(exo.LoadError, match="only on Linux, and studio is Darwin"):
        asyncio.run(transport_choice.choose_transport("ucx", ["localhost", "studio"], PLATFORMS))


def test_ucx_gets_every_rdma_port_and_only_the_ranks_interface(tmp_path):
    for port in ("mlx5_0/ports/1", "mlx5_1/ports/2"):
        (tmp_path / port).mkdir(parents=True)
    assert ucx_devices("127.0.0.1", tmp_path) == f"mlx5_0:1,mlx5_1:2,{socket.if_indextoname(1)}"


def test_an_unknown_transport_is_refused_with_those_that_exist(tiny_folder):
    with pytest.raises(exo.LoadError, match=r"transport.*'auto'.*'mpi'.*'encrypted'.*'ucx'"):
        exo.load(tiny_folder, transport="tcp")


def reachable():
    """What this process and all that it started listen at, in the machine's own network."""
    return listening([psutil.Process(), *descendants()], network_of=os.getpid())


@needs_confinement
def test_by_default_mpirun_listens_in_a_network_that_leads_nowhere(tiny_folder):
    before = reachable()
    with warnings.catch_warnings(action="error"), exo.load(tiny_folder, ranks=2) as model:
        assert (model.transport, "mpi transport" in str(model._repr_mimebundle_())) == ("mpi", True)
        assert reachable() - before == set()
        rank = model.ranks[0].pid
        assert "0.0.0.0" in {address for _, address, _ in listening(descendants(), network_of=rank)}
        with open(f"/proc/{rank}/net/route") as routes:
            assert routes.readlines()[1:] == []

        with socket.create_server(("127.0.0.1", 0)) as server:
            address = server.getsockname()
            with pytest.raises(exo.RequestError, match=r"(?s)refused.*Load with transport='encrypted'"):
                model.trace([1], edits=[exo.Hook(0, lambda x: socket.create_connection(address) and x)])


def test_without_confinement_nothing_listens_and_a_plan_says_what_mpi_would_expose(tiny_folder, monkeypatch):
    monkeypatch.setattr(transport_choice, "can_confine", lambda: False)  # as on a Mac
    before = reachable()
    with warnings.catch_warnings(action="error"), exo.load(tiny_folder, ranks=3) as model:
        assert model.transport == "encrypted"
        assert reachable() - before == set()
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = server.getsockname()
            model.trace([1], edits=[exo.Hook(0, lambda x: socket.create_connection(address) and x)])

    plan = exo.plan(tiny_folder, ranks=2, transport="mpi")
    assert plan.transport == "mpi"
    assert all(words in str(plan) for words in ("mpi transport, open to the network", "every interface"))
