"""The page that walks through this engine quotes it truly, and its example runs."""

import re
import tomllib

import pytest

from exo_jupyter.engines.base import Capability
from tests.support.engines import needs
from tests.test_docs import ROOT, examples

PAGE = ROOT / "docs" / "writing-an-engine.md"
QUOTED = ("engines/tinygrad/*.py", "plugins/tinygrad.py", "conformance/__init__.py")


def blocks(language):
    found = re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert found
    return found


def unindented(text):
    return re.sub(r"^ +", "", text, flags=re.MULTILINE)


def test_the_page_quotes_the_source_as_it_is():
    files = [file for pattern in QUOTED for file in (ROOT / "exo_jupyter").glob(pattern)]
    source = unindented("".join(file.read_text() for file in files))
    assert [quote for quote in blocks("py") if unindented(quote) not in source] == []
    shown, real = (
        tomllib.loads(text)["project"]["entry-points"]["exo_jupyter.engines"]
        for text in (*blocks("toml"), (ROOT / "pyproject.toml").read_text())
    )
    assert shown == {"tinygrad": real["tinygrad"]}


def test_it_lists_every_capability():
    listed = re.findall(r"^\| `(\w+)` \| `(Supports\w+)`", PAGE.read_text(), re.MULTILINE)
    assert set(listed) == {(each.key, each.__name__) for each in Capability.__subclasses__()}


@pytest.mark.slow
@needs("tinygrad")
def test_its_example_runs(capsys):
    (example,) = examples(PAGE)
    exec(example, {})
    assert capsys.readouterr().out == "(1, 320) True\n"
