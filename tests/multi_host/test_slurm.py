"""Models on the nodes of a real Slurm's allocations."""

import contextlib
import json
import shlex
import shutil
import time

import numpy as np
import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

import exo_jupyter as exo
from exo_jupyter.agent.tunnel import MARK
from exo_jupyter.client import hosts, loading
from exo_jupyter.conformance import checkpoints
from exo_jupyter.protocol.messages.agent import GREETING, RENDEZVOUS_VARIABLE
from tests.campaign.faults import job_processes
from tests.support.engines import stock_logits
from tests.support.lab import UCX_OVER_TCP
from tests.support.processes import eventually

PROMPT = list(range(100))
LONG = {"max_tokens": 3000, "ignore_eos": True, "temperature": 1.0, "seed": 5}
SECRETS = {"HF_TOKEN": "hf_NotARealToken", "JUPYTERHUB_API_TOKEN": "NotARealHubToken"}
# Each would change or block a step that inherited it.
OF_ANOTHER_STEP = {
    "SLURM_CPU_BIND": "mask_cpu:0x8000",
    "SLURM_EXCLUSIVE": "1",
    "SLURM_LABELIO": "1",
    "SLURM_MEM_PER_CPU": "999999",
    "SLURM_NTASKS": "7",
    "SLURM_STDINMODE": "none",
    "SRUN_CPUS_PER_TASK": "99",
}


@pytest.fixture(autouse=True)
def _no_ssh_and_nothing_left(lab, slurm):
    logs = [machine.sshd.log for machine in lab.workers]
    before = [log.read_text().count("Connection from") for log in logs]
    yield
    lab.heal()
    eventually(lambda: not job_processes(lab) and not slurm.steps(), 90)
    assert [log.read_text().count("Connection from") for log in logs] == before


@pytest.fixture
def allocate(lab, slurm, monkeypatch):
    """Puts this process in a new allocation, with a Manager on the desk, and returns the job's id."""
    with contextlib.ExitStack() as stack:

        def allocate(*options):
            job = stack.enter_context(slurm.allocation("--mem=2000", *options))
            monkeypatch.setenv("SLURM_JOB_ID", str(job))
            return job

        allocate.manager = stack.enter_context(
            lab.manager(slurm.environment | SECRETS | OF_ANOTHER_STEP | UCX_OVER_TCP)
        )
        yield allocate


def running(lab, word):
    return [process for _, process in job_processes(lab) if word in process.cmdline()]


def is_admitted(machine, port, server_key):
    """A client that has the port's public key, which anyone may read, and keys of its own."""
    with machine.entered(), zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger = 0
        client.curve_serverkey = server_key
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        with client.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        ) as events:
            client.connect(f"tcp://{port.ip}:{port.port}")
            client.send(b"s")  # from the node, this would end the stream
            assert events.poll(30_000)
            return recv_monitor_message(events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_a_model_runs_on_an_allocation_and_srun_carries_no_secret(lab, slurm, allocate, tmp_path):
    """Jupyter's machine is one of the nodes. Of the three GPUs, one node has two."""
    folder = checkpoints.write_random(tmp_path / "tiny")  # of which no node has a copy yet
    job = allocate("--nodelist=node[1,3]", "--nodes=2", "--gpus=3")
    with lab.captured() as packets, exo.load(folder, hosts="slurm", ranks=2, restarts=0) as model:
        assert [(rank.host, rank.threads) for rank in model.ranks] == [("node1", 1), ("node3", 1)]
        eventually(lambda: sorted(slurm.steps()) == ["node1", "node3"])
        ranks = [psutil.Process(rank.pid) for rank in model.ranks]
        for rank, machine in zip(ranks, (lab.desk, lab.attic), strict=True):
            assert rank in machine.processes()
            assert any(f"slurmstepd: [{job}." in " ".join(each.cmdline()) for each in rank.parents())
            assert not SECRETS.keys() & rank.environ().keys()
        assert sorted(rank.environ()["CUDA_VISIBLE_DEVICES"].count(",") + 1 for rank in ranks) == [1, 2]
        rendezvous = lab.attic.path(ranks[1].environ()[RENDEZVOUS_VARIABLE]).read_bytes()

        (tunnel,) = (
            each for each in running(lab, "exo_jupyter.cluster.hosts.tunnel") if "node3" in each.cmdline()
        )
        with lab.desk.entered():
            (port,) = (each.laddr for each in tunnel.net_connections() if each.status == psutil.CONN_LISTEN)
        assert port.ip == lab.desk.ip
        assert not is_admitted(lab.studio, port, bytes.fromhex(tunnel.children()[0].cmdline()[-1]))

        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(folder, PROMPT), atol=1e-3)
        assert exo.load(folder, hosts="slurm", ranks=2, restarts=0).ranks[0].pid == ranks[0].pid
    weights = (folder / "model.safetensors").read_bytes()
    assert MARK.encode() in packets  # srun's streams are in clear, so the capture would show the rest too
    assert len(packets) > len(weights)
    hidden = [*(secret.encode() for secret in SECRETS.values()), GREETING.encode(), rendezvous[-60:]]
    hidden += [weights[start : start + 64] for start in range(len(weights) // 2, len(weights) - 64, 50_000)]
    assert [each for each in hidden if each in packets] == []
    assert list(lab.attic.path("/dev/shm").iterdir()) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(("transport", "strategy"), [("mpi", "pipeline"), ("ucx", "tensor")])
def test_open_mpi_runs_on_an_allocation_too(lab, allocate, tiny_folder, transport, strategy):
    job = allocate("--nodelist=node[1,3]", "--nodes=2")
    with pytest.warns(UserWarning, match="listens on every interface"):
        model = exo.load(tiny_folder, hosts="slurm", ranks=2, transport=transport, strategy=strategy)
    with model:
        for rank in (psutil.Process(rank.pid) for rank in model.ranks):
            assert rank.parent().name() == "prted"
            assert any(f"slurmstepd: [{job}." in " ".join(each.cmdline()) for each in rank.parents())
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(tiny_folder, PROMPT), atol=1e-3)


def test_the_plan_keeps_to_the_jobs_memory_and_cores(allocate, tiny_folder):
    job = allocate("--nodelist=node3", "--mem=500")
    plan = exo.plan(tiny_folder, hosts="slurm")
    assert [(host.host, host.usable_memory) for host in plan.hosts] == [("node3", 450 * 2**20)]
    assert [rank.threads for rank in plan.ranks] == [1]
    (check,) = hosts.doctor([exo.Host("node2", slurm_job=job)]).checks
    assert (check.name, check.detail) == ("Slurm", f"it is not a node of Slurm job {job}")


def test_a_node_without_the_environment_and_a_job_that_is_over_are_explained(slurm, allocate, monkeypatch):
    job = allocate("--nodelist=node4")
    (check,) = hosts.doctor("slurm").checks
    assert (check.subject, check.name, check.outcome) == ("node4", "Python", "failed")
    assert "cannot run" in check.detail
    assert "at the same path" in check.fix

    slurm.run("scancel", job)
    with pytest.raises(exo.LoadError, match=f"Slurm job {job} has ended .*new allocation"):
        hosts.doctor("slurm")
    monkeypatch.setenv("SLURM_JOB_ID", "99999")
    with pytest.raises(exo.LoadError, match="Slurm has no job 99999"):
        exo.catalog(hosts="slurm")


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
def test_a_killed_srun_is_replaced_and_the_end_of_the_job_ends_the_model(lab, slurm, allocate, tiny_folder):
    job = allocate("--nodelist=node3")
    with exo.load(tiny_folder, hosts="slurm", restarts=2) as model:
        stream = model.stream(PROMPT, ignore_eos=True)
        next(stream)
        (tunnel,) = running(lab, "exo_jupyter.cluster.hosts.tunnel")
        tunnel.children()[0].kill()
        with pytest.warns(exo.RestartWarning, match="Rank 0 on node3 was lost.*its srun was killed"):  # noqa: PT031
            eventually(lambda: model.status == "restarting")
            assert len(model.generate(PROMPT, max_tokens=2, ignore_eos=True).tokens) == 2
            slurm.run("scancel", job)
            with pytest.raises(exo.RankError, match=f"relaunched. Slurm job {job} has ended") as caught:
                stream.result()
    assert "ssh" not in str(caught.value)
    eventually(lambda: not lab.attic.processes())
    for folder in lab.attic.path("/dev/shm").glob("exo-*"):  # Slurm ended the first step with SIGKILL
        shutil.rmtree(folder)


@pytest.mark.exhaustive
def test_what_a_rank_prints_reaches_the_log_but_not_in_clear(lab, allocate, tiny_folder):
    allocate("--nodelist=node3")
    hook = exo.Hook(0, lambda rows: print("a private line") or rows)
    with lab.captured() as packets, exo.load(tiny_folder, hosts="slurm") as model:
        model.generate(PROMPT, max_tokens=1, edits=[hook])
        eventually(lambda: any("a private line" in line.text for line in loading.logs("tiny")))
    assert MARK.encode() in packets
    assert b"a private line" not in packets


_IN_A_JOB = """
import json, os, sys, exo_jupyter as exo
if os.environ.get("SLURM_PROCID", "0") == "0":
    with exo.load(sys.argv[1], hosts="slurm", ranks=2) as model:
        found = [rank.host for rank in model.ranks], model.logits([1, 2, 3]).tolist()
    with open(sys.argv[2], "w") as file:
        json.dump(found, file)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", ["sbatch --wait", "salloc", "srun --pty --ntasks=2 --cpus-per-task=4"])
def test_a_program_finds_its_allocation_however_it_was_started(lab, slurm, tiny_folder, tmp_path, start):
    """With salloc the desk is a login node. The others run it on the desk, in a step that holds resources."""
    nodes = ["node2", "node3"] if start == "salloc" else ["node1", "node3"]
    program = [lab.desk.python, "-c", _IN_A_JOB, str(tiny_folder), str(tmp_path / "found")]
    if start.startswith("sbatch"):
        program = ["--wrap", shlex.join(program)]
    slurm.run(*start.split(), f"--nodelist={','.join(nodes)}", "--nodes=2", "--mem=2000", *program)
    used, logits = json.loads((tmp_path / "found").read_text())
    assert used == nodes
    np.testing.assert_allclose(logits, stock_logits(tiny_folder, [1, 2, 3]), atol=1e-3)


@pytest.mark.exhaustive
def test_a_stream_carries_on_without_a_node_that_is_cut_off(lab, allocate, tiny_folder):
    allocate("--nodelist=node[2-3]", "--nodes=2", "--no-kill")
    with exo.load(tiny_folder, hosts="slurm", ranks=2) as model:
        expected = model.generate(PROMPT, **LONG)
        stream = model.stream(PROMPT, **LONG)
        next(stream)
        lab.partition(lab.attic)
        with pytest.warns(exo.RestartWarning, match="Rank 1 on node3 was lost.*stopped answering"):
            assert stream.result().tokens == expected.tokens
        assert [host.host for host in loading.listing()[0].left_out] == ["node3"]
        eventually(lambda: all(each.name() == "slurmstepd" for each in lab.attic.processes()))


@pytest.mark.exhaustive
def test_steps_outlast_a_suspended_manager_but_not_a_killed_one(lab, slurm, allocate, tiny_folder):
    allocate("--nodelist=node3")
    model = exo.load(tiny_folder, hosts="slurm", restarts=0)
    manager = psutil.Process(allocate.manager.process.pid)
    manager.suspend()
    time.sleep(12)
    manager.resume()
    stream = model.stream(PROMPT, ignore_eos=True)
    next(stream)
    manager.kill()
    with pytest.raises(exo.RankError, match="Manager is gone"):
        stream.result()
    eventually(lambda: not job_processes(lab) and not slurm.steps())
    assert list(lab.attic.path("/dev/shm").iterdir()) == []


@pytest.mark.exhaustive
def test_the_doctors_command_checks_the_nodes_and_their_link(lab, slurm):
    allocation = ("salloc", "--nodelist=node[1,3]", "--nodes=2", "--mem=500")
    shown = slurm.run(*allocation, "exo-jupyter", "doctor", "--hosts", "slurm")
    assert [each for each in ("✓ Slurm", "node1 ↔ node3", "Ask Slurm for more") if each not in shown] == []
    assert "ssh" not in shown
