"""The watch on hosts, with an ssh that only notes that it was run."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from exo_jupyter.agent import host_report
from exo_jupyter.cluster.deployment import throughput
from exo_jupyter.cluster.hosts import monitor
from exo_jupyter.cluster.hosts.saved_hosts import add_saved, saved_path
from exo_jupyter.planning.memory_sharing import Tenant
from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.model_spec import less_headroom


@pytest.fixture
def logins(tmp_path, monkeypatch):
    ssh, calls = tmp_path / "ssh", tmp_path / "calls"
    ssh.write_text(f'#!/bin/sh\nset -f; echo $* >> {calls}\necho "Connection refused" >&2\nexit 255\n')
    ssh.chmod(0o755)
    calls.touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return lambda: calls.read_text().splitlines()


def test_only_saved_hosts_are_contacted_and_ever_more_rarely_while_they_fail(logins, monkeypatch):
    add_saved(Host("attic"))
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(monitor, "time", clock)
    watcher = monitor.HostMonitor(lambda: [Tenant("model", "cellar", 9, 5)])

    async def after(seconds):
        nonlocal now
        now += seconds
        await watcher._update()
        return len(logins())

    async def scenario():
        assert [await after(seconds) for seconds in (0, 59, 2, 61, 60)] == [1, 1, 2, 2, 3]
        await after(1)
        await asyncio.gather(watcher.refresh(), watcher.refresh())
        assert len(logins()) == 4

    now = 0
    asyncio.run(scenario())
    assert all("attic" in line for line in logins())
    here, attic, cellar = watcher.hosts()
    assert (here.health, attic.health, cellar.health, cellar.model_memory) == ("up", "down", "unwatched", 5)
    assert "refused" in attic.problem


def test_memory_follows_the_ranks_between_looks(logins):
    tenants = []
    watcher = monitor.HostMonitor(lambda: tenants)
    [before] = asyncio.run(watcher.refresh())
    tenants.append(Tenant("model", "localhost", reserved=3000, held=1000))
    [after] = watcher.hosts()
    assert (after.model_memory, before.usable_memory - after.usable_memory) == (1000, 3000)


def test_this_machines_free_memory_is_followed_but_not_its_jitter(logins, monkeypatch):
    watcher = monitor.HostMonitor(list)

    async def usable_with(free):
        monkeypatch.setattr(host_report, "_system_memory", lambda: (10**12, free))
        await watcher._follow_memory()
        return watcher.hosts()[0].usable_memory

    async def scenario():
        [here] = await watcher.refresh()
        if here.gpu:
            pytest.skip("a GPU's memory is measured otherwise")
        half = here.total_memory // 2
        await usable_with(1)
        assert await usable_with(half) == await usable_with(half + 10**6) == less_headroom(half)
        assert await usable_with(half // 2) == less_headroom(half // 2)

    asyncio.run(scenario())


def test_a_broken_list_is_reported_and_this_machine_still_shown(logins):
    saved_path().parent.mkdir()
    saved_path().write_text("{")
    watcher = monitor.HostMonitor(list)
    assert [host.health for host in asyncio.run(watcher.refresh())] == ["up"]
    assert "cannot be read" in watcher.problem


def test_throughput_is_recent_and_leaves_out_pauses(monkeypatch):
    monkeypatch.setattr(throughput, "time", SimpleNamespace(monotonic=lambda: now))
    meter, now = throughput.Throughput(), 0.0
    for interval, count in [(0.1, 100), (0.02, 200), (10, 2)]:
        for _ in range(count):
            now += interval
            meter.count()
        assert meter.rate() == pytest.approx(1 / interval, rel=0.02)
    meter.rest()
    assert (meter.rate(), meter.total) == (0, 302)
