"""Ranks that fail, and owners that die."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.conformance.checkpoints import write_scripted
from tests.support import faulty
from tests.support.processes import alive, descendants, eventually, shorten_timeouts

PROMPT = list(range(20))

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def faulty_folder(tmp_path_factory):
    return faulty.write_faulty(tmp_path_factory.mktemp("supervision") / "faulty")


def lose(model, fault):
    """Apply `fault` in mid-reply, check what holds for every loss, and return the error."""
    processes = alive(rank.pid for rank in model.ranks)
    stream = model.stream(PROMPT, ignore_eos=True)
    chunks = [next(stream) for _ in range(5)]
    fault(processes)
    with pytest.raises(exo.RankError) as caught:
        chunks.extend(stream)

    error = caught.value
    assert error.host == "localhost"
    assert error.partial.text == "".join(chunk.text for chunk in chunks)
    assert error.partial.tokens == [token for chunk in chunks for token in chunk.tokens]
    assert (model.status, model.ranks, alive(processes)) == ("failed", [], [])
    with pytest.raises(exo.RankError, match="load it again"):
        model.generate(PROMPT)
    return error


@pytest.mark.parametrize(
    ("ranks", "victim", "transport"),
    [
        (1, 0, "auto"),
        (2, 0, "mpi"),
        (3, 1, "encrypted"),
        pytest.param(3, 1, "mpi", marks=pytest.mark.exhaustive),
        pytest.param(2, 0, "encrypted", marks=pytest.mark.exhaustive),
        pytest.param(
            2,
            1,
            "ucx",
            marks=[pytest.mark.exhaustive, pytest.mark.skipif(sys.platform != "linux", reason="no UCX")],
        ),
    ],
)
def test_a_killed_rank_is_named(tiny_folder, ranks, victim, transport):
    with exo.load(tiny_folder, ranks=ranks, restarts=0, transport=transport) as model:
        error = lose(model, lambda processes: processes[victim].kill())
    assert error.rank == victim
    assert f"Rank {victim} on {error.host} was killed by signal 9" in str(error)


def test_a_killed_mpirun_is_named_and_the_model_can_be_loaded_again(tiny_folder):
    model = exo.load(tiny_folder, ranks=2, restarts=0, transport="mpi")
    error = lose(model, lambda processes: processes[0].parent().kill())
    assert error.rank is None
    assert f"mpirun on {error.host} was killed" in str(error)
    with exo.load(tiny_folder, ranks=2) as model:
        assert exo.models() == [model]
        assert len(model.generate(PROMPT, max_tokens=2, ignore_eos=True).tokens) == 2


def test_a_frozen_rank_is_named(tiny_folder, monkeypatch):
    shorten_timeouts(monkeypatch)
    with exo.load(tiny_folder, ranks=2, restarts=0) as model:
        error = lose(model, lambda processes: processes[1].suspend())
    assert (error.rank, "for 5 s: it is frozen" in str(error)) == (1, True)


def test_unloading_does_not_wait_for_a_frozen_rank(tiny_folder):
    with exo.load(tiny_folder, ranks=2) as model:
        processes = alive(rank.pid for rank in model.ranks)
        processes[0].suspend()
    assert (model.status, alive(processes)) == ("stopped", [])


def test_text_held_back_for_a_stop_string_survives_the_loss(tmp_path):
    with exo.load(write_scripted(tmp_path / "held", {"1": ["ab"]}, context=10**6), restarts=0) as model:
        stream = model.stream("1", stop="ab" + "</s>" * 200 + "!", ignore_eos=True)
        assert next(stream).text == ""
        os.kill(model.ranks[0].pid, signal.SIGKILL)
        with pytest.raises(exo.RankError) as caught:
            stream.result()
    partial = caught.value.partial
    assert partial.text == "ab" + "</s>" * (len(partial.tokens) - 1)


def test_a_models_own_code_needs_trust(faulty_folder):
    with pytest.raises(exo.LoadError, match="trust_remote_code"):
        exo.load(faulty_folder)


def test_a_failure_in_a_step_is_only_that_requests(faulty_folder):
    with exo.load(faulty_folder, split=[2, 1, 1], restarts=0, trust_remote_code=True) as model:
        alone = model.generate(PROMPT, max_tokens=60, ignore_eos=True)
        bystander = model.stream(PROMPT, max_tokens=60, ignore_eos=True)
        with pytest.raises(exo.RequestError, match=r"(?s)failed on rank 1.*faulty\.py.*ZeroDivisionError"):
            model.generate([1, faulty.RAISES] + [1] * 2000)
        with pytest.raises(exo.RequestError, match="not finite"):
            model.generate([1, faulty.OVERFLOWS])
        assert bystander.result().tokens == alone.tokens
        model.clear_prefixes()
        eventually(lambda: not any(rank.cache_bytes for rank in model.ranks))

        with pytest.raises(exo.RankError, match=r"(?s)Rank 1 .* signal 11.*faulty\.py"):
            model.generate([1, faulty.CRASHES])


def test_a_step_that_never_ends_is_shown_ended_and_not_replayed(faulty_folder):
    with exo.load(faulty_folder, ranks=2, trust_remote_code=True, step_timeout=3) as model:
        stream = model.stream([1, faulty.HANGS])
        eventually(lambda: loading.listing()[0].ranks[1].stalled_seconds)
        with pytest.raises(exo.RankError, match=r"Rank 1 .* stalled.*step_timeout"):
            stream.result()
        assert model.status == "restarting"
        assert len(model.generate(PROMPT, max_tokens=2, ignore_eos=True).tokens) == 2


OWNER = """
import sys, time
import exo_jupyter as exo

print("starting", flush=True)
model = exo.load(sys.argv[1], ranks=2, transport=sys.argv[2])
stream = model.stream([1], ignore_eos=True)
print("ready", flush=True)
sys.stdin.readline()
"""


@pytest.mark.parametrize(
    ("fate", "transport"),
    [
        pytest.param(fate, transport, marks=[] if transport == in_ci else pytest.mark.exhaustive)
        for fate, in_ci in {
            "exits": "encrypted",
            "killed": "mpi",
            "killed while loading": "encrypted",
            "killed with its reaper": "mpi",
        }.items()
        for transport in ("mpi", "encrypted", *["ucx"] * (sys.platform == "linux"))
    ],
)
def test_nothing_outlives_its_owner(tiny_folder, fate, transport):
    def ranks():
        return [each for each in descendants(owner.pid) if is_rank(each)]

    command = [sys.executable, "-c", OWNER, tiny_folder, transport]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        assert owner.stdout.readline() == "starting\n"
        if fate != "killed while loading":
            assert owner.stdout.readline() == "ready\n"
        eventually(lambda: len(ranks()) == 2)
        processes = descendants(owner.pid)
        scratches = [Path(rank.environ()["EXO_JUPYTER_RENDEZVOUS"]).parent for rank in ranks()]
        assert all(map(Path.exists, scratches))
        reaper = next(each for each in ranks()[0].parents() if "exo_jupyter.agent.reaper" in each.cmdline())
        its_scratch = reaper.cmdline()[6]
        if fate == "killed":
            ranks()[1].suspend()  # so that it cannot leave by itself
        if fate == "killed with its reaper":
            psutil.Process(owner.pid).suspend()
            reaper.kill()
        if fate != "exits":
            owner.kill()
    eventually(lambda: not alive(processes), 15)
    if fate == "killed with its reaper":
        shutil.rmtree(its_scratch)
    assert not any(map(Path.exists, scratches))


def is_rank(process):
    try:
        return process.cmdline()[4:5] == ["exo_jupyter.rank"]
    except psutil.Error:
        return False
