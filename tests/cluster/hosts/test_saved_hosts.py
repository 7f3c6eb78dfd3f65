"""The saved list, through the client. Nothing here connects to a host."""

import codecs
import errno
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from exo_jupyter import Host, LoadError
from exo_jupyter.client import hosts
from exo_jupyter.cluster.hosts.saved_hosts import are_the_same, resolve, saved_path
from exo_jupyter.cluster.hosts.slurm import NodeResources
from exo_jupyter.config.load_options import load_options
from exo_jupyter.protocol.hosts import SlurmAllocation

VERSION_1 = (Path(__file__).parents[2] / "fixtures/hosts-v1.json").read_bytes()
STUDIO = Host("me@studio.local", "~/venvs/exo é/bin/python", ("-p", "2222"), 48_000_000_000, 2)
SAVED = (STUDIO, Host("localhost", memory=8_000_000_000), Host("lab"))


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    saved_path().parent.mkdir()
    saved_path().write_bytes(VERSION_1)
    return saved_path()


@pytest.mark.parametrize(
    "text",
    [VERSION_1, codecs.BOM_UTF8 + VERSION_1.replace(b"\n", b"\r\n"), VERSION_1.decode().encode("utf-16")],
    ids=["", "Windows", "PowerShell"],
)
def test_version_1_opens_whole(file, text):
    file.write_bytes(text)
    assert hosts.saved() == SAVED


@pytest.mark.parametrize("name", ["Localhost", "127.0.0.1", " localhost ", socket.gethostname().upper()])
@pytest.mark.parametrize("memory", ["8GB", "8 gb", "8000000000", 8e9])
def test_a_list_edited_by_hand_is_read_as_hosts_add_reads_it(file, name, memory):
    studio = {"address": STUDIO.address, "python": STUDIO.python, "ssh_options": "-p 2222", "slots": "2"}
    entries = [studio | {"memory": "48GB"}, "localhost", "lab", {"address": name, "memory": memory}]
    file.write_text(json.dumps({"version": 1, "hosts": entries}))
    assert hosts.saved() == SAVED
    assert resolve(None) == [SAVED[1], STUDIO, Host("lab")]
    assert hosts.remove(name.strip()) == (STUDIO, Host("lab"))


def test_this_machine_keeps_its_name_for_others_that_share_the_list(file):
    file.write_text(json.dumps({"version": 1, "hosts": [socket.gethostname()]}))
    assert hosts.add(Host("lab")) == (Host("localhost"), Host("lab"))
    assert json.loads(file.read_text())["hosts"][0] == {"address": socket.gethostname()}


def test_a_name_of_this_machine_means_it_unless_a_saved_host_has_that_name():
    named = load_options({"source": "a/b", "hosts": ["127.0.0.1", socket.gethostname(), "lab"]}).hosts
    assert resolve(named) == [Host("localhost", memory=8_000_000_000, slots=2), Host("lab")]
    assert are_the_same(named[:1], (Host("localhost"),))
    hosts.add(tunnel := Host("127.0.0.1", ssh_options=["-p", "2222"]))
    assert resolve(named) == [tunnel, *SAVED[1:]]
    assert not are_the_same(named[:1], (Host("localhost"),))


def test_a_new_list_is_written_as_version_1(file):
    file.unlink()
    file.parent.rmdir()
    assert hosts.saved() == ()
    for host in SAVED:
        hosts.add(host)
    assert file.read_bytes() == VERSION_1


def test_adding_replaces_in_place_and_removing_keeps_the_rest():
    assert hosts.add(Host(STUDIO.address)) == (Host(STUDIO.address), *SAVED[1:])
    assert hosts.add(Host(socket.gethostname())) == (Host(STUDIO.address), Host("localhost"), Host("lab"))
    assert hosts.remove("localhost") == hosts.saved() == (Host(STUDIO.address), Host("lab"))
    with pytest.raises(LoadError, match=r"'attic' is not a saved host.*me@studio\.local, lab"):
        hosts.remove("attic")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"", "truncated"),
        (VERSION_1[:100], "truncated"),
        (b"\xff\xfe\0", "decode"),
        (b'{"version": 2, "machines": {}}', "version 2, which needs a newer exo-jupyter"),
        (b'{"hosts": []}', "version"),
        (VERSION_1.replace(b'"slots"', b'"slot"'), "unknown field `slot`"),
        (VERSION_1.replace(b'"lab"', b'"-lab"'), "not a host name"),
        (VERSION_1.replace(b"48000000000", b'"lots"'), "a size such as '12GB'"),
    ],
    ids=["empty", "cut", "binary", "newer", "unversioned", "misspelt", "bad name", "bad size"],
)
def test_a_file_that_cannot_be_read_is_named_and_never_overwritten(file, text, reason):
    file.write_bytes(text)
    for call in (hosts.saved, lambda: hosts.add(Host("attic")), lambda: hosts.remove("lab"), hosts.doctor):
        with pytest.raises(LoadError, match=reason) as raised:
            call()
        assert str(file) in str(raised.value)
    assert file.read_bytes() == text


def test_a_full_disk_loses_nothing(file, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(LoadError, match=r"cannot be saved.*No space"):
        hosts.add(Host("attic"))
    assert file.read_bytes() == VERSION_1
    assert {path.name for path in file.parent.iterdir()} == {"hosts.json", "hosts.lock"}


def test_adds_from_threads_and_from_another_process_are_all_kept():
    program = (
        "from exo_jupyter import Host; from exo_jupyter.cluster.hosts.saved_hosts import add_saved; "
        "print(flush=True); [add_saved(Host(f'b{n}')) for n in range(30)]"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(hosts.add, [Host(f"a{n}") for n in range(30)]))
    assert set(hosts.saved()) == {*SAVED, *(Host(f"{side}{n}") for side in "ab" for n in range(30))}


def test_a_linked_file_stays_a_link(file, tmp_path):
    file.symlink_to(file.rename(tmp_path / "dotfile"))
    hosts.add(Host("attic"))
    assert file.is_symlink()
    assert "attic" in (tmp_path / "dotfile").read_text()


def test_by_default_this_machine_comes_first_with_its_saved_settings(file):
    assert resolve(None) == [SAVED[1], STUDIO, Host("lab")]
    file.unlink()
    assert resolve(None) == [Host("localhost")]


def test_a_named_host_takes_only_what_it_leaves_unset_from_its_entry():
    given = [
        Host("attic"),
        Host(STUDIO.address, python="/opt/python", memory="1GB"),
        Host("lab", ssh_options=["-4"]),
    ]
    assert resolve(given) == [
        given[0],
        Host(STUDIO.address, "/opt/python", ("-p", "2222"), 10**9, 2),
        given[2],
    ]


def test_a_slurm_node_takes_its_saved_settings_within_the_jobs_memory(monkeypatch):
    shares = {
        "localhost": NodeResources(0, 0),
        "n1": NodeResources(10**10, 0),
        "n2": NodeResources(10**11, 0),
        "n3": NodeResources(0, 0),
    }
    monkeypatch.setattr("exo_jupyter.cluster.hosts.saved_hosts.read_job", {7: shares}.__getitem__)
    hosts.add(Host("n1", "/opt/python", ("-4",), memory="50GB"))
    hosts.add(Host("n2", memory="50GB", slots=2))
    assert resolve(SlurmAllocation(7)) == [
        SAVED[1],
        Host("n1", "/opt/python", memory="9GB", slurm_job=7),
        Host("n2", memory="50GB", slots=2, slurm_job=7),
        Host("n3", slurm_job=7),
    ]
    with pytest.raises(LoadError, match="does not last"):
        hosts.add(Host("n3", slurm_job=7))
