"""Models across machines that differ in user, port, Python path and cache, and have the same docker0."""

import json
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub import snapshot_download

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.conformance.plain import Plain
from tests.campaign.faults import job_processes
from tests.support.caches import GREEDY, greedy
from tests.support.engines import stock_logits
from tests.support.processes import SHORT_TIMEOUTS, eventually

PROMPT = list(range(100))


@pytest.fixture(scope="module")
def _shared_manager(lab):
    with lab.manager():
        yield


@pytest.fixture(autouse=True)
def _nothing_is_left(lab, _shared_manager):
    yield
    assert exo.models() == []
    eventually(lambda: not job_processes(lab), 15)  # an agent that ran nothing is not waited for


@pytest.fixture
def hasty_manager(lab):
    with lab.manager(SHORT_TIMEOUTS) as running:
        yield running
        assert exo.models() == []


@pytest.mark.exhaustive
def test_a_real_model_on_three_hosts_equals_the_local_run_and_transformers(lab):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = np.load(Path(__file__).parents[1] / "references/SmolLM2-135M-Instruct.npz")
    snapshot_download(
        source, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"]
    )
    reply = check_on_three_hosts(lab, source, reference["prompt"])
    assert reply.tokens == reference["greedy"].tolist()


def test_a_model_on_three_hosts_equals_the_local_run_and_the_reference(lab, tiny_folder):
    reply, plain = check_on_three_hosts(lab, tiny_folder, PROMPT, **GREEDY), Plain(tiny_folder)
    assert reply.tokens == greedy(plain, 16, plain.extend(PROMPT)[-1])


def check_on_three_hosts(lab, source, prompt, **options):
    """Each rank runs under its host's own Python. Returns a reply of 16 tokens."""
    with exo.load(source) as local:
        expected = local.logits(prompt)
    hosts = ["me@studio", exo.Host("lab", python=lab.lab.python), "attic"]

    with exo.load(source, hosts=hosts, ranks=3, threads=1) as model:
        assert [rank.host for rank in model.ranks] == ["me@studio", "lab", "attic"]
        for rank, machine in zip(model.ranks, lab.workers, strict=True):
            assert psutil.Process(rank.pid) in machine.processes()
            assert psutil.Process(rank.pid).cmdline()[0].startswith(machine.python)
        np.testing.assert_array_equal(model.logits(prompt), expected)
        reply = model.generate(prompt, max_tokens=16, **options)
    assert job_processes(lab) == []
    return reply


def test_a_hostfile_with_slots_and_mixed_engines(lab, tiny_folder, tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_bytes(b"\xef\xbb\xbf# the lab\r\nlocalhost\r\n\r\nme@studio slots=2\r\n")
    with exo.load(tiny_folder, hosts=hostfile, engine=["cpu", "mlx", "cpu"], interface="eth0") as model:
        assert [rank.host for rank in model.ranks] == ["localhost", "me@studio", "me@studio"]
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(tiny_folder, PROMPT), atol=1e-3)


def test_one_remote_rank_needs_no_mpirun_and_a_useless_host_is_left_out(lab, tiny_folder):
    hosts = [
        exo.Host("localhost", memory="50MB"),
        exo.Host(lab.attic.ip, ssh_options=["-o", "Compression=no"]),
    ]
    with exo.load(tiny_folder, hosts=hosts) as model:
        assert [rank.host for rank in model.ranks] == [lab.attic.ip]
        assert [host.host for host in loading.listing()[0].left_out] == ["localhost"]
        assert not {"prterun", "prted"} & {process.name() for _, process in job_processes(lab)}
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(tiny_folder, PROMPT), atol=1e-3)


def test_saved_hosts_are_the_default_and_one_that_is_off_is_passed_over(lab, tiny_folder):
    saved = lab.desk.home / ".config/exo-jupyter/hosts.json"
    saved.parent.mkdir(parents=True, exist_ok=True)
    saved.write_text(
        json.dumps(
            {"version": 1, "hosts": [{"address": "lab", "python": lab.lab.python}, {"address": "attic"}]}
        )
    )
    lab.attic.power_off()
    try:
        with exo.load(tiny_folder, ranks=2) as model:
            assert [rank.host for rank in model.ranks] == ["localhost", "lab"]
            (absent,) = loading.listing()[0].left_out
            assert (absent.host, "Check that it is on" in absent.left_out) == ("attic", True)
    finally:
        saved.unlink()


def test_every_unusable_host_is_named_at_once_with_its_fix(lab, tiny_folder):
    hosts = [
        "attic",
        lab.attic.ip,
        "nowhere",
        "stranger@attic",
        "lab",
        exo.Host("me@studio", ssh_options=["-p", "1"]),
    ]
    with pytest.raises(exo.LoadError) as caught:
        exo.load(tiny_folder, hosts=hosts)
    lines = {line.split()[2]: line for line in str(caught.value).splitlines()}
    assert "same machine as attic" in lines[lab.attic.ip]
    assert "Could not resolve hostname" in lines["nowhere"]
    assert "ssh-copy-id stranger@attic" in lines["stranger@attic"]
    assert "%exo hosts setup lab" in lines["lab"]
    assert "Start its ssh server" in lines["me@studio"]


def test_an_interface_that_cannot_work_is_refused(lab, tiny_folder):
    with pytest.raises(
        exo.LoadError, match=r"'docker0' does not give every host an address of its own.*10\.77\.0\.4"
    ):
        exo.load(tiny_folder, hosts="localhost,attic", ranks=2, interface="docker0")


def test_a_path_stays_data_on_its_way_through_ssh(lab, tiny_folder):
    with pytest.raises(exo.LoadError, match="not installed"):
        exo.load(tiny_folder, hosts=[exo.Host("attic", python="'; touch ~/ran; $(touch ~/ran) '")])
    assert not (lab.attic.home / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*listens on every interface")
@pytest.mark.parametrize(
    "name", ["sh", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("dash", "fish", "ksh"))]
)
def test_the_daemon_starts_whatever_the_login_shell(lab, tiny_folder, tmp_path, name):
    """mpirun words the daemon's command by the name of the shell on its own machine, and never runs it."""
    (tmp_path / name).symlink_to("/bin/sh")
    with (
        lab.desk.login_shell(tmp_path / name),
        lab.attic.login_shell("/bin/sh"),
        exo.load(tiny_folder, hosts="localhost,attic", ranks=2, transport="mpi") as model,
    ):
        daemon = psutil.Process(model.ranks[1].pid).parent()
        assert daemon.name() == "prted"
        assert not {"(", "test", ")"} & set(daemon.cmdline())


@pytest.mark.filterwarnings("ignore:.*listens on every interface")
@pytest.mark.parametrize("transport", ["encrypted", pytest.param("mpi", marks=pytest.mark.exhaustive)])
def test_a_slow_link_is_not_a_broken_one(lab, hasty_manager, tiny_folder, transport):
    """One message takes longer than the silence after which a link is given up."""
    with exo.load(tiny_folder, hosts="localhost,attic", ranks=2, restarts=0, transport=transport) as model:
        lab.attic.throttle(2e6)
        assert model.logits(PROMPT * 12).shape == (1200, 320)  # 6 s


@pytest.mark.filterwarnings("ignore:.*listens on every interface")
@pytest.mark.parametrize("transport", ["encrypted", pytest.param("mpi", marks=pytest.mark.exhaustive)])
def test_nothing_on_any_host_outlives_a_killed_manager(lab, tiny_folder, transport):
    with lab.manager() as manager:
        model = exo.load(tiny_folder, hosts="me@studio,attic", ranks=2, transport=transport)
        stream = model.stream(PROMPT, ignore_eos=True)
        next(stream)
        psutil.Process(model.ranks[1].pid).suspend()
        manager.process.kill()
        with pytest.raises(exo.RankError, match="Manager is gone"):
            stream.result()
    eventually(lambda: not job_processes(lab), 15)
    assert [list(machine.path("/dev/shm").iterdir()) for machine in lab.workers] == [[], [], []]


def test_time_that_the_manager_slept_does_not_count(lab, hasty_manager, tiny_folder):
    with exo.load(tiny_folder, hosts="localhost,attic", ranks=2, restarts=0, step_timeout=5) as model:
        assert SHORT_TIMEOUTS.items() <= psutil.Process(model.ranks[1].pid).environ().items()
        psutil.Process(hasty_manager.process.pid).suspend()
        time.sleep(7)
        psutil.Process(hasty_manager.process.pid).resume()
        time.sleep(0.75)
        assert len(model.generate(PROMPT, max_tokens=3, ignore_eos=True).tokens) == 3
