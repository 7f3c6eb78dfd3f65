"""Finds the parts of the sidebar, and puts the server in the states that its tests need."""

import re
from urllib.parse import quote

from playwright.sync_api import expect


def opened(lab, notebook=None):
    lab.open(notebook)
    lab.page.get_by_role("tab", name="Exo").click()
    sidebar = lab.page.locator("#exo-sidebar")
    expect(sidebar).to_have_attribute("data-liveness", "current")
    return sidebar


def button(within, name):
    return within.get_by_role("button", name=name, exact=isinstance(name, str))


def card_of(sidebar, name):
    return sidebar.get_by_role("article", name=name, exact=True)


def failures(sidebar):
    return sidebar.get_by_role("region", name="Failures").get_by_role("listitem")


def dialog(lab):
    return lab.page.locator(".jp-Dialog")


def cells(lab):
    return lab.page.locator(".jp-Notebook .jp-Cell .cm-content")


def fill_form(sidebar, source, **fields):
    """Opens the form for a load, fills it in by the fields' labels, and returns its plan."""
    button(sidebar, "Load a model").press("Enter")
    sidebar.get_by_role("combobox", name="Model").fill(str(source))
    sidebar.get_by_role("combobox", name="Model").press("Enter")
    for label, value in fields.items():
        sidebar.get_by_label(label, exact=True).and_(sidebar.locator("input")).fill(str(value))
    return sidebar.get_by_role("region", name="Plan")


def load(server, source, **options):
    """As another client would. Returns the model's info."""
    response = server.request("POST", "exo/api/models", json={"source": str(source), **options})
    assert response.ok, response.text
    return response.json()


def info(server, name):
    return server.request("GET", f"exo/api/models/{quote(name, safe='')}").json()


def pids(server, name):
    return [rank["pid"] for rank in info(server, name)["ranks"]]


def forgive(lab, status):
    """Chromium logs every refusal by the server as an error."""
    lab.errors[:] = [error for error in lab.errors if not re.search(f"status of {status}.*/exo/api/", error)]
