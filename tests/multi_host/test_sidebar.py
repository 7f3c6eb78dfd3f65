"""The sidebar's hosts, with Jupyter and the browser on the lab's desk."""

import contextlib
import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import Lab, lab_server, running_browser
from tests.browser.sidebar import button, card_of, dialog, failures, fill_form, forgive, opened, pids

pytestmark = pytest.mark.exhaustive

expect.set_options(timeout=60_000)


@pytest.fixture
def jupyter(lab, tmp_path):
    with (
        lab.desk.entered(),
        running_browser(viewport={"width": 1100, "height": 1400}) as context,
        lab_server(tmp_path, machine=lab.desk) as server,
    ):
        jupyter = Lab(server, context.new_page())
        yield jupyter
        assert not jupyter.errors


@contextlib.contextmanager
def forwarded(lab, machine):
    """ssh takes 127.0.0.1 for the machine, as it does the near end of a forwarded port."""
    config = lab.desk.home / ".ssh/config"
    usual = config.read_text()
    config.write_text(f"{usual}Host 127.0.0.1\n  HostName {machine.ip}\n")
    try:
        yield
    finally:
        config.write_text(usual)


def add_host(sidebar, **fields):
    button(sidebar, "Add a host").press("Enter")
    for label, value in fields.items():
        sidebar.get_by_label(label, exact=True).fill(value)
    button(sidebar, "Add").click()


def test_hosts_are_added_checked_ticked_and_removed(lab, jupyter, tiny_folder):
    sidebar = opened(jupyter)
    add_host(sidebar, Host="-oProxyCommand=true")
    expect(sidebar.get_by_role("form").get_by_role("alert")).to_contain_text("is not a host name")
    jupyter.page.keyboard.press("Escape")
    forgive(jupyter, 400)

    lab.studio.power_off()
    add_host(sidebar, Host="me@studio:22")
    studio = card_of(sidebar, "me@studio")
    expect(studio.get_by_role("status")).to_have_text("cannot be used")
    lab.studio.power_on()
    button(studio, "Check me@studio").click()
    expect(studio).to_contain_text(re.compile(r"up · port 22 .* free"))

    with forwarded(lab, lab.lab):
        add_host(sidebar, Host="127.0.0.1", Port="2222", Python=lab.lab.python)
        expect(card_of(sidebar, "127.0.0.1")).to_contain_text("up · port 2222")

        plan = fill_form(sidebar, tiny_folder, Ranks=2)
        sidebar.get_by_role("checkbox", name="localhost").uncheck()
        expect(plan.get_by_role("img")).to_have_text([re.compile("me@studio"), re.compile("127.0.0.1")])
        sidebar.get_by_role("checkbox", name="me@studio").uncheck()
        sidebar.get_by_role("checkbox", name="127.0.0.1").uncheck()
        expect(sidebar.get_by_role("alert")).to_have_text("Tick at least one host to run the model on.")
        expect(button(sidebar, "Load")).to_be_disabled()
        sidebar.get_by_role("checkbox", name="127.0.0.1").check()
        button(sidebar, "Load").click()
        expect(card_of(sidebar, "tiny")).to_have_attribute("data-status", "ready")
        assert set(pids(jupyter.server, "tiny")) <= lab.lab.namespaces.members()

        button(sidebar, "Remove 127.0.0.1").click()
        button(dialog(jupyter), "Remove").click()
        expect(card_of(sidebar, "127.0.0.1").get_by_role("status")).to_have_text("not saved")

    button(sidebar, "Remove me@studio").click()
    button(dialog(jupyter), "Remove").click()
    expect(studio).to_have_count(0)
    expect(failures(sidebar)).to_have_count(0)
