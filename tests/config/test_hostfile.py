import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exo_jupyter import Host, LoadError
from exo_jupyter.config.hostfile import parse_hostfile, read_hosts
from exo_jupyter.protocol.hosts import SlurmAllocation

CLEAN = (Host("localhost"), Host("me@studio", slots=2), Host("10.0.0.3"))
ENTRIES = [
    {"ssh": name, "ips": [], "rdma": []} for name in ("localhost", "me@studio", "me@studio", "10.0.0.3")
]
MESSY = "# café\r\n\r\n  localhost  # here\r\nme@studio\tSlots = 2 max_slots=8\r\n10.0.0.3"


@pytest.mark.parametrize(
    "data",
    [
        b"localhost\nme@studio slots=2\n10.0.0.3\n",
        b"localhost\rme@studio\rme@studio\r10.0.0.3",
        *(MESSY.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        json.dumps(ENTRIES).encode("utf-8-sig"),
        json.dumps({"backend": "ring", "envs": [], "hosts": ENTRIES}, indent=2).encode(),
    ],
)
def test_every_spelling_of_a_hostfile_gives_the_same_hosts(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    assert read_hosts(tmp_path / "hosts") == read_hosts(str(tmp_path / "hosts")) == CLEAN


def test_lists_and_commas():
    assert read_hosts("localhost, me@studio,me@studio ,10.0.0.3") == CLEAN
    assert read_hosts(["localhost", {"address": "me@studio", "slots": 2}, Host("10.0.0.3")]) == CLEAN
    assert parse_hostfile(b"lab port=2222") == [Host("lab", ssh_options=["-p", "2222"])]
    assert [Host("a", memory=size).memory for size in ("1.5 GB", "2GiB", 3e9)] == [
        1_500_000_000,
        2**31,
        3 * 10**9,
    ]


@pytest.mark.parametrize(
    "name", ["-oProxyCommand=x", "a;b", "a b", "me@-x", "$(x)", "a\n", "", "a@b@c", "a:22"]
)
def test_what_is_not_a_name_is_refused(name):
    with pytest.raises(LoadError, match="is not a host name"):
        read_hosts([name])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\nb c\n", "line 2: 'c' is not understood"),
        (b"a slots=0", "line 1: slots must be"),
        (b"\n\n-x\n", "line 3: '-x' is not a host name"),
        (b"# nothing", "No host is chosen"),
        (b'[{"host": "a"}]', 'entry 1 has no "ssh"'),
        (b'[{"ssh": "a"},]', "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="nested"),
        pytest.param(b"a\n" * 10**6, "limit of 1 MiB", id="large"),
        (b"a\na port=2", "given twice"),
    ],
)
def test_a_bad_hostfile_is_explained(tmp_path, data, message):
    (tmp_path / "hosts").write_bytes(data)
    with pytest.raises(LoadError, match=message):
        read_hosts(tmp_path / "hosts")


def test_slurm_is_the_allocation_unless_it_is_a_file_or_in_a_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    assert read_hosts("slurm") == SlurmAllocation(42)
    assert read_hosts(["slurm"]) == (Host("slurm"),)
    assert read_hosts("localhost,slurm") == (Host("localhost"), Host("slurm"))
    (tmp_path / "slurm").write_text("lab")
    assert read_hosts("slurm") == (Host("lab"),)


@pytest.mark.parametrize(
    ("job", "message"), [("", r"is in none.*sbatch or salloc.*\['slurm'\]"), ("1 -w x", "number of a job")]
)
def test_slurm_outside_an_allocation_is_explained(monkeypatch, job, message):
    monkeypatch.setenv("SLURM_JOB_ID", job)
    with pytest.raises(LoadError, match=message):
        read_hosts("slurm")


@pytest.mark.parametrize(
    "settings", [{"address": "localhost"}, {"address": "me@n1"}, {"ssh_options": ["-4"]}, {"slurm_job": "1"}]
)
def test_what_slurm_cannot_honour_is_refused(settings):
    with pytest.raises(LoadError, match="slurm_job"):
        read_hosts([{"address": "n1", "slurm_job": 1} | settings])


def test_a_missing_hostfile_is_not_taken_for_a_host():
    with pytest.raises(LoadError, match=r"hostfile 'hosts\.json' cannot be read"):
        read_hosts("hosts.json")


@given(
    st.dictionaries(st.from_regex(r"([a-z]{1,4}@)?[a-z][a-z0-9.-]{0,8}", fullmatch=True), st.integers(1, 64)),
    st.sampled_from(["\n", "\r\n", "\n\n", " # note\n", "\t\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_is_written_is_read_back(slots, ending, encoding):
    text = "".join(f"{name} slots={count}{ending}" for name, count in slots.items())
    assert parse_hostfile(text.encode(encoding)) == [Host(name, slots=count) for name, count in slots.items()]


@given(st.binary() | st.text('ab-@;= 1#\n[]{}":slot').map(str.encode))
def test_any_bytes_give_safe_names_or_a_load_error(data):
    with contextlib.suppress(LoadError):
        for host in parse_hostfile(data):
            assert host.address[0] != "-"
            assert not set(host.address) & set(" ;\"'\n")
