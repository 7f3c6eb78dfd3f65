"""The doctor, on healthy machines and on machines that are broken in known ways."""

import contextlib
import re
import shlex
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from exo_jupyter import Host, plan
from exo_jupyter.client import hosts
from exo_jupyter.cluster.hosts.latency import pairs
from exo_jupyter.protocol.build import PACKAGE
from tests.support.lab.lab import MADE_UP_SPEED
from tests.support.lab.sshd import make_key
from tests.support.processes import eventually

OF_A_HOST = ["ssh", "Python", "versions", "MPI", "engine", "engines", "memory", "disk", "network"]
# Measuring takes seconds on each host, and one test does it for real.
QUICK = {"sitecustomize.py": MADE_UP_SPEED}


@pytest.fixture(scope="module", autouse=True)
def _manager(lab):
    with lab.manager():
        yield


@pytest.fixture(autouse=True)
def _nothing_is_left(lab):
    yield
    eventually(lambda: not any(machine.processes() for machine in lab.machines))


def altered(machine, name, files, **settings):
    """`machine` with a Python that finds `files` first."""
    folder = machine.home / f"doctor-{name}"
    folder.mkdir(exist_ok=True)
    for file, text in files.items():
        (folder / file).write_text(text)
    script = f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(folder))} exec {shlex.quote(machine.python)} "$@"\n'
    (folder / "python").write_text(script)
    (folder / "python").chmod(0o755)
    return Host(machine.address, python=str(folder / "python"), **settings)


def doctor(*arguments, **options):
    checks = hosts.doctor(*arguments, **options).checks
    assert all(bool(check.fix) == (check.outcome != "ok") for check in checks), checks
    return {(check.subject, check.name): check for check in checks}


def failures(found):
    return {key for key, check in found.items() if check.outcome == "failed"}


def megabytes(check):
    return float(re.search(r"([\d,.]+) MB/s", check.detail)[1].replace(",", ""))


def test_by_default_this_machine_and_the_saved_hosts_are_checked_in_full(lab):
    hosts.add(Host("lab", python=lab.lab.python, memory="500MB"))
    try:
        found = doctor()
    finally:
        hosts.remove("lab")

    assert list(found) == [
        *(("localhost", name) for name in OF_A_HOST[1:]),
        *(("lab", name) for name in OF_A_HOST),
        ("localhost ↔ lab", "link"),
        ("ranks", "transport"),
    ]
    assert not failures(found)
    assert found["ranks", "transport"].detail.startswith("encrypted: TLS")
    assert lab.lab.python in found["lab", "Python"].detail
    assert found["lab", "MPI"].detail.startswith("Open MPI v5")
    assert float(re.match(r"cpu on .*, ([\d.]+) GB", found["lab", "engine"].detail)[1]) > 0
    assert found["lab", "memory"].outcome == "warning"
    assert found["lab", "memory"].detail.startswith("500 MB usable")
    assert found["lab", "network"].detail.startswith(f"{lab.lab.ip} on 10.77.0.0/24")  # not docker0


def test_each_broken_host_gets_its_own_fix_and_hides_no_other(lab, tmp_path):
    make_key(tmp_path / "key")
    bare = lab.add_bare_machine("empty")
    other_build = altered(lab.lab, "build", {})
    copy = shutil.copytree(PACKAGE, lab.lab.home / "doctor-build/exo_jupyter")
    (copy / "more.py").touch()
    broken = {
        Host(lab.attic.ip, ssh_options=["-i", str(tmp_path / "key")]): (
            "ssh",
            "Permission denied",
            "ssh-copy-id",
        ),
        Host(f"me@{lab.studio.ip}", ssh_options=["-o", "UserKnownHostsFile=/dev/null"]): (
            "ssh",
            "Host key",
            "accept",
        ),
        Host(lab.lab.ip): ("ssh", "refused", "ssh server"),
        Host("10.77.0.99"): ("ssh", "No route|timed out", "awake"),
        Host("nowhere"): ("ssh", "resolve", "spelling"),
        Host(bare.address): ("Python", "not installed", "%exo hosts setup empty"),
        other_build: ("versions", "it has exo-jupyter", "%exo hosts setup lab"),
    }
    damage = {f"{name}.py": f"raise ImportError('{name} is damaged')" for name in ("mpi4py", "llvmlite")}
    with lab.attic.limit_disk(10**8):
        found = doctor([*broken, altered(lab.studio, "damaged", damage), altered(lab.attic, "quick", QUICK)])

    for host, (name, problem, fix) in broken.items():
        assert re.search(problem, found[host.address, name].detail)
        assert fix in found[host.address, name].fix
    assert failures(found) == {
        *((host.address, name) for host, (name, _, _) in broken.items()),
        *(("me@studio", name) for name in ("MPI", "engine")),
    }
    assert "mpi4py is damaged" in found["me@studio", "MPI"].detail
    assert [name for subject, name in found if subject == "attic"] == OF_A_HOST
    assert found["attic", "disk"].outcome == "warning"
    assert [subject for subject, name in found if name == "link"] == ["me@studio ↔ attic"]


def test_a_cut_link_fails_and_a_slow_one_warns_and_listeners_stay_on_the_ranks_network(lab):
    lab.partition(lab.studio, lab.lab)
    lab.attic.throttle(16e6)
    listeners = set()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(doctor, [altered(machine, "quick", QUICK) for machine in lab.workers])
        while not running.done():
            listeners |= set(re.findall(r"(\S+):(?!2222\b)\d+ ", lab.lab.run("ss", "-Hltn").stdout))
    found = running.result()

    assert failures(found) == {("me@studio ↔ lab", "link")}
    assert f"me@studio cannot reach {lab.lab.ip}" in found["me@studio ↔ lab", "link"].detail
    for subject in ("me@studio ↔ attic", "lab ↔ attic"):
        assert found[subject, "link"].outcome == "warning"
        assert 0 < megabytes(found[subject, "link"]) < 4
    assert listeners == {lab.lab.ip}


def test_a_host_that_cannot_connect_back_is_named_and_the_others_are_still_timed(lab):
    rules = (
        "add table ip wall\nadd chain ip wall input { type filter hook input priority 0; }\n"
        f"add rule ip wall input ip saddr {lab.lab.ip} tcp flags syn / syn,ack drop\n"
    )
    lab.desk.namespaces.configure("nft", "-f", "-", script=rules)
    try:
        found = doctor([altered(machine, "quick", QUICK) for machine in lab.workers])
    finally:
        lab.desk.namespaces.configure("nft", "delete", "table", "ip", "wall")
    assert failures(found) == {("lab", "network")}
    assert "firewall" in found["lab", "network"].fix
    assert megabytes(found["me@studio ↔ attic", "link"]) > 0


def test_an_interface_that_the_hosts_do_not_share_is_a_failure(lab):
    found = doctor([altered(machine, "quick", QUICK) for machine in lab.workers[:2]], interface="docker0")
    (failure,) = failures(found)
    assert failure[1] == "network"
    assert "docker0" in found[failure].detail


def test_an_interrupt_ends_a_measurement_on_the_host(lab):
    def measuring():
        with contextlib.suppress(psutil.Error):
            return any("exo_jupyter.engines.speed" in each.cmdline() for each in lab.attic.processes())

    def interrupt():
        eventually(measuring)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    endless = altered(lab.attic, "endless", {"llvmlite.py": "import time; time.sleep(1000)"})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            hosts.doctor([endless])
    eventually(lambda: not lab.attic.processes())


@pytest.mark.exhaustive
def test_a_plan_times_the_link_between_two_hosts_and_tells_of_one_that_is_cut(lab, tiny_folder):
    machines = [altered(machine, "quick", QUICK) for machine in (lab.studio, lab.attic)]
    assert "could not be timed" not in str(plan(tiny_folder, hosts=machines, ranks=2))
    lab.partition(lab.studio, lab.attic)
    assert "me@studio and attic could not be timed" in str(plan(tiny_folder, hosts=machines, ranks=2))


def test_among_many_hosts_only_neighbours_are_timed():
    assert len(pairs("abcdefgh")) == 28
    assert ["".join(pair) for pair in pairs("abcdefghi")] == [
        "ab",
        "bc",
        "cd",
        "de",
        "ef",
        "fg",
        "gh",
        "hi",
        "ia",
    ]


@pytest.mark.exhaustive
def test_the_self_test_runs_on_each_host_and_across_those_that_are_right(lab):
    wrong = {
        "sitecustomize.py": QUICK["sitecustomize.py"] + "\nif 'exo_jupyter.rank' in sys.orig_argv:\n"
        "    import mlx.core as mx; right = mx.fast.rms_norm\n"
        "    mx.fast.rms_norm = lambda *given, **named: 1.2 * right(*given, **named)"
    }
    machines = [altered(lab.studio, "quick", QUICK), altered(lab.attic, "wrong", wrong), "nowhere"]
    checks = [check for check in hosts.doctor(machines, self_test=True).checks if check.name == "self-test"]
    checks = [check for check in checks if not check.detail.startswith(("torch", "tinygrad"))]
    assert [(check.subject, check.outcome) for check in checks] == [
        *[("me@studio", "ok")] * 4,
        *[("attic", "ok")] * 2,
        *[("attic", "failed")] * 2,  # on mlx, which the splits do not use there
        *[("me@studio ↔ attic", "ok")] * 2,
    ], checks
    assert "wrong numbers" in checks[6].detail
    assert "%exo hosts setup attic" in checks[6].fix
