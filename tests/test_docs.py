"""The manual's examples run as they stand, in a real kernel, and its links and tables are true."""

import os
import re
from pathlib import Path

import pytest

from tests.notebook.cells import outputs, succeed
from tests.support.agent import write_agent
from tests.support.jupyter import Server

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# What each page's examples must print or show. Those of clusters.md run in tests/multi_host.
EXPECTED = {
    "README.md": ["(9, 5, 5)", "' Paris'"],
    "docs/api.md": [" Paris"],
    "docs/catalog.md": ["smollm2-360m"],
    "docs/chat.md": ["How many bolts"],
    "docs/inspecting.md": ["' Mary']", "Quillfeather"],
    "docs/magics.md": ["scatter"],
    "docs/prompts.md": ["The Nile.<|im_end|>"],
    "docs/routes.md": ["scatter"],
    "docs/widgets.md": ["Be brief.", "walrus", "Trace"],
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_no_page_with_examples_is_left_out():
    pages = {str(page.relative_to(ROOT)) for page in PAGES if examples(page)}
    assert pages == {*EXPECTED, "docs/clusters.md"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("manual")) as server:
        yield server


@pytest.fixture(scope="module")
def kernel(server):
    with server.kernel() as kernel:
        succeed(kernel, "%load_ext exo_jupyter")
        yield kernel


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_the_examples_run(name, server, kernel):
    succeed(kernel, "%reset -f")
    if name in ("docs/routes.md", "docs/widgets.md"):  # they go on from the catalog's example
        succeed(kernel, "model = %exo load smollm2-360m --ranks 2")
    stand_ins = {"http://localhost:8888/": server.url}
    if not os.environ.get("EXO_JUPYTER_TEST_LARGE"):
        stand_ins[LARGE] = str(write_agent(server.root / "agent", context=1024))
    shown = ""
    for example in examples(ROOT / name):
        for written, used in stand_ins.items():
            example = example.replace(written, used)
        cell = succeed(kernel, example)
        shown += cell.stdout + "".join(bundle["text/plain"] for bundle in outputs(cell))
    assert [each for each in EXPECTED[name] if each not in shown] == [], shown


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in (ROOT / "README.md").read_text()


def test_every_make_target_that_is_named_has_a_recipe():
    named = {target for page in PAGES for target in re.findall(r"`make ([\w-]+)", page.read_text())}
    recipes = re.findall(r"^([\w-]+):.*\n\t", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert named - set(recipes) == set()
