"""JupyterLab in a real Chromium."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

from tests.support.jupyter import Server
from tests.support.programs import do_without

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_LAB_OPTIONS = [
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    '--ServerApp.tornado_settings={"page_config_data": {"buildCheck": False}}',  # yarn, for each page
]
# Chromium logs every refusal. A view's look at a model or a kernel can always be overtaken by its end.
_OVERTAKEN = re.compile(r"status of (409|503).*/(caches|log)\?id=|status of 404.*\?no_track_activity")
_BUILT = Path(__file__).parents[2] / "widgets" / "dist"  # as a Jupyter data folder, it holds the sidebar


class Lab:
    """
    Attributes:
        errors: What the page has logged as an error, or thrown.
        url: Where the browser reaches the server.
    """

    def __init__(self, server, page):
        self.server = server
        self.page = page
        self.url = server.url
        self.errors = []
        page.set_default_timeout(120_000)
        page.on("console", self._note)
        page.on("pageerror", lambda error: self.errors.append(error.stack))

    def write(self, name, *cells):
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        notebook = nbformat.v4.new_notebook(
            cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel
        )
        nbformat.write(notebook, self.server.root / name)

    def open(self, name=None):
        """In a fresh page, so nothing remains of what was shown before. Without a name, no notebook opens."""
        self.page.goto(f"{self.url}lab{f'/tree/{name}' if name else ''}?reset&token={self.server.token}")
        if name:
            self.wait_for_kernel()
        else:
            self.page.locator(".jp-Launcher").wait_for()
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def wait_for_kernel(self):
        context = "window.jupyterapp?.shell.currentWidget?.sessionContext"
        self.page.wait_for_function(f"{context}?.kernelDisplayStatus === 'idle'")

    def command(self, name, /, **arguments):
        """Waits until it has finished."""
        script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def theme(self, shade):
        """The server remembers "Dark" or "Light" for later pages."""
        self.command("apputils:change-theme", theme=f"JupyterLab {shade}")
        self.page.locator(f'body[data-jp-theme-name="JupyterLab {shade}"]').wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def resize(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})

    def output(self, cell):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(cell).locator(".jp-OutputArea-output")

    def _note(self, message):
        if message.type == "error":
            error = f"{message.text} ({message.location['url']})"
            if not _OVERTAKEN.search(error):
                self.errors.append(error)


def lab_server(root, *options, application="jupyterlab", machine=None):
    settings = root / ".settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    environment = {
        "JUPYTERLAB_SETTINGS_DIR": str(root / ".settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(root / ".workspaces"),
        "JUPYTER_PATH": str(_BUILT),
        "XDG_CONFIG_HOME": str(root / ".config"),
    }
    return Server(
        root, *_LAB_OPTIONS, *options, application=application, environment=environment, machine=machine
    )


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def running_browser(**page):
    """Yields a browser's context. It has a profile, or each page would compile JupyterLab's scripts again."""
    if not (chromium := find_chromium()):
        do_without("There is no chromium on PATH.")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as profile:
        options = {"executable_path": chromium, "args": [*_QUIET, _LOOPBACK_ONLY]}
        with playwright.chromium.launch_persistent_context(profile, **options, **page) as context:
            yield context


@contextlib.contextmanager
def running_lab(root, height=2400, **page):
    """For scripts; tests share one. The window is tall because JupyterLab renders only the cells in view."""
    page = {"viewport": {"width": 1100, "height": height}} | page
    with running_browser(**page) as context, lab_server(root) as server:
        yield Lab(server, context.new_page())
