"""What the sidebar and a chat's Stop ask of the server."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
import websocket

from tests.support.processes import alive, eventually

NAME = '<b> "it\'s" 100% \\'
MODEL = f"exo/api/models/{quote(NAME, safe='')}"
ENDLESS = "max_tokens=100_000, ignore_eos=True"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def info(server, tiny_folder):
    options = {
        "name": NAME,
        "split": [1, 3],
        "restarts": 0,
        "hosts": [{"address": "localhost", "memory": "8GB"}],
    }
    server.request("POST", "exo/api/models", json=options | {"source": str(tiny_folder)}).raise_for_status()
    return lambda: server.request("GET", MODEL).json()


@pytest.fixture(scope="module")
def kernel(server, info):
    with server.kernel("Untitled.ipynb") as kernel:
        kernel.run(f"import exo_jupyter as exo; model = exo.get({NAME!r})")
        yield kernel


def first(events, wanted):
    return next(snapshot for snapshot in map(json.loads, events) if wanted(snapshot))


def pids(info):
    return [rank["pid"] for rank in info()["ranks"]]


def cancel(server, ticket):
    return server.request("DELETE", f"exo/api/requests/{ticket}").json()["cancelled"]


@pytest.mark.parametrize(
    ("method", "path", "reading"),
    [
        ("GET", "exo/api/hosts", True),
        ("GET", f"{MODEL}/log", True),
        ("GET", f"{MODEL}/caches", True),
        ("GET", f"{MODEL}/code", False),
        ("POST", f"{MODEL}/restart", False),
        ("DELETE", f"{MODEL}/prefixes", False),
        ("DELETE", "exo/api/requests/1", False),
        ("POST", "exo/api/plan", False),
        ("POST", "exo/api/hosts", False),
        ("POST", "exo/api/hosts/localhost/check", False),
        ("DELETE", "exo/api/hosts/localhost", False),
        ("DELETE", "exo/api/failures/1", False),
    ],
)
def test_every_route_needs_the_token_and_changes_need_execute(server, info, method, path, reading):
    assert server.request(method, path, headers={}).status_code == 403
    reader = {"Authorization": server.headers["Authorization"]}
    assert server.request(method, path, headers=reader).status_code == (200 if reading else 403)


def test_the_events_and_a_failures_log_need_the_token_and_the_right_to_read(server):
    for header in ({}, server.headers | {"X-May-Not-Read": "yes"}):
        assert server.request("GET", "exo/api/failures/1/log", headers=header).status_code == 403
        with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
            server.events(header=header)


def test_the_events_follow_a_reply_that_is_stopped_while_its_kernel_is_busy(server, kernel):
    kernel.run(f"stream = model.stream('Hi', {ENDLESS})")
    ticket = kernel.value("stream._inner.ticket")
    cell = kernel.start("reply = stream.result()")
    with server.events() as events:
        busy = first(events, lambda now: now["models"][0]["tokens_per_second"] and now["hosts"][0]["cores"])
        [request] = busy["models"][0]["running"]
        assert (request["ticket"], request["kind"], request["origin"]) == (ticket, "generate", "kernel")
        assert request["owner"] == "Untitled.ipynb"
        assert 0 < request["tokens"] < request["max_tokens"] == 100_000
        [host] = busy["hosts"]
        assert (host["host"], host["health"]) == ("localhost", "up")
        assert host["model_memory"] == sum(rank["memory"] for rank in busy["models"][0]["ranks"]) > 0

        assert (cancel(server, "0" * 32), cancel(server, ticket)) == (False, True)
        list(cell)
        [idle] = first(events, lambda now: not now["models"][0]["running"])["models"]
    assert kernel.value("[reply.finish_reason, len(reply.tokens)]") == ["cancelled", idle["generated_tokens"]]
    assert (idle["tokens_per_second"], cancel(server, ticket)) == (0, False)


@pytest.mark.parametrize("kind", ["score", "prefill"])
def test_other_work_has_a_count_and_if_cancelled_raises_rather_than_returns_a_part(
    server, kernel, info, kind
):
    cell = kernel.start(f"model.{kind}([1] * 190_000)")
    eventually(lambda: any(each["prefilled"] for each in info()["running"]))
    [request] = info()["running"]
    assert (request["kind"], request["prompt_tokens"]) == (kind, 190_000)
    assert request["prefilled"] < 190_000
    assert cancel(server, request["ticket"])
    [error] = [message["content"] for message in cell if message["msg_type"] == "error"]
    assert (error["ename"], "cancelled from the Exo sidebar" in error["evalue"]) == ("RequestError", True)


def test_a_map_is_one_row_whose_cancel_also_stops_what_it_has_not_sent(server, kernel, info):
    prompts = "[[n % 90 + 5] for n in range(50_000)]"
    cell = kernel.start(f"model.map({prompts}, max_tokens=2, errors='return', progress=False)")
    eventually(lambda: any(each["done"] for each in info()["running"]))
    [row], more = info()["running"], info()["more_running"]
    assert (row["kind"], row["total"], row["owner"], more) == ("map", 50_000, "Untitled.ipynb", 0)
    assert cancel(server, row["ticket"])
    [error] = [message["content"] for message in cell if message["msg_type"] == "error"]
    assert (error["ename"], "map was cancelled" in error["evalue"]) == ("RequestError", True)
    kernel.run("import sys; error = sys.last_value")
    code, finished = kernel.value("[error.code, [each.finish_reason for each in error.partial if each]]")
    assert (code, "cancelled" in finished) == ("request_cancelled", False)
    assert row["done"] <= len(finished) < 50_000
    eventually(lambda: not info()["requests"] and not cancel(server, row["ticket"]))


def test_an_http_request_that_is_cancelled_is_not_invited_to_retry(server, info):
    body = {"model": NAME, "prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True, "user": "ada"}
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(server.request, "POST", "exo/v1/completions", json=body)
        eventually(lambda: info()["running"])
        [request] = info()["running"]
        assert request["owner"].startswith("HTTP (ada, python-requests/")
        assert (request["origin"], cancel(server, request["ticket"])) == ("http", True)
        response = asking.result()
    assert (response.status_code, response.json()["error"]["code"]) == (400, "request_cancelled")


def test_caches_are_listed_and_prefixes_cleared(server, kernel, info):
    server.request("DELETE", f"{MODEL}/prefixes")
    kernel.run("cache = model.prefill([5] * 7); model.generate([9] * 300, max_tokens=1)")

    def listed():
        return server.request("GET", f"{MODEL}/caches").json()["caches"]

    server.request("PATCH", f"api/sessions/{kernel.session['id']}", json={"path": "runs/renamed.ipynb"})
    eventually(lambda: listed()[-1]["owner"] == "runs/renamed.ipynb")
    *prefixes, held = listed()  # the largest first
    assert (held["kind"], held["tokens"], info()["held_caches"]) == ("handle", 7, 1)
    assert sum(held["rank_bytes"]) == kernel.value("cache.nbytes")
    assert {each["kind"] for each in prefixes} == {"prefix"}
    assert server.request("DELETE", f"{MODEL}/prefixes").status_code == 204
    assert listed() == [held]


def test_the_code_for_a_model_attaches_to_it(server, kernel, info):
    before = pids(info)
    assert not kernel.run("del model\n" + server.request("GET", f"{MODEL}/code").json()["code"]).error
    assert kernel.value("[model.name, [rank.pid for rank in model.ranks]]") == [NAME, before]


def test_a_restart_that_would_fail_is_refused(server, info, tiny_folder):
    before, weights = pids(info), tiny_folder / "model.safetensors"
    written = weights.stat().st_mtime_ns
    os.utime(weights, (1e9, 1e9))
    try:
        response = server.request("POST", f"{MODEL}/restart")
    finally:
        os.utime(weights, ns=(written, written))
    assert (response.status_code, info()["status"], pids(info)) == (422, "ready", before)
    assert "was not restarted. model.safetensors" in response.json()["message"]


def test_a_restart_keeps_requests_and_caches_and_needs_no_allowance(server, kernel, info):
    before = pids(info)
    kernel.run("cache = model.prefill([5] * 7); logits = cache.logits().tolist()")
    kernel.run(f"stream = model.stream('Hi', {ENDLESS})")
    with server.events() as events:
        first(events, lambda now: now["models"][0]["tokens_per_second"])
        assert server.request("POST", f"{MODEL}/restart").status_code == 202
        [away] = first(events, lambda now: now["models"][0]["status"] == "restarting")["models"]
    assert (away["tokens_per_second"], away["action"]) == (0, "restarting")
    tokens = away["generated_tokens"]
    eventually(lambda: info()["generated_tokens"] > tokens, 120)
    assert (alive(before), len(alive(pids(info))), info()["restarts"]) == ([], 2, 1)
    assert kernel.value("[stream.cancel(), stream.result().finish_reason]") == [None, "cancelled"]
    assert kernel.value("cache.logits().tolist() == logits")


def test_a_failure_is_reported_and_a_restart_loads_the_model_again(server, info):
    with server.events() as events:
        os.kill(pids(info)[1], signal.SIGKILL)
        [failed] = first(events, lambda now: now["models"][0]["status"] == "failed")["models"]
    assert "Rank 1 on localhost was killed" in failed["error"]
    lines = server.request("GET", f"{MODEL}/log").json()["lines"]
    assert {line["rank"] for line in lines} == {None, 0, 1}
    assert any("was killed" in line["text"] for line in lines if line["rank"] == 1)
    assert server.request("GET", f"{MODEL}/caches").status_code == 503
    with server.events() as events, ThreadPoolExecutor() as threads:
        restarting = threads.submit(server.request, "POST", f"{MODEL}/restart?id={failed['id']}")
        first(events, lambda now: now["models"][-1]["status"] == "loading")
        assert restarting.result().json()["status"] == "ready"
    assert [(rank["start"], rank["stop"]) for rank in info()["ranks"]] == [(0, 1), (1, 4)]


def test_a_plan_starts_no_rank(server, tiny_folder):
    body = {"source": str(tiny_folder), "name": "planned", "ranks": 2}
    plan = server.request("POST", "exo/api/plan", json=body).json()
    assert ([rank["rank"] for rank in plan["ranks"]], plan["n_layers"], plan["problem"]) == ([0, 1], 4, "")
    assert server.request("GET", "exo/api/models/planned").status_code == 404
    refused = server.request("POST", "exo/api/plan", json=body | {"ranks": 0})
    assert (refused.status_code, "ranks must be" in refused.json()["message"]) == (400, True)


def test_nothing_is_sent_while_nothing_changes_but_a_heartbeat_to_those_who_ask(server, info):
    server.request("DELETE", MODEL)
    saved = server.root / "config/exo-jupyter/hosts.json"  # below what is free, which never stands still
    saved.parent.mkdir(parents=True, exist_ok=True)
    saved.write_text(json.dumps({"version": 1, "hosts": [{"address": "localhost", "memory": "10MB"}]}))
    server.request("GET", "exo/api/hosts")
    with server.events() as quiet, server.events("?heartbeat=1") as beating:
        for events in (quiet, beating):
            first(events, lambda now: now["hosts"][0]["usable_memory"] == 10**7)
        assert beating.recv() == "{}"
        quiet.settimeout(0.1)
        with pytest.raises(websocket.WebSocketTimeoutException):
            quiet.recv()
