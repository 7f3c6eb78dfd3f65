"""A real Jupyter server with real kernels."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import psutil
import pytest

from tests.support.jupyter import Server
from tests.support.processes import alive, descendants, eventually

MODELS = "exo/api/models"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(server, tiny_folder):
    """The model "tiny", loaded by a kernel that is gone."""
    with server.kernel() as kernel:
        assert not kernel.run(f"import exo_jupyter as exo; exo.load({str(tiny_folder)!r}, ranks=2)").error
    return lambda: server.request("GET", f"{MODELS}/tiny").json()


@pytest.mark.parametrize(
    ("method", "path"), [("GET", ""), ("POST", ""), ("GET", "/tiny"), ("DELETE", "/tiny")]
)
def test_every_route_needs_the_token_and_changes_need_execute(server, shared, method, path):
    assert server.request(method, MODELS + path, headers={}).status_code == 403
    reader = {"Authorization": server.headers["Authorization"]}
    assert server.request(method, MODELS + path, headers=reader).status_code == (
        200 if method == "GET" else 403
    )


def test_a_script_that_the_server_did_not_start_connects_to_it(server, shared):
    code = "import exo_jupyter as exo; print(exo.connect().url, exo.get('tiny').ranks[0].pid)"
    environment = os.environ | {"XDG_CONFIG_HOME": str(server.root / "config")}
    said = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert said.split() == [server.url, str(shared()["ranks"][0]["pid"])]


def test_a_model_is_loaded_listed_and_unloaded(server, tiny_folder):
    name = "100% mine"
    body = {"source": str(tiny_folder), "name": name, "split": [1, 3]}
    loaded = server.request("POST", MODELS, json=body)
    assert (loaded.status_code, loaded.json()["status"]) == (201, "ready")
    ranks = loaded.json()["ranks"]
    assert [(rank["start"], rank["stop"]) for rank in ranks] == [(0, 1), (1, 4)]
    assert name in [model["name"] for model in server.request("GET", MODELS).json()["models"]]
    assert server.request("POST", MODELS, json=body).status_code == 200
    assert server.request("POST", MODELS, json=body | {"split": [2, 2]}).status_code == 409

    path = f"{MODELS}/{quote(name)}"
    assert server.request("DELETE", path).status_code == 204
    assert not alive(rank["pid"] for rank in ranks)
    missing = server.request("GET", path)
    assert (missing.status_code, f"No model named {name!r}" in missing.json()["message"]) == (404, True)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "must be a JSON object"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"source": "\xff"}', 400, "must be a JSON object"),
        pytest.param(b'{"split":' + b"[" * 30_000, 400, "must be a JSON object", id="nested"),
        pytest.param(b" " * 100_000, 413, "limit is 65,536", id="large"),
        (b"{}", 400, "source must be a Hub id or a folder"),
        (b'{"source": "a/b", "ranks": 0}', 400, "ranks must be"),
        (b'{"source": "/usr"}', 422, "no config.json"),
    ],
)
def test_a_bad_load_is_explained(server, body, status, message):
    response = server.request("POST", MODELS, data=body)
    assert (response.status_code, message in response.json()["message"]) == (status, True)


def submit_together(kernels):
    """Fifty times, on the same tick of the clock. Each must get the answer that it gets alone."""
    asks = [
        f"model.generate({[n + 5] * 9}, max_tokens=6, temperature=0, ignore_eos=True).tokens" for n in (0, 9)
    ]
    alone = [kernel.value(ask) for kernel, ask in zip(kernels, asks, strict=True)]
    assert alone[0] != alone[1]
    loop = "import time; answers = [time.sleep(-time.time() % 0.04) or {} for _ in range(50)]"
    for messages in [kernel.start(loop.format(ask)) for kernel, ask in zip(kernels, asks, strict=True)]:
        list(messages)
    assert [kernel.value("answers") for kernel in kernels] == [[answer] * 50 for answer in alone]


def test_kernels_share_the_servers_ranks_even_at_the_same_instant_and_stay_light(server, shared):
    pids = [rank["pid"] for rank in shared()["ranks"]]
    assert set(alive(pids)) <= descendants(server.process.pid)
    with server.kernel() as first, server.kernel() as second:
        for kernel in (first, second):
            kernel.run("%load_ext exo_jupyter\nimport sys, exo_jupyter as exo; model = exo.get('tiny')")
            assert kernel.value("[rank.pid for rank in model.ranks]") == pids
        ask = "model.generate('Hi', max_tokens=5, ignore_eos=True).tokens"
        assert first.value(ask) == second.value(ask)
        submit_together([first, second])
        assert first.value("sorted({'mlx', 'mpi4py', 'numba', 'transformers'} & set(sys.modules))") == []
    libraries = (
        " ".join(each.path for each in psutil.Process(server.process.pid).memory_maps())
        if psutil.LINUX
        else ""
    )
    assert not any(name in libraries for name in ("libmlx", "libmpi", "llvmlite", "tokenizers"))


@pytest.mark.parametrize("prompt", ["[1]", "[1] * 190_000"], ids=["decoding", "reading a long prompt"])
def test_a_kernel_restart_stops_its_request_and_keeps_the_model(server, shared, prompt):
    server.request("DELETE", "exo/api/models/tiny/prefixes").raise_for_status()  # earlier tests left them
    before = shared()
    with server.kernel() as kernel:
        kernel.run("import exo_jupyter as exo")
        kernel.start(f"exo.get('tiny').generate({prompt}, max_tokens=100_000, ignore_eos=True)")
        eventually(lambda: shared()["ranks"][1]["steps"] > before["ranks"][1]["steps"] + 5)
        assert shared()["requests"] == 1
        kernel.restart()

        eventually(
            lambda: not shared()["requests"] and not any(r["cache_bytes"] for r in shared()["ranks"]), 10
        )
        assert [rank["pid"] for rank in shared()["ranks"]] == [rank["pid"] for rank in before["ranks"]]
        assert kernel.value("len(__import__('exo_jupyter').get('tiny').score('Hi'))") == 2


@pytest.mark.parametrize("fate", [signal.SIGTERM, signal.SIGKILL])
def test_the_ranks_end_with_the_server(tmp_path, tiny_folder, fate):
    with Server(tmp_path) as server:
        server.request("POST", MODELS, json={"source": str(tiny_folder), "ranks": 2}).raise_for_status()
        processes = descendants(server.process.pid)
        assert len(processes) == 5  # a reaper, mpirun, the ranks and the text worker
        server.process.send_signal(fate)
        server.process.wait(30)
        eventually(lambda: not alive(processes), 15 if fate == signal.SIGKILL else 0)


def test_a_launcher_that_sleeps_for_ever_holds_nothing_up(tmp_path, tiny_folder):
    launcher = tmp_path / "mpirun"
    launcher.write_text("#!/bin/sh\necho waiting for Godot; exec sleep 3600\n")
    launcher.chmod(0o755)
    notebook = {
        "type": "notebook",
        "content": {"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5},
    }
    with (
        Server(tmp_path, environment={"EXO_JUPYTER_MPIRUN": str(launcher)}) as server,
        ThreadPoolExecutor() as threads,
    ):
        loading = threads.submit(
            server.request, "POST", MODELS, json={"source": str(tiny_folder), "ranks": 2}
        )
        eventually(lambda: server.request("GET", f"{MODELS}/tiny").json().get("ranks"))
        assert server.request("PUT", "api/contents/saved.ipynb", json=notebook).status_code == 201
        assert not loading.done()
        assert server.request("DELETE", f"{MODELS}/tiny").status_code == 204
        assert (loading.result().status_code, descendants(server.process.pid)) == (422, set())
