"""`exo.connect`, with real Managers that are listed as a server lists its own."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.client.rpc import connection
from exo_jupyter.cluster.service import Service
from exo_jupyter.protocol.server_list import ServerEntry, add_server, read_servers, servers_folder

pytestmark = pytest.mark.ranks_in_threads

FIXTURE = Path(__file__).parents[1] / "fixtures" / "server-v1.json"


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_shared", None)
    with mock.patch.dict(os.environ, XDG_CONFIG_HOME=str(tmp_path / "config")):
        yield


def entry(path, port=8000, **changed):
    fields = {"kind": "serve", "url": f"http://127.0.0.1:{port}/", "port": port, "pid": os.getpid()}
    fields |= {"hostname": socket.gethostname(), "socket": str(path)}
    return ServerEntry(**fields | {"key_file": f"{os.environ['XDG_CONFIG_HOME']}/{port}.key"} | changed)


@contextlib.contextmanager
def running(port=8000, **changed):
    service = Service()
    service.path = service.submit(service.listen()).result()
    service.file = add_server(entry(service.path, port, **changed))
    try:
        yield service
    finally:
        service.file.unlink(missing_ok=True)
        service.close().result(30)


def refusal(**options):
    with pytest.raises(exo.ExoError) as raised:
        exo.connect(**options)
    return str(raised.value)


def test_without_a_server_it_says_how_to_start_one():
    with pytest.raises(exo.ExoError, match=r"No server of yours runs.*`exo-jupyter serve`") as raised:
        exo.connect()
    assert raised.value.code == "no_server"


def test_among_several_servers_one_must_be_chosen_and_is_then_kept():
    with running(8000), running(8888, kind="jupyter"):
        assert "exo.connect(port=8000) for `exo-jupyter serve`" in refusal()
        assert "exo.connect(port=8888) for the Jupyter server" in refusal()
        assert "No server of yours has port 9" in refusal(port=9)
        assert "port must be" in refusal(port="http://127.0.0.1:8888")
        server, first = exo.connect(port=8888), connection.shared_connection()
        assert server.openai_url == "http://127.0.0.1:8888/exo/v1"
        assert (exo.connect(), connection.shared_connection()) == (server, first)
        key = exo.api_key()
        assert key in Path(os.environ["XDG_CONFIG_HOME"], "8888.key").read_text()
        exo.connect(port=8000)
        assert exo.api_key() != key


def test_servers_that_share_a_port_are_told_apart_by_their_processes():
    with running(pid=11), running(pid=12):
        assert "exo.connect(pid=11)" in refusal(port=8000)
        assert exo.connect(pid=12).pid == 12


def test_a_kernel_never_leaves_its_own_server_unasked_even_if_that_is_not_listed():
    with running(8000), running(8888) as own:
        os.environ["EXO_JUPYTER_SOCKET"] = str(own.path)
        first = connection.shared_connection()
        assert (exo.connect().port, connection.shared_connection()) == (8888, first)
        own.file.unlink()
        assert "already uses the server that started it" in refusal()


def test_models_of_the_process_itself_must_be_unloaded_first(tiny_folder):
    with running() as service:
        with exo.load(tiny_folder) as own:
            assert "has loaded 'tiny' by itself" in refusal()
            assert exo.models() == [own]
        exo.connect()
        exo.load(tiny_folder)
        assert [each.name for each in service.manager.models()] == ["tiny"]


def test_when_the_server_stops_nothing_falls_back_into_the_script_and_a_restart_is_followed(tiny_folder):
    with running():
        exo.connect()
        model = exo.load(tiny_folder)
    with pytest.raises(exo.RankError, match="its server has stopped"):
        model.tokenize("Hi")
    with running(8001), pytest.raises(exo.ExoError, match=r"connected to .*:8000/ .* which has stopped"):
        exo.load(tiny_folder)
    with running(8001), running() as service:
        assert exo.load(tiny_folder).tokenize("Hi")
        assert len(service.manager.models()) == 1
        assert model.status == "stopped"


def test_a_server_of_another_build_is_named(monkeypatch):
    monkeypatch.setattr(connection, "build", lambda: "9.9+updated")
    with running():
        assert "has exo-jupyter 9.9+updated, but `exo-jupyter serve` at http://127.0.0.1:8000/" in refusal()
    assert "EXO_JUPYTER_SOCKET" not in os.environ


def test_a_killed_server_is_named_though_its_pid_lives_on_and_the_next_one_clears_its_entry():
    with running(8001) as other, socket.socket(socket.AF_UNIX) as left:
        left.bind(path := str(other.path.with_name("killed")))
        add_server(entry(path)).rename(stale := servers_folder() / "stale.json")  # in place of `other`'s
        assert "but it was killed or has crashed" in refusal()
        with running(8002):
            assert exo.connect().port == 8002
        assert not stale.exists()


def test_an_entry_without_a_socket_is_cleared_only_if_its_process_on_this_machine_is_gone(tmp_path):
    with subprocess.Popen([sys.executable, "-Sc", ""]) as gone:
        pass
    elsewhere = add_server(entry(tmp_path / "a/manager", pid=gone.pid, hostname="node7"))
    hidden = add_server(entry(tmp_path / "b/manager"))
    add_server(entry(tmp_path / "c/manager", pid=gone.pid))
    assert "on node7, which only that machine can reach" in refusal()
    with running() as service:
        assert set(servers_folder().iterdir()) == {elsewhere, hidden, service.file}


def test_nothing_is_trusted_that_another_user_could_have_made(monkeypatch):
    with running() as service:
        assert [each.stat().st_mode & 0o777 for each in (servers_folder(), service.file)] == [0o700, 0o600]
        service.file.chmod(0o620)
        assert "another user could have written it" in refusal()
        service.file.chmod(0o600)
        service.path.parent.chmod(0o777)
        assert "is not private to you" in refusal()
        service.path.parent.chmod(0o700)
        assert exo.connect()
        monkeypatch.setattr(os, "getuid", lambda: service.file.stat().st_uid + 1)
        assert "another user could have written it" in refusal()


def test_an_entry_of_version_1_is_read_and_a_later_one_is_named():
    with running(1) as service:
        stored = json.loads(FIXTURE.read_text()) | {"socket": str(service.path)}
        assert json.loads(service.file.read_text()).keys() == stored.keys()
        service.file.write_text(json.dumps(stored | {"version": 2}))
        assert "version 2, which needs a newer exo-jupyter" in refusal()
        service.file.write_text(json.dumps(stored))
        assert repr(exo.connect()) == "<Server 'serve' at http://127.0.0.1:8642/, process 4242>"


def test_a_damaged_entry_hides_no_other_server():
    stored = json.loads(FIXTURE.read_text())
    values = st.none() | st.integers() | st.text() | st.just("/tmp/\0/x") | st.just("/x" * 3000)
    changes = st.dictionaries(st.sampled_from(sorted(stored)), values, min_size=1)

    @given(st.binary() | changes.map(lambda changed: json.dumps(stored | changed).encode()))
    def check(data):
        damaged.write_bytes(data)
        found = read_servers()
        assert ([each.port for each in found.running], len(found.problems)) == ([8000], 1)

    with running():
        (damaged := servers_folder() / "damaged.json").touch(0o600)
        check()


def test_a_relative_hub_cache_is_the_scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.environ["HF_HUB_CACHE"] = "models"
    assert loading.hub_settings()["HF_HUB_CACHE"] == str(tmp_path / "models")
