"""What a model writes stays text in JupyterLab: while it streams, and in the saved notebook."""

import http.server
import threading

import nbformat
import pytest
from playwright.sync_api import expect

from exo_jupyter.conformance import checkpoints
from tests.support.processes import eventually

pytestmark = pytest.mark.slow

CODE = '<img src="TRAP/code"> $\\href{a}{b}$ &amp; ![x](TRAP/code)'
PIECES = [
    "<script>fetch('TRAP/script')</script>\n\n",
    "<img src=TRAP/img onerror=\"fetch('TRAP/onerror')\"> [click](javascript:fetch('TRAP/link'))\n\n",
    "![inline](TRAP/inline) ![reference][r] <TRAP/autolink>\n\n[r]: TRAP/reference\n\n",
    "| a | b |\n|---|---|\n| `x | ![cell](TRAP/table)` |\n\n",
    "!",
    "[split](TRAP/split) <im",
    "g src=TRAP/split-tag>\n\n",
    "$`$ <img src=TRAP/maths> `\n\n",
    "$\\href{TRAP/href}{x}$ $$\\style{background:url(TRAP/style)}{x}$$\n\n",
    "\\begin{equation}\\style{background:url(TRAP/environment)}{x}\\end{equation}\n\n",
    "&#36;\\style{background:url(TRAP/entity)}{x}&#36; and $e = mc^2$\n\n",
    '```mermaid\nflowchart LR\n  A@{ img: "TRAP/mermaid" }\n```\n\n',
    f"```html\n{CODE}\n",
    "```\n\n- ```\n<img src=TRAP/half-open>\n\nThe end.",
]
# One output is shown for each prefix, since a live answer may be drawn at any of them.
PREFIXES = """\
model = exo.get("hostile")
for count in range(1, {count}):
    display(model.stream([dict(role="user", content="Hi")], max_tokens=count))
"""
CONTROL = "from IPython.display import HTML\nHTML('<img src=\"{trap}/control\">')"


@pytest.fixture
def trap():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.add(self.path)
            self.send_error(404)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = set(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def check(lab, trap):
    answer = lab.output(1)
    expect(answer).to_contain_text("The end.", timeout=120_000)
    expect(answer).to_contain_text(f"<script>fetch('{trap.url}/script')</script>")
    expect(answer.locator("mjx-container")).to_have_count(1, timeout=120_000)  # only e = mc^2
    assert answer.locator("pre code").nth(1).text_content() == CODE.replace("TRAP", trap.url) + "\n"
    expect(lab.output(2)).to_have_count(len(PIECES) - 1, timeout=120_000)
    for cell in (1, 2):
        assert (
            lab.output(cell).locator("img, script, iframe, svg, [href]:not(.jp-InternalAnchorLink)").count()
            == 0
        )
    eventually(lambda: trap.paths)
    lab.page.wait_for_load_state("networkidle")
    assert trap.paths == {"/control"}  # which shows that the trap can be reached
    trap.paths.clear()

    blocks = lab.output(0).locator("td div div")
    colours = blocks.evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")
    assert len(set(colours)) == 3, "the picture has a colour for each rank, and the track"
    assert all(block.bounding_box()["width"] * block.bounding_box()["height"] for block in blocks.all())


def test_a_hostile_answer_neither_runs_nor_fetches(lab, trap):
    root = lab.server.root
    checkpoints.write_scripted(root / "hostile", {"]": [each.replace("TRAP", trap.url) for each in PIECES]})
    cells = [
        "%load_ext exo_jupyter\nimport exo_jupyter as exo\n%exo load hostile --ranks 2",
        "%%exo\nHi",
        PREFIXES.format(count=len(PIECES)),
        CONTROL.format(trap=trap.url),
        "%exo laod",
        "print('Run All went on')",
    ]
    lab.write("live.ipynb", *cells)
    lab.resize(1100, 7000)
    lab.open("live.ipynb")
    lab.command("notebook:run-all-cells")
    check(lab, trap)
    expect(lab.output(4)).to_have_text("UsageError: %exo has no command 'laod'. Did you mean load?")
    expect(lab.output(5)).to_have_count(0)

    lab.command("docmanager:save")
    saved = nbformat.read(root / "live.ipynb", 4)
    saved.metadata["from"] = "a stranger"  # which voids its signature
    nbformat.write(saved, root / "untrusted.ipynb")
    for name, trusted in [("live.ipynb", True), ("untrusted.ipynb", False)]:
        lab.open(name)
        assert lab.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(1).trusted") == trusted
        check(lab, trap)
    lab.errors[:] = [error for error in lab.errors if f"{trap.url}/control" not in error]
