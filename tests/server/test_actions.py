"""An action applies to what was shown, runs once and leaves its failure. A Hub on loopback holds loads up."""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from exo_jupyter.conformance import checkpoints
from exo_jupyter.protocol.files import own_cache
from tests.support.hub import REPOSITORY, Hub
from tests.support.jupyter import Server
from tests.support.processes import eventually

MODELS, MODEL = "exo/api/models", "exo/api/models/tiny"
# It notes its arguments, and refuses once the file `hang` is gone. It connects to nothing.
SSH = """#!/bin/sh
cd "$(dirname "$0")"; echo "$1 $2" >> logins
while [ -e hang ]; do sleep 0.02; done
echo "Connection refused" >&2; exit 255
"""

pytestmark = [pytest.mark.slow, pytest.mark.ranks_in_threads]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    checkpoints.write_random(home / "root/runs/tiny", context=200_000)
    kernels = own_cache() / "kernels"  # shared, since they take half a minute to compile
    kernels.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / "cache/exo-jupyter").mkdir(mode=0o700, parents=True)
    (home / "cache/exo-jupyter/kernels").symlink_to(kernels)
    (home / "ssh").write_text(SSH)
    (home / "ssh").chmod(0o755)
    return home


@pytest.fixture(scope="module")
def hub(home):
    with contextlib.closing(Hub(home / "root/runs/tiny")) as hub:
        yield hub


@pytest.fixture(scope="module")
def server(home, hub):
    """Its root is not its working directory."""
    environment = {
        "PATH": f"{home}{os.pathsep}{os.environ['PATH']}",
        "XDG_CONFIG_HOME": str(home / "config"),
        "XDG_CACHE_HOME": str(home / "cache"),
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(home / "hf"),
        "HF_HUB_CACHE": str(home / "hf/hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    with Server(home, f"--ServerApp.root_dir={home / 'root'}", environment=environment) as server:
        yield server


@pytest.fixture
def threads():
    threads = ThreadPoolExecutor()
    yield threads
    threads.shutdown(wait=False)  # after a failure, a request may never be answered


@pytest.fixture
def tiny(server):
    """The id of a model that was loaded by the path that the file browser shows."""
    return load(server, "runs/tiny", replace=True).json()["id"]


def load(server, source, **options):
    return server.request("POST", MODELS, json={"source": source} | options)


def snapshot(server, wanted=lambda _: True):
    with server.events() as events:
        return next(filter(wanted, map(json.loads, events)))


def newest_load(server, count):
    return snapshot(server, lambda now: len(now["models"]) == count)["models"][-1]


def refusal(response):
    return response.status_code, response.json()["code"], response.json()["failure"]


def log(server, path):
    return "\n".join(line["text"] for line in server.request("GET", path).json()["lines"])


def test_an_action_on_a_load_that_is_gone_touches_no_other(server, tiny):
    same = server.request("POST", "exo/api/plan", json={"source": "runs/tiny"}).json()["name_in_use"]
    other = server.request("POST", "exo/api/plan", json={"source": "runs/tiny", "context": 99}).json()
    assert same == {"id": tiny, "same": True, "differences": [], "losses": []}
    assert other["name_in_use"] == same | {"same": False, "differences": ["context=None"]}
    assert refusal(load(server, "runs/tiny", context=99)) == (409, "name_in_use", None)

    later = load(server, "runs/tiny", context=99, replace=tiny).json()["id"]
    assert load(server, "runs/tiny", context=99, replace=tiny).json()["id"] == later  # a double-click
    paths = [("GET", each) for each in ("", "/code", "/caches")]
    for method, path in [*paths, ("DELETE", ""), ("DELETE", "/prefixes"), ("POST", "/restart")]:
        assert refusal(server.request(method, f"{MODEL}{path}?id={tiny}")) == (409, "model_changed", None)
    assert refusal(load(server, "runs/tiny", context=98, replace=tiny)) == (409, "model_changed", None)
    assert "was replaced" in log(server, f"{MODEL}/log?id={tiny}")
    assert "was replaced" not in log(server, f"{MODEL}/log?id={later}")

    assert refusal(server.request("DELETE", f"{MODEL}?id={later}&loading=1")) == (409, "model_changed", None)
    assert server.request("DELETE", f"{MODEL}?id={later}").status_code == 204
    again = load(server, "runs/tiny", context=99).json()["id"]  # a kernel's handle would go on with this one
    assert refusal(server.request("DELETE", f"{MODEL}?id={later}")) == (409, "model_changed", None)
    now = snapshot(server)
    assert ([(each["id"], each["restarts"]) for each in now["models"]], now["failures"]) == ([(again, 0)], [])


def test_a_replacement_is_listed_and_is_no_failure_if_cancelled_or_outdone(server, tiny, hub, threads):
    hub.refusals.append(("/api/", 503, {"Retry-After": 600}))
    replacing = threads.submit(load, server, REPOSITORY, replace=tiny)
    old, new = snapshot(server, lambda now: "503" in str(now["models"][-1]["stages"]))["models"]
    assert (old["id"], old["status"], new["replaces"], new["status"]) == (tiny, "ready", tiny, "loading")
    assert new["stages"][0]["activity"] == "the Hub answers HTTP 503; retry 1 of 5 after 600 s"
    assert [each["id"] for each in server.request("GET", MODELS).json()["models"]] == [tiny]
    assert server.request("DELETE", f"{MODEL}?id={new['id']}").status_code == 204
    assert refusal(replacing.result()) == (422, "load_cancelled", None)
    assert newest_load(server, 1)["id"] == tiny

    hub.refusals.append(("/api/", 503, {"Retry-After": 600}))
    replacing = threads.submit(load, server, REPOSITORY, replace=tiny)
    assert load(server, "runs/tiny", context=97, replace=newest_load(server, 2)["id"]).status_code == 201
    assert refusal(replacing.result()) == (422, "load_superseded", None)
    assert snapshot(server)["failures"] == []
    hub.refusals.clear()


def test_failures_stay_each_with_its_own_log_although_the_caller_has_left(server, tiny, home, threads):
    body = {"source": "runs/tiny", "name": "lost", "hosts": ["attic"]}
    (home / "hang").touch()
    with server.posted(MODELS, body):  # the page, until it is reloaded
        newest_load(server, 2)
    (home / "hang").unlink()
    snapshot(server, lambda now: now["failures"])

    with_options = [{"address": "cellar", "ssh_options": ["-i", "secret"]}]
    replaced = load(server, "runs/tiny", hosts=with_options, replace=tiny)
    mistyped = load(server, "runs/tinny")
    weights = home / "root/runs/tiny/model.safetensors"
    written = weights.stat().st_mtime_ns
    os.utime(weights, (1e9, 1e9))
    restarted = server.request("POST", f"{MODEL}/restart?id={tiny}")
    os.utime(weights, ns=(written, written))

    now = snapshot(server)
    first, *others = failures = now["failures"]
    assert [(each["name"], each["action"], each["options"]) for each in failures] == [
        ("lost", "load", body),
        ("tiny", "replace", None),
        ("tinny", "load", {"source": "runs/tinny"}),
        ("tiny", "restart", None),
    ]
    assert [each["id"] for each in others] == [refusal(each)[2] for each in (replaced, mistyped, restarted)]
    assert f"as a folder under {home / 'root'} and {home}." in others[1]["message"]
    causes = ["attic", "cellar", "runs/tinny", "was not restarted"]
    logs = [log(server, f"exo/api/failures/{each['id']}/log") for each in failures]
    assert [[cause for cause in causes if cause in text] for text in logs] == [[cause] for cause in causes]
    assert "warm-up" not in logs[3]
    assert [(each["id"], each["status"], each["action"]) for each in now["models"]] == [(tiny, "ready", "")]

    for each in (*others, others[0]):
        assert server.request("DELETE", f"exo/api/failures/{each['id']}").status_code == 204
    assert snapshot(server)["failures"] == [first]
    assert server.request("GET", f"exo/api/failures/{others[0]['id']}/log").status_code == 404
    server.request("DELETE", f"exo/api/failures/{first['id']}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "./runs/none"}, "no folder {home}/root/runs/none or {home}/runs/none"),
        ({"hosts": []}, "No host is chosen. Choose at least one."),
        ({"replace": "yes please"}, "replace must be true, false or a model's id"),
    ],
)
def test_a_form_that_is_wrong_is_told_so_and_leaves_no_failure(server, home, options, message):
    response = load(server, **{"source": "runs/tiny"} | options)
    assert (refusal(response), message.format(home=home) in response.json()["message"]) == (
        (400, None, None),
        True,
    )


def test_a_restart_shows_at_once_and_runs_once_however_often_it_is_asked_for(server, home, threads):
    """A saved host that does not answer holds its checks up."""
    server.request("POST", "exo/api/hosts", json={"host": "attic"})
    path = f"{MODELS}/twice/restart?id={load(server, 'runs/tiny', name='twice').json()['id']}"
    (home / "hang").touch()
    asking = threads.submit(server.request, "POST", path)
    checking = snapshot(server, lambda now: now["models"][-1]["action"] == "restarting")["models"][-1]
    with server.posted(path, {}):
        assert server.request("GET", f"{MODELS}/twice").json()["status"] == checking["status"] == "ready"
        (home / "hang").unlink()
        assert asking.result().status_code == 202
        done = snapshot(server, lambda now: not now["models"][-1]["action"])["models"][-1]
    assert (done["status"], done["restarts"]) == ("ready", 1)
    server.request("DELETE", f"{MODELS}/twice")
    server.request("DELETE", "exo/api/hosts/attic")


def test_a_host_is_added_checked_used_with_its_port_and_removed(server, home, threads):
    def add(**body):
        return server.request("POST", "exo/api/hosts", json=body)

    for body in [
        {"host": "-oProxyCommand=x"},
        {"host": "a;b"},
        {"host": "a" * 400},
        {"host": "a", "ssh_options": ["-v"]},
        {"host": "a", "port": "22 -v"},
        {"host": "a", "python": ["x"]},
        {},
    ]:
        assert add(**body).status_code == 400, body
    added = add(host="127.0.0.1", port=2222).json()
    assert (added["host"], added["port"], added["saved"]) == ("127.0.0.1", 2222, True)
    assert [add(host="127.0.0.1", port=1).status_code, add(host="localhost").status_code] == [409, 409]

    path = "exo/api/hosts/127.0.0.1"
    with server.events() as events:
        health = (host["health"] for now in map(json.loads, events) for host in now["hosts"] if host["saved"])
        assert "down" in health
        (home / "hang").touch()
        checking = threads.submit(server.request, "POST", f"{path}/check")
        assert "checking" in health
        (home / "hang").unlink()
        assert "refused" in checking.result().json()["problem"]

    (home / "logins").write_text("")
    planned = server.request("POST", "exo/api/plan", json={"source": "runs/tiny", "hosts": ["127.0.0.1"]})
    assert (planned.status_code, "refused" in planned.json()["message"]) == (422, True)
    assert set((home / "logins").read_text().splitlines()) == {"-p 2222"}

    assert [server.request("DELETE", path).status_code for _ in range(2)] == [204, 404]
    assert server.request("POST", f"{path}/check").status_code == 404
    assert [(each["host"], each["saved"]) for each in snapshot(server)["hosts"]] == [("localhost", False)]


def test_a_plan_that_the_servers_stop_cuts_short_says_so(server, home, threads):
    """It comes last, since it stops the server."""
    (home / "hang").touch()
    (home / "logins").write_text("")
    body = {"source": "runs/tiny", "hosts": ["attic"]}
    planning = threads.submit(server.request, "POST", "exo/api/plan", json=body)
    eventually((home / "logins").read_text)
    server.process.send_signal(signal.SIGTERM)
    assert refusal(planning.result()) == (503, "server_stopping", None)
