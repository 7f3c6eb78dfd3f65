"""Loads that take a while, fail or do not fit. Each test has a server and a Hub of its own."""

import contextlib
import json
import re

import pytest
from playwright.sync_api import expect

from exo_jupyter.conformance import checkpoints
from tests.browser.lab import lab_server
from tests.browser.sidebar import (
    button,
    card_of,
    cells,
    dialog,
    failures,
    fill_form,
    forgive,
    info,
    load,
    opened,
)
from tests.support.hub import REPOSITORY, Hub

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    with contextlib.closing(Hub(tiny_folder)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub


@pytest.fixture
def server(context, hub, tmp_path):
    """Its root is not its working directory."""
    (tmp_path / "root").mkdir()
    with lab_server(tmp_path, f"--ServerApp.root_dir={tmp_path / 'root'}") as server:
        yield server


def test_failures_stay_with_their_own_logs_across_a_reload_and_in_every_tab(lab, hub, tiny_folder):
    load(lab.server, tiny_folder, name="kept")
    sidebar = opened(lab)
    hub.flowing.clear()
    hub.corrupt = True
    fill_form(sidebar, REPOSITORY, Name="kept", Context=64)
    button(sidebar, "Replace…").click()
    button(dialog(lab), "Replace").click()
    expect(card_of(sidebar, "Replacement of kept")).to_contain_text("download")

    lab.open()  # with the panel hidden
    hub.flowing.set()
    toast = lab.page.locator(".Toastify__toast")
    expect(toast).to_contain_text("Cannot replace kept")
    button(toast, "Show").click()
    body = {"source": str(tiny_folder), "name": "other", "ranks": 9, "restarts": 1}
    assert lab.server.request("POST", "exo/api/models", json=body).status_code == 422
    both = [re.compile("^Cannot load other"), re.compile("^Cannot replace kept")]
    expect(failures(sidebar)).to_have_text(both)
    expect(toast).to_have_count(0)

    button(failures(sidebar).last, "Show log").click()
    expect(dialog(lab).get_by_role("log")).to_contain_text(f"revision {hub.commit[:8]}")
    expect(dialog(lab).get_by_role("log")).not_to_contain_text("rank 0")  # as the other's has
    button(dialog(lab), "Close").click()
    button(failures(sidebar).last, "Edit").click()
    expect(sidebar.get_by_role("spinbutton", name="Context")).to_have_value("64")
    button(failures(sidebar).first, "Edit").click()
    expect(sidebar.get_by_role("form")).to_contain_text("Also restarts=1")
    sidebar.get_by_role("spinbutton", name="Ranks").fill("1")
    sidebar.get_by_role("textbox", name="Draft model").fill(str(tiny_folder))
    with lab.page.expect_request("**/exo/api/models*") as asked:
        button(sidebar, "Load").click()
    assert asked.value.post_data_json == body | {"ranks": 1, "draft": str(tiny_folder)}
    expect(card_of(sidebar, "other")).to_have_attribute("data-status", "ready")
    expect(card_of(sidebar, "other")).to_contain_text(f"draft {tiny_folder.name}")

    with lab.page.context.new_page() as tab:
        tab.goto(f"{lab.url}lab/workspaces/second")
        tab.get_by_role("tab", name="Exo").click()
        expect(failures(tab)).to_have_text(both)
        button(failures(tab).first, "Dismiss").click()
        expect(failures(tab)).to_have_text(both[1:])
    expect(failures(sidebar)).to_have_text(both[1:])
    forgive(lab, 422)


def test_retries_are_shown_and_a_load_that_is_outdone_is_no_failure(lab, hub):
    checkpoints.write_random(lab.server.root / "root/models/mine")
    sidebar = opened(lab)
    expect(fill_form(sidebar, REPOSITORY, Name="mine").get_by_role("status")).to_contain_text("context")
    hub.refusals += [("safetensors", 503, {"Retry-After": "20"})] * 5
    button(sidebar, "Load").click()
    card = card_of(sidebar, "mine")
    expect(card.get_by_role("list", name="Progress")).to_contain_text("503")

    fill_form(sidebar, "models/mine")  # as the file browser shows it
    button(sidebar, "Replace…").click()
    expect(dialog(lab)).to_contain_text("That load is given up")
    button(dialog(lab), "Replace").click()
    expect(card).to_have_text([re.compile("ready")])
    assert info(lab.server, "mine")["source"] == str(lab.server.root / "root/models/mine")
    expect(failures(sidebar)).to_have_count(0)
    forgive(lab, 422)


def test_the_plan_and_the_catalog_follow_the_memory_and_then_rest(lab, tiny_folder):
    def allow(memory):
        """A limit, since the memory that is really free depends on the other tests."""
        saved = lab.server.root / ".config/exo-jupyter/hosts.json"
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps({"version": 1, "hosts": [{"address": "localhost", "memory": memory}]}))

    allow("1MB")
    plans, sockets = [], []
    lab.page.on("request", lambda request: "/exo/api/plan" in request.url and plans.append(request))
    lab.page.on("websocket", lambda socket: "hosts=1" in socket.url and sockets.append(socket))
    sidebar = opened(lab)
    expect(card_of(sidebar, "localhost")).to_contain_text("1 MB free")
    plan = fill_form(sidebar, tiny_folder)
    expect(plan.get_by_role("status")).to_have_text("does not fit")
    allow("2GB")
    expect(plan.get_by_role("status")).to_contain_text("context")
    expect(plan.get_by_role("alert")).to_have_count(0)
    for _ in range(3):  # heartbeats, or changes that must not count
        sockets[-1].wait_for_event("framereceived", lambda frame: frame == "{}")
    assert len(plans) == 2

    sidebar.get_by_role("combobox", name="Model").fill("smol 135")
    suggestion = sidebar.get_by_role("listbox").get_by_role("option")
    expect(suggestion).to_have_attribute("data-fits", "true")
    allow("1MB")
    expect(suggestion).to_contain_text("too large")


def test_a_plan_that_was_asked_of_a_stopping_server_is_made_by_the_next(lab, tunnel, hub):
    sidebar = opened(lab)
    hub.refusals += [("", 503, {"Retry-After": "30"})] * 100
    with lab.page.expect_request("**/exo/api/plan*"):
        plan = fill_form(sidebar, REPOSITORY, Ranks=2)
    lab.server.process.terminate()
    expect(sidebar).to_have_attribute("data-liveness", "disconnected")
    lab.server.process.wait(60)
    hub.refusals.clear()
    lab.server.start()
    expect(plan.get_by_role("img")).to_have_count(2)
    expect(sidebar.get_by_role("alert")).to_have_count(0)
    forgive(lab, 503)


def test_a_hint_runs_in_the_notebook_that_it_makes(lab, tiny_folder):
    cards = lab.server.root / ".config/exo-jupyter/cards"
    cards.mkdir(parents=True)
    (cards / "smollm2-360m.toml").write_text(f'version = 1\nid = "{tiny_folder}"')
    sidebar = opened(lab)
    button(sidebar, "Insert into a notebook").click()
    expect(cells(lab)).to_have_text(["%load_ext exo_jupyter%exo load smollm2-360m"])
    lab.wait_for_kernel()
    lab.command("notebook:run-cell")
    expect(card_of(sidebar, "tiny")).to_have_attribute("data-status", "ready")
