"""The sidebar in JupyterLab, under a base_url."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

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
    pids,
)
from tests.support.processes import alive, eventually

pytestmark = pytest.mark.slow

NAME = "<b>bold & 100%"


def complete(server, length=300, **body):
    body = {"model": NAME, "prompt": [5] * length, "max_tokens": 1} | body
    return server.request("POST", "exo/v1/completions", json=body)


def test_a_model_is_loaded_watched_and_unloaded_without_a_kernel(lab, tunnel, tiny_folder):
    sidebar, keys = opened(lab), lab.page.keyboard
    expect(card_of(sidebar, "localhost")).to_contain_text(re.compile(r"up · .* GB free"))

    button(sidebar, "Load a model").press("Enter")
    expect(sidebar.get_by_role("combobox", name="Model")).to_be_focused()
    keys.insert_text(str(tiny_folder))
    keys.press("Tab")
    keys.type("2")
    sidebar.get_by_role("textbox", name="Name", exact=True).fill(NAME)
    planned = sidebar.get_by_role("region", name="Plan").get_by_role("img")
    expect(planned).to_have_count(2)
    expect(planned.last).to_have_accessible_name(re.compile(r"Rank 1 on localhost · layers (\d–)?3 "))
    keys.press("Enter")
    expect(button(sidebar, "Load a model")).to_be_focused()

    card = card_of(sidebar, NAME)
    expect(card.get_by_role("list", name="Progress")).to_be_visible()
    expect(card.get_by_role("status")).to_have_text("ready")
    expect(card.get_by_role("heading")).to_have_text(NAME)
    expect(card.get_by_role("list", name="Ranks").get_by_role("listitem")).to_have_count(2)
    expect(sidebar.get_by_role("list", name="Memory")).to_contain_text("MB models")

    rows = card.get_by_role("list", name="Requests").get_by_role("listitem")
    with ThreadPoolExecutor() as threads:
        asked = []
        for user in ("ann", "bob"):
            endless = {"max_tokens": 100_000, "ignore_eos": True, "user": user}
            asked.append(threads.submit(complete, lab.server, 3, **endless))
            expect(rows.last).to_contain_text(re.compile(f"HTTP.*{user}"))
        expect(card).to_contain_text(re.compile(r"\d tokens/s"))
        button(card, "Cancel request 1").hover()
        click(lab, 1)
        expect(rows).to_have_text([re.compile("bob")])
        click(lab, 2)  # a slow double-click: the next row has moved under the pointer
        expect(button(card, "Cancel request 1")).to_be_enabled()
        assert asked[0].result().json()["error"]["code"] == "request_cancelled"
        assert len(info(lab.server, NAME)["running"]) == 1
        button(card, "Cancel request 1").press("Enter")
        assert asked[1].result().json()["error"]["code"] == "request_cancelled"
    expect(card).to_contain_text("Idle")
    expect(card).to_be_focused()

    os.kill(pids(lab.server, NAME)[1], signal.SIGKILL)
    expect(card.get_by_role("alert")).to_contain_text("Rank 1 on localhost was killed")
    card.get_by_text("1 restart").click()
    expect(card.get_by_text("Last: Rank 1")).to_be_visible()

    caches = card.get_by_role("list", name="Caches")
    button(card, re.compile("^Caches")).click()
    lab.page.evaluate("() => { window.requestIdleCallback = () => 0; }")  # as on a page that is never idle
    button(card, re.compile("^Rank 1")).dblclick()
    log = dialog(lab).get_by_role("log")
    expect(dialog(lab)).to_contain_text(f"Log of {NAME}")
    expect(log).to_be_focused()
    expect(log).to_contain_text("was killed")
    expect(log).not_to_contain_text("manager")
    dialog(lab).get_by_role("combobox").select_option(label="everything")
    expect(log).to_contain_text("manager")

    tunnel.hang()
    complete(lab.server).raise_for_status()
    expect(sidebar).to_have_attribute("data-liveness", "disconnected", timeout=15_000)
    expect(dialog(lab).get_by_role("alert")).to_contain_text("Disconnected")
    expect(button(card, f"Unload {NAME}")).to_be_disabled()
    expect(card).not_to_contain_text("Idle")
    tunnel.cut()
    expect(sidebar).to_have_attribute("data-liveness", "current")
    expect(dialog(lab).locator(".exo-log")).to_have_attribute("data-liveness", "current")
    expect(caches).to_contain_text(re.compile(r"prefix30[01] tokens"))
    keys.press("Escape")
    expect(dialog(lab)).to_have_count(0)
    button(card, "Clear prefixes").click()
    expect(caches).to_have_count(0)

    ranks = pids(lab.server, NAME)
    button(card, f"Unload {NAME}").dblclick()
    expect(dialog(lab)).to_contain_text(f"Unload {NAME}?")
    button(dialog(lab), "Unload").click()
    expect(card).to_have_count(0)
    eventually(lambda: not alive(ranks))
    expect(failures(sidebar)).to_have_count(0)
    assert lab.server.request("GET", "api/kernels").json() == []


def click(lab, count):
    """One click of a double-click, wherever the pointer is."""
    lab.page.mouse.down(click_count=count)
    lab.page.mouse.up(click_count=count)


def test_inserted_code_runs_and_a_notebooks_work_is_shown_as_its_own(lab, tiny_folder):
    first = load(lab.server, tiny_folder, name=NAME, restarts=0)
    sidebar = opened(lab)
    card, code = card_of(sidebar, NAME), re.compile(r"^import exo_jupyter as exo.*exo\.load\(")

    button(card, "Insert code").dblclick()
    expect(cells(lab)).to_have_text([code])
    lab.wait_for_kernel()
    (notebook,) = [session["path"] for session in lab.server.request("GET", "api/sessions").json()]
    cells(lab).fill("kept = 1")
    lab.command("launcher:create")
    expect(cells(lab)).to_be_hidden()
    button(card, "Insert code").dblclick()
    expect(cells(lab).last).to_be_visible()
    expect(cells(lab)).to_have_text(["kept = 1", code])

    lab.command("notebook:run-cell-and-insert-below")
    cells(lab).nth(2).fill(
        "held = [model.prefill([5] * n) for n in [*range(10, 24), 900]]\n"
        "model.map([[n, 7] for n in range(40)], max_tokens=100_000, ignore_eos=True)"
    )
    lab.page.keyboard.press("Shift+Enter")
    rows = card.get_by_role("list", name="Requests").get_by_role("listitem")
    expect(rows).to_have_text([re.compile(f"^{notebook}.*map · 0 of 40 done")])
    assert info(lab.server, NAME)["id"] == first["id"]
    button(card, "Cancel request 1").click()
    button(dialog(lab), "Cancel the map").click()
    expect(lab.output(2).last).to_contain_text("cancelled")
    expect(card).to_contain_text("Idle")

    button(card, re.compile("^Caches")).click()
    held = card.get_by_role("list", name="Caches").locator('[data-kind="handle"]')
    expect(held).to_have_count(15)
    expect(held.first).to_contain_text(f"{notebook}900 tokens")
    button(card, f"Unload {NAME}").click()
    expect(dialog(lab)).to_contain_text("loses 15 held caches")
    button(dialog(lab), "Cancel").click()

    lab.command("filebrowser:activate")
    os.kill(pids(lab.server, NAME)[0], signal.SIGKILL)
    toast = lab.page.locator(".Toastify__toast")
    expect(toast).to_contain_text(f"{NAME} has failed")
    button(toast, "Show").click()
    expect(card.get_by_role("status")).to_have_text("failed")
    expect(card.get_by_role("alert")).to_contain_text("Rank 0 on localhost was killed")
    button(card, "Load again").dblclick()
    expect(card.get_by_role("status")).to_have_text("ready")

    before = pids(lab.server, NAME)
    lab.command("exo:restart", name=NAME)
    expect(card).to_contain_text("1 restart")
    assert not alive(before)
    expect(failures(sidebar)).to_have_count(0)


def test_a_load_from_the_palette_is_refused_with_a_reason_cancelled_or_made_a_replacement(
    lab, tiny_folder, tmp_path
):
    old = load(lab.server, tiny_folder)
    lab.open()
    sidebar, keys = lab.page.locator("#exo-sidebar"), lab.page.keyboard
    lab.command("apputils:activate-command-palette")
    keys.type("exo load a model")
    expect(lab.page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text("Load a Model")
    keys.press("Enter")
    source, plan = sidebar.get_by_role("combobox", name="Model"), sidebar.get_by_role("region", name="Plan")
    expect(source).to_be_focused()

    keys.type("smol 135")
    suggestions = sidebar.get_by_role("listbox").get_by_role("option")
    expect(suggestions).to_have_text([re.compile("smollm2-135m")])
    keys.press("Escape")
    expect(suggestions).to_have_count(0)
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        keys.press(key)
    expect(source).to_have_value("smollm2-135m")

    source.fill(str(tmp_path / "<i>absent"))
    keys.press("Enter")
    expect(plan.get_by_role("alert")).to_contain_text("<i>absent")
    keys.press("Enter")
    expect(failures(sidebar)).to_have_text([re.compile("^Cannot load <i>absent")])
    button(sidebar, "Edit").click()
    expect(source).to_have_value(str(tmp_path / "<i>absent"))

    source.fill(str(tiny_folder))
    sidebar.get_by_role("spinbutton", name="Ranks").fill("2")
    sidebar.get_by_role("combobox", name="Split").select_option("tensor")
    planned = plan.get_by_role("img").last
    expect(planned).to_have_accessible_name(re.compile("Rank 1 on localhost · layers 0–3 · heads 2–3"))
    expect(plan.get_by_role("alert")).to_contain_text("The name is in use")
    button(sidebar, "Replace…").dblclick()
    button(dialog(lab), "Replace").click()
    replacement = card_of(sidebar, "Replacement of tiny")
    button(replacement, "Cancel load").press("Enter")
    expect(replacement).to_have_count(0)
    expect(sidebar.get_by_role("region", name="Models")).to_be_focused()
    assert info(lab.server, "tiny")["id"] == old["id"]
    expect(failures(sidebar)).to_have_text([re.compile("^Cannot load <i>absent")])
    button(sidebar, "Dismiss").click()
    expect(failures(sidebar)).to_have_count(0)
    forgive(lab, "4(00|22)")


@pytest.mark.exhaustive
def test_a_replacement_takes_over_and_an_action_on_the_earlier_model_is_refused(lab, tiny_folder):
    old = load(lab.server, tiny_folder)
    sidebar = opened(lab)
    card = card_of(sidebar, "tiny")
    lab.page.route("**/exo/api/plan*", lambda route: None)  # so that the user does not wait for the warning
    fill_form(sidebar, tiny_folder, Context=64)
    button(sidebar, "Load").click()
    button(dialog(lab), "Replace").click()
    expect(card_of(sidebar, "Replacement of tiny").get_by_role("list", name="Progress")).to_be_visible()
    expect(card).to_have_text([re.compile("ready · 4 layers · 64 context")])
    assert card.get_attribute("data-id") == info(lab.server, "tiny")["id"] != old["id"]
    expect(failures(sidebar)).to_have_count(0)

    button(card, "Unload tiny").click()
    latest = load(lab.server, tiny_folder, context=128, replace=True)
    button(dialog(lab), "Unload").click()
    expect(failures(sidebar)).to_have_text([re.compile("^Cannot unload tiny")])
    expect(card).to_have_attribute("data-id", latest["id"])
    assert info(lab.server, "tiny")["status"] == "ready"
    opened(lab)
    expect(failures(sidebar)).to_have_text([re.compile("^Cannot unload tiny")])
    button(sidebar, "Dismiss").click()
    forgive(lab, 409)


@pytest.mark.exhaustive
def test_prefixes_that_no_heartbeat_has_seen_are_cleared_from_the_list(lab, tiny_folder):
    def connect(page):
        server = page.connect_to_server()
        server.on_message(lambda text: page.send(re.sub(r'"cache_bytes": ?\d+', '"cache_bytes":0', text)))

    lab.page.route_web_socket(re.compile("/base/exo/api/events"), connect)
    load(lab.server, tiny_folder, name=NAME)
    complete(lab.server).raise_for_status()
    card = card_of(opened(lab), NAME)
    button(card, re.compile("^Caches")).click()
    button(card, "Clear prefixes").click()
    expect(card.get_by_role("list", name="Caches")).to_have_count(0)


@pytest.mark.exhaustive
def test_it_asks_for_hosts_only_while_shown_and_names_a_blocked_websocket(lab):
    sockets, is_cut = [], False

    def connect(socket):
        if is_cut:
            socket.close()
        else:
            sockets.append(socket)
            socket.connect_to_server()

    lab.page.route_web_socket(re.compile("/base/exo/api/events"), connect)
    lab.open()
    assert {"hosts=0" in socket.url for socket in sockets} == {True}
    lab.command("exo:show")
    sidebar = lab.page.locator("#exo-sidebar")
    expect(sidebar).to_have_attribute("data-liveness", "current")
    assert "hosts=1" in sockets[-1].url

    button(sidebar, "Add a host").click()
    form = sidebar.get_by_role("form", name="Add a host")
    form.get_by_label("Host").fill("127.0.0.1:ssh")
    button(form, "Add").click()
    expect(form).to_contain_text("its port under Port")
    button(form, "Cancel").click()

    is_cut = True
    sockets.pop().close()
    expect(sidebar.get_by_role("alert")).to_contain_text("its WebSocket does not")
    expect(button(sidebar, "Load a model")).to_be_disabled()
    is_cut = False
    expect(button(sidebar, "Load a model")).to_be_enabled()
    expect(sidebar.get_by_role("alert")).to_have_count(0)
