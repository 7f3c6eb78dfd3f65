"""What callers are told when hosts and links fail. The campaign covers recovery from every kind of fault."""

import psutil
import pytest

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.conformance import checkpoints
from tests.campaign.faults import job_processes
from tests.support.lab import UCX_OVER_TCP
from tests.support.processes import SHORT_TIMEOUTS, eventually

PROMPT = list(range(20))
LONG = {"max_tokens": 700, "ignore_eos": True, "temperature": 1.0, "seed": 5}


@pytest.fixture(autouse=True)
def manager(lab, request):
    """A lost host or link is waited out: in the exhaustive tests, for as long as a user would."""
    kind = request.getfixturevalue("kind") if "kind" in request.fixturenames else "host"
    is_short = kind in ("host", "link") and not request.node.get_closest_marker("exhaustive")
    with lab.manager(UCX_OVER_TCP | (SHORT_TIMEOUTS if is_short else {})):
        yield
    eventually(lambda: not job_processes(lab))


def kill_daemon(lab, model):
    psutil.Process(model.ranks[1].pid).parent().kill()


FAULTS = {
    "rank": (
        lambda lab, model: psutil.Process(model.ranks[1].pid).kill(),
        "Rank 1 on attic (was killed by signal 9|ended abruptly)",
    ),
    "daemon": (kill_daemon, "Rank 1 on attic lost Open MPI's daemon, which was killed"),
    "host": (lambda lab, model: lab.partition(lab.attic), "Rank 1 on attic was lost with its host"),
    "link": (
        lambda lab, model: lab.partition(lab.attic, lab.studio),
        "(?s)(?=.*attic)(?=.*me@studio).*their link is down",
    ),
}


@pytest.mark.filterwarnings("ignore:.*listens on every interface")
@pytest.mark.parametrize(
    ("kind", "transport"),
    [
        *((kind, "encrypted") for kind in ("rank", "host", "link")),
        ("daemon", "mpi"),
        *(pytest.param(kind, "mpi", marks=pytest.mark.exhaustive) for kind in ("rank", "host", "link")),
        *(pytest.param(kind, "ucx", marks=pytest.mark.exhaustive) for kind in FAULTS),
    ],
)
def test_without_restarts_the_caller_gets_the_cause_and_the_partial_reply(lab, tiny_folder, kind, transport):
    fault, message = FAULTS[kind]
    with exo.load(tiny_folder, hosts="me@studio,attic", ranks=2, restarts=0, transport=transport) as model:
        stream = model.stream(PROMPT, ignore_eos=True)
        first = next(stream)
        fault(lab, model)
        with pytest.raises(exo.RankError, match=message) as caught:
            stream.result()
    assert caught.value.partial.tokens[:1] == first.tokens
    assert caught.value.host == ["me@studio", "attic"][caught.value.rank]


@pytest.mark.exhaustive
def test_a_firewall_between_two_hosts_fails_the_load_with_both_names(lab, tiny_folder):
    lab.partition(lab.attic, lab.studio)
    with pytest.raises(exo.LoadError, match=r"(?s)(?=.*attic)(?=.*me@studio).*firewall"):
        exo.load(tiny_folder, hosts="me@studio,attic", ranks=2)


def test_a_stream_carries_on_without_a_lost_host(lab, tiny_folder):
    with exo.load(tiny_folder, hosts="me@studio,localhost,attic", ranks=3, threads=1) as model:
        expected = model.generate(PROMPT, **LONG)
        stream = model.stream(PROMPT, **LONG)
        chunks = [next(stream) for _ in range(10)]
        lab.studio.power_off()
        with pytest.warns(exo.RestartWarning, match="Rank 0 on me@studio was lost"):
            chunks += stream
        assert [token for chunk in chunks for token in chunk.tokens] == expected.tokens
        assert "".join(chunk.text for chunk in chunks) == expected.text
        assert [rank.host for rank in model.ranks] == ["localhost", "attic"]


@pytest.mark.exhaustive
def test_a_host_that_the_model_needs_is_waited_for_but_not_for_ever(lab, tmp_path):
    folder = checkpoints.write_random(tmp_path / "large", hidden=1024, layers=4, context=256)  # 150 MB
    hosts = [exo.Host("localhost", memory="360MB"), exo.Host("attic", memory="250MB")]
    with exo.load(folder, hosts=hosts, restarts=2) as model:
        assert len(model.ranks) == 2
        lab.partition(lab.attic)
        eventually(lambda: sum("short of memory" in line.text for line in loading.logs("large")) >= 2, 90)
        lab.heal()
        assert len(model.generate(PROMPT, max_tokens=2, ignore_eos=True).tokens) == 2

        lab.attic.power_off()
        with pytest.warns(exo.RestartWarning), pytest.raises(exo.RankError) as caught:
            model.generate(PROMPT)
        assert model.status == "failed"
    assert (caught.value.rank, caught.value.host) == (1, "attic")
    assert all(words in str(caught.value) for words in ("lost with its host", "short of memory"))
