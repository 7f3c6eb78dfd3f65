"""The sidebar, the chat and the inspector in Notebook 7."""

import re

import pytest
from playwright.sync_api import expect

from exo_jupyter.conformance import checkpoints
from tests.browser.lab import lab_server
from tests.browser.sidebar import button, card_of, cells, dialog, fill_form

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture
def server(context, tmp_path):
    with lab_server(
        tmp_path, "--JupyterNotebookApp.expose_app_in_browser=True", application="notebook"
    ) as server:
        yield server


def test_a_model_is_loaded_from_the_file_list_and_used_in_the_notebook_that_it_makes(lab):
    checkpoints.write_scripted(lab.server.root / "parrot", {"]": ["Pieces", " of", " eight"]})
    files = lab.page
    files.goto(f"{lab.url}tree?token={lab.server.token}")
    files.locator(".jp-DirListing-item").wait_for()
    lab.command("exo:show")
    sidebar = files.locator("#exo-sidebar")
    fill_form(sidebar, "parrot")
    button(sidebar, "Load").click()
    with files.expect_popup() as popup:
        button(card_of(sidebar, "parrot"), "Insert code").click()
    address = popup.value.url
    popup.value.close()

    lab.page.goto(address)
    lab.wait_for_kernel()
    expect(cells(lab)).to_have_text([re.compile(r"exo\.load\(.*model\.chat\(\)")])
    lab.command("notebook:run-cell-and-insert-below")
    chat = lab.page.get_by_role("region", name="Chat")
    chat.get_by_role("textbox", name="Message", exact=True).fill("Who is a pretty boy?")
    lab.page.keyboard.press("Enter")
    expect(chat).to_contain_text("Pieces of eight")

    cells(lab).nth(1).fill('model.prefill("Polly wants a cracker")')
    lab.command("notebook:run-cell")
    inspector = lab.output(1).locator("[data-liveness]")
    expect(inspector).to_have_attribute("data-liveness", "current")
    expect(inspector.locator("canvas").first).to_be_visible()

    lab.page.get_by_role("menuitem", name="View").click()
    lab.page.locator(".lm-Menu").get_by_text("Left Sidebar", exact=True).click()
    lab.page.locator(".lm-Menu").get_by_text("Show Exo", exact=True).click()
    card = card_of(sidebar, "parrot")
    button(card, "Insert code").click()
    expect(cells(lab)).to_have_count(3)
    button(card, "Unload parrot").click()
    button(dialog(lab), "Unload").click()
    expect(card).to_have_count(0)
    expect(inspector).to_have_attribute("data-liveness", "gone")
    # Notebook 7.7 logs errors of its own as its file list starts, and as that opens a notebook.
    lab.errors[:] = [each for each in lab.errors if "/static/notebook/" not in each or "exo-jupyter" in each]
