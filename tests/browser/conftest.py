"""One server, one browser and one model serve all of these tests. Each test has a page of its own."""

import contextlib
import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.browser.lab import Lab, lab_server, running_browser
from tests.browser.tunnel import Tunnel

DROPPED = "net::ERR_|WebSocket connection to|Failed to fetch|Canceled future|Kernel connection disconnected"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def context():
    permissions = ["clipboard-read", "clipboard-write"]
    # Without a GPU, each frame of a spinner costs the processor a whole window.
    page = {"viewport": {"width": 1100, "height": 2400}, "reduced_motion": "reduce"}
    with running_browser(**page, permissions=permissions) as context:
        yield context


@pytest.fixture(scope="package")
def server(context, tmp_path_factory):
    with lab_server(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture
def smol(server):
    """The name of SmolLM2-135M-Instruct on 2 ranks, for `exo.get`. It stays loaded for the next test."""
    options = {"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "name": "smol", "ranks": 2}
    response = server.request("POST", "exo/api/models", json=options)
    assert response.ok, response.text
    return "smol"


@pytest.fixture
def lab(server, context):
    """Fails the test if its page logs an error. Afterwards its kernels and its own models are gone."""
    lab = Lab(server, context.new_page())
    yield lab
    errors = list(lab.errors)
    lab.page.close()
    for session in server.request("GET", "api/sessions").json():
        server.request("DELETE", f"api/sessions/{session['id']}")
    for model in server.request("GET", "exo/api/models").json()["models"]:
        if model["name"] != "smol":
            server.request("DELETE", f"exo/api/models/{quote(model['name'], safe='')}")
    assert not errors


@pytest.fixture
def tunnel(lab):
    """`lab` opens its pages through this. What a browser says of a broken connection is then no error."""
    with contextlib.closing(Tunnel(lab.url)) as tunnel:
        lab.url = tunnel.url
        notice = lab.page.locator(".jp-Dialog", has_text="Server Connection Error")  # JupyterLab's own
        lab.page.add_locator_handler(notice, lambda: notice.get_by_role("button").last.click())
        yield tunnel
        lab.errors[:] = [each for each in lab.errors if not re.search(DROPPED, each)]
        lab.page.close()
