"""What differs on a Mac, with a Mac's figures and errors put in."""

import asyncio
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from exo_jupyter import Host
from exo_jupyter.agent import awake, host_report
from exo_jupyter.cluster import doctor
from exo_jupyter.cluster.deployment.prepare import Preparation
from exo_jupyter.cluster.hosts import monitor, ssh
from exo_jupyter.cluster.hosts.agent_pool import AgentPool, PooledHost
from exo_jupyter.cluster.hosts.errors import HostError, NetworkError, RefusedError
from exo_jupyter.cluster.manager import Manager
from exo_jupyter.cluster.model_log import LoadProgress, ModelLog
from exo_jupyter.cluster.service import Service
from exo_jupyter.planning.memory_sharing import Tenant
from exo_jupyter.plugins import mlx
from exo_jupyter.protocol.files import Manifest
from exo_jupyter.protocol.messages import agent
from tests.planning.test_planner import GB, options
from tests.planning.test_tensor_parallel import dense
from tests.support.engines import as_surveyed
from tests.support.macs import GIB, LINUX, MAC
from tests.support.processes import alive, eventually

WIFI, BRIDGE = "192.168.1.", "10.0.0."
DELAYS = {WIFI: 0.003, BRIDGE: 0.00005}  # seconds, one way
BANDWIDTH = 400 * GB
ALONE = 11 * GB / BANDWIDTH + 0.0007  # seconds for a token of `dense()` on one Mac
SUMS = 23  # of its tensor split, for a token


class Agent:
    """Answers as a Mac on Wi-Fi and on a Thunderbolt bridge would, or refuses with `fault`."""

    def __init__(self, fault=None):
        self.fault = fault

    async def ask(self, request, expected, seconds=None):
        match request:
            case agent.MeasureSpeed():
                return agent.Speed(BANDWIDTH)
            case agent.Listen(address):
                return agent.Listening(address, 1, b"")
            case _ if self.fault:
                raise self.fault
            case agent.TimeLink(address, peer):
                assert address[:-1] == peer.address[:-1]
                return agent.LinkSpeed(2 * DELAYS[address[:-1]], 0)


def pool_of(reports, fault=None):
    """ssh reaches them over Wi-Fi."""
    pool = AgentPool({})
    for number, (host, report) in enumerate(reports.items(), 1):
        interfaces = (
            agent.Interface("bridge0", f"{BRIDGE}{number}/24"),
            agent.Interface("en0", f"{WIFI}{number}/24"),
        )
        report = replace(report, hostname=host, interfaces=interfaces, ssh_addresses=(f"{WIFI}{number}",))
        pool._links[host] = Agent(fault)
        pool.members[host] = PooledHost(pool._links[host], report, 0.004 * (number > 1))
    return pool


def plan(pool, tenants=(), **given):
    given = options(**{"hosts": list(pool.members)} | given)
    preparation = Preparation(given, {}, LoadProgress(ModelLog()), lambda: list(tenants))
    preparation._adapters.base._manifest = Manifest("lab/toy", "abc", "", ())
    preparation._surveyed = as_surveyed(dense(kv_heads=4))
    return asyncio.run(preparation.plan(pool, estimate=True)).info


def usable(report, tenants=(), memory=None, **given):
    info = plan(pool_of({"localhost": report}), tenants, hosts=[Host("localhost", memory=memory)], **given)
    return info.hosts[0].usable_memory


@pytest.fixture
def mac(monkeypatch):
    """Inspects a Mac with these figures, in GiB."""
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(mlx, "installed_version", MAC.packages.get)

    def inspect(total, limit, available, active):
        figures = {"total": total, "available": available, "active": active}
        memory = SimpleNamespace(**{name: int(value * GIB) for name, value in figures.items()})
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(host_report, "_gpu_memory", lambda *_: (int(limit * GIB),) * 2)
        return host_report.inspect()

    return inspect


def test_memory_goes_by_pressure_and_the_setting_can_raise_it_up_to_metals_limit(mac):
    everyday = mac(16, 10.5, available=0.39 * 16, active=0.42 * 16)
    assert usable(everyday) == pytest.approx(0.9 * 10.5 * GIB)
    pressed = mac(16, 10.5, available=3, active=4)
    assert usable(pressed) == pytest.approx(0.9 * 7 * GIB)
    assert [usable(pressed, memory=each) for each in ("2GB", "10GB", "15GB")] == [2 * GB, 10 * GB, 10.5 * GIB]
    assert usable(LINUX, memory="500GB") == LINUX.free_memory

    raised, beyond = (doctor._memory(Host("a", memory=each), pressed) for each in ("10GB", "15GB"))
    assert (raised.outcome, raised.detail.split()[:2]) == ("ok", ["10.0", "GB"])
    assert (beyond.outcome, "iogpu.wired_limit_mb" in beyond.fix) == ("warning", True)


@pytest.mark.parametrize("active", [10, 50], ids=["wired", "not wired while it idles"])
def test_loaded_models_share_metals_limit(mac, active):
    report, loaded = mac(128, 96, 72, active), [Tenant("first", "localhost", 40 * GIB, 40 * GIB)]
    assert usable(report, loaded, name="second") == 56 * GIB - 4 * GB
    assert usable(report, loaded, name="first") == 96 * GIB - 4 * GB
    assert usable(report, loaded, "200GB", name="second") == 56 * GIB

    watcher = monitor.HostMonitor(lambda: loaded)
    watcher._looks[Host("localhost")] = monitor._Look(report, 40 * GIB, 0, 60)
    assert watcher.hosts()[0].usable_memory == 56 * GIB - 4 * GB


@pytest.mark.parametrize("strategy", ["pipeline", "tensor"])
def test_two_ranks_on_one_gpu_gain_nothing_and_the_plan_says_so(strategy):
    one, two = (plan(pool_of({"localhost": MAC}), strategy=strategy, ranks=ranks) for ranks in (1, 2))
    assert two.tokens_per_second < one.tokens_per_second == pytest.approx(1 / ALONE)
    assert ("gain nothing" in one.engine_note, "gain nothing" in two.engine_note) == (False, True)
    on_cores = plan(pool_of({"localhost": LINUX}), strategy="tensor", ranks=2)
    assert (on_cores.tokens_per_second > 1.8 / ALONE, on_cores.engine_note) == (True, "")


@pytest.mark.parametrize("strategy", ["pipeline", "tensor"])
def test_a_mac_with_two_ranks_gets_no_more_work_than_its_twin_with_one(strategy):
    hosts = [Host("localhost", slots=2), "mini"]
    ranks = plan(pool_of({"localhost": MAC, "mini": MAC}), hosts=hosts, ranks=3, strategy=strategy).ranks
    assert [rank.host for rank in ranks] == ["localhost", "localhost", "mini"]
    assert ranks[2].weight_bytes == pytest.approx(5.5 * GB, rel=0.12)


@pytest.mark.parametrize(("interface", "network"), [(None, WIFI), ("bridge0", BRIDGE)])
def test_a_plan_is_made_for_the_link_that_the_ranks_use_and_counts_each_wait_for_the_gpu(interface, network):
    pool, delay = pool_of({"localhost": MAC, "mini": MAC}), DELAYS[network]
    pipeline, tensor = (
        plan(pool, ranks=2, interface=interface, strategy=each) for each in ("pipeline", "tensor")
    )
    assert 1 / pipeline.tokens_per_second == pytest.approx(ALONE + 0.0007 + 2 * delay)
    assert 1 / tensor.tokens_per_second == pytest.approx(
        (ALONE + 0.0007) / 2 + SUMS * (delay + 0.0001 + 0.0003), rel=0.02
    )
    assert "an estimate" in tensor.engine_note
    assert 1 / plan(pool, interface=interface).tokens_per_second == pytest.approx(ALONE)  # one Mac: no link
    assert len(plan(pool, interface=interface, strategy="tensor").ranks) == (2 if network == BRIDGE else 1)


NO_ROUTE = RefusedError("mini", "cannot reach 10.0.0.1 (No route to host)")


def test_a_link_that_cannot_be_timed_stops_no_plan_and_a_host_that_is_lost_is_left_out(monkeypatch):
    pool = pool_of({"localhost": MAC, "mini": MAC}, NO_ROUTE)
    assert "between localhost and mini could not be timed" in plan(pool, ranks=2).engine_note

    monkeypatch.setattr(
        "exo_jupyter.cluster.deployment.prepare.resolve", lambda _: [Host("localhost"), Host("mini")]
    )
    pool = pool_of({"localhost": MAC, "mini": MAC}, HostError("mini", "it is gone", "Wake it."))
    info = plan(pool, hosts=None)
    assert ([host.left_out for host in info.hosts], info.engine_note) == (["", "it is gone. Wake it."], "")


@pytest.mark.parametrize(("system", "report"), [("Darwin", MAC), ("Linux", LINUX)])
def test_no_route_to_host_names_the_local_network_permission(monkeypatch, system, report):
    monkeypatch.setattr(platform, "system", lambda: system)
    pool = pool_of({"localhost": report, "mini": report}, NO_ROUTE)

    async def tether(hosts, address):  # without a port, since the address is made up
        raise NO_ROUTE

    monkeypatch.setattr(pool, "_tether", tether)
    with pytest.raises(NetworkError) as back:
        asyncio.run(pool.wire(["mini"], None))
    examining = doctor._Doctor(pool, None)
    asyncio.run(examining._time(("localhost", "mini"), {"localhost": "10.0.0.1", "mini": "10.0.0.2"}))
    (link,) = examining._checks["localhost ↔ mini"]
    login = ssh.explain(Host("mini"), "ssh: connect to host mini port 22: No route to host")

    named = ["Privacy & Security, Local Network" in each.fix for each in (login, back.value, link)]
    assert named == [system == "Darwin"] * 3
    assert "Local Network" not in ssh.explain(Host("mini"), "ssh: Operation timed out").fix


@pytest.fixture
def caffeinated(tmp_path, monkeypatch):
    """Lists the arguments of each stand-in for caffeinate that is running."""
    calls = tmp_path / "calls"
    calls.touch()
    (tmp_path / "caffeinate").write_text(f'#!/bin/sh\necho $$ "$@" >> {calls}\nexec sleep 60\n')
    (tmp_path / "caffeinate").chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text("import platform; platform.system = lambda: 'Darwin'")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def running():
        lines = (line.split(" ", 1) for line in calls.read_text().splitlines())
        return [arguments for pid, arguments in lines if alive([int(pid)])]

    return running


def test_a_remote_mac_stays_awake_for_as_long_as_its_agent_runs(caffeinated):
    command = [sys.executable, "-m", "exo_jupyter.agent", "--remote"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert eventually(caffeinated) == [f"-i -w {process.pid}"]
    eventually(lambda: not caffeinated())


def test_the_jupyter_mac_stays_awake_only_while_there_is_work(caffeinated, monkeypatch):
    busy, asked = [False], []
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(awake, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(Manager, "is_busy", lambda _: asked.append(1) or busy[0])

    def after_a_few_looks():
        asked.clear()
        eventually(lambda: len(asked) > 5)
        return caffeinated()

    service = Service()
    try:
        assert after_a_few_looks() == []
        busy[0] = True
        assert eventually(caffeinated) == [f"-i -w {os.getpid()}"]
        busy[0] = False
        assert after_a_few_looks()  # the next request may be on its way
        monkeypatch.setattr(awake, "_LINGER_SECONDS", 0.05)
        eventually(lambda: not caffeinated())
        busy[0] = True
        eventually(caffeinated)
    finally:
        service.close().result()
    assert caffeinated() == []
