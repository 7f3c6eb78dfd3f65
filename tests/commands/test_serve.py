"""`exo-jupyter serve` in a process of its own, with real scripts and HTTP clients."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import requests

from exo_jupyter.commands.cli import main
from tests.support.in_process import startup_code
from tests.support.processes import alive, descendants, eventually

pytestmark = pytest.mark.ranks_in_threads

# See support/jupyter.py for the first line.
MAIN = (
    "import sys; sys.modules['rfc3987_syntax'] = None\n{}\n"
    "from exo_jupyter.commands.cli import main; sys.exit(main())"
)
EXPOSING = {"ServerApp": {"ip": "0.0.0.0", "base_url": "/x/"}, "IdentityProvider": {"token": ""}}


@contextlib.contextmanager
def serve(home, *words):
    """For a user whose Jupyter config would expose a server."""
    (home / "jupyter_server_config.json").write_text(json.dumps(EXPOSING))
    homes = dict.fromkeys(("XDG_CONFIG_HOME", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR"), str(home))
    command = [sys.executable, "-c", MAIN.format(startup_code()), "serve", "--port", "0", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | homes, **pipes) as process:
        try:
            said = "".join(process.stdout.readline() for _ in range(4 + bool(words)))
            url, port = re.search(r"Serving at (http://127.0.0.1:(\d+)/)", said).groups()
            yield SimpleNamespace(process=process, said=said, url=url, port=port, home=home, homes=homes)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_folder):
    with serve(tmp_path_factory.mktemp("serve"), str(tiny_folder), "--name", "first") as server:
        yield server


def script(server, folder, code):
    command = [sys.executable, "-c", f"import exo_jupyter as exo; exo.connect()\n{code}"]
    done = subprocess.run(command, cwd=folder, env=os.environ | server.homes, capture_output=True, text=True)
    assert not done.stderr
    return done.stdout.strip()


def token(server):
    return json.loads((server.home / f"jpserver-{server.process.pid}.json").read_text())["token"]


def get(server, path, secret="", **headers):
    return requests.get(server.url + path, headers={"Authorization": f"Bearer {secret}", **headers})


@pytest.mark.slow
def test_a_model_outlives_a_killed_script_whose_caches_and_requests_do_not(server, tiny_folder):
    load = "model = exo.load('./tiny'); print(model.ranks[0].pid, flush=True)\n"
    work = "cache = model.prefill('Hi'); stream = model.stream('Hi', ignore_eos=True); next(iter(stream))\n"
    first = script(server, tiny_folder.parent, f"{load}{work}import os; os.kill(os.getpid(), 9)")

    def is_idle():
        info = get(server, "exo/api/models/tiny", token(server)).json()
        return (info["status"], info["requests"], info["held_caches"]) == ("ready", 0, 0)

    eventually(is_idle)
    heavy = "{'jupyter_server', 'IPython', 'huggingface_hub', 'zmq', 'pydantic', 'exo_jupyter.cluster'}"
    second = script(server, tiny_folder.parent, f"{load}import sys; print({heavy} & set(sys.modules))")
    assert second == f"{first}\nset()"


@pytest.mark.slow
def test_it_serves_only_our_routes_on_loopback_and_the_key_opens_only_v1(server):
    key = script(server, server.home, "print(exo.api_key())")
    assert "first" in [each["id"] for each in get(server, "exo/v1/models", key).json()["data"]]
    assert get(server, "exo/v1/models").status_code == 401
    assert get(server, "exo/v1/models", key, Host="example.org").status_code == 403
    assert get(server, "exo/api/models", key).status_code == 403
    for path in ("api/kernels", "api/contents", "api/terminals"):
        assert get(server, path, token(server)).status_code == 404
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [tuple(each.laddr) for each in sockets if each.status == "LISTEN"] == [
        ("127.0.0.1", int(server.port))
    ]
    for secret in (key, token(server)):
        assert secret not in server.said
        files = [path for path in server.home.rglob("*.json") if secret in path.read_text()]
        assert [path.stat().st_mode & 0o777 for path in files] == [0o600]


@pytest.mark.slow
def test_a_second_serve_is_sent_to_the_first(server, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(server.home))
    for words in ([], ["--port", server.port]):
        assert main(["serve", *words]) == 1
        assert f"already `exo-jupyter serve` at {server.url}" in capsys.readouterr().err


def stops_cleanly(server, stop):
    processes = descendants(server.process.pid)
    assert processes
    stop()
    assert server.process.wait(60) == 0
    assert alive(processes) == []
    assert "Traceback" not in server.process.stdout.read()
    assert [*server.home.glob("jpserver-*"), *server.home.glob("exo-jupyter/servers/*")] == []


@pytest.mark.slow
def test_its_models_and_its_entry_end_with_it(server):
    """The last test to use this server."""
    assert f"`kill {server.process.pid}`" in server.said
    stops_cleanly(server, server.process.terminate)


@pytest.mark.exhaustive
@pytest.mark.ranks_in_processes
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, "api/shutdown"])
def test_real_ranks_end_however_it_is_stopped(tmp_path, tiny_folder, how):
    def stop():
        if isinstance(how, str):  # as `jupyter server stop` does
            requests.post(server.url + how, params={"token": token(server)}).raise_for_status()
        else:
            server.process.send_signal(how)

    with serve(tmp_path, str(tiny_folder)) as server:
        stops_cleanly(server, stop)


@pytest.mark.exhaustive
def test_a_model_that_cannot_be_loaded_ends_it(tmp_path):
    with serve(tmp_path, str(tmp_path)) as server:
        assert server.process.wait(60) == 1
        assert server.said.splitlines()[-1].startswith("exo-jupyter: ")
        assert not list(tmp_path.glob("exo-jupyter/servers/*"))


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(port := taken.getsockname()[1])]) == 1
    assert f"Port {port} cannot be used (another program has it)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--port", "70000"], "--port must be"),
        (["--ranks", "2"], "--ranks is for a model"),
        (["./no/such/folder"], "There is no folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_listens(capsys, words, expected):
    assert main(["serve", *words]) == 2
    assert expected in capsys.readouterr().err
