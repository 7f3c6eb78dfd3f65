import html
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exo_jupyter.display.markup.markdown import render

TAGS = "p br em strong s code pre span blockquote ul ol li hr table thead tbody tr th td h1 h2 h3 h4 h5 h6"
FRAGMENTS = [
    *("<script>", "</script>", "<img src=//trap onerror=trap()>", "<!--", "<", ">", "&lt;", "&#60;", '"'),
    *("![x](//trap)", "![x]", "[x]: //trap", "[x](javascript:trap())", "<http://trap>", "[", "](", ")"),
    *("```", "```mermaid", '```"trap="', "```html", "~~~", "`", "``", "    ", "\n", "\n\n", "\r", " ", "x"),
    *("$", "$$", "\\(", "\\)", "\\[", "\\]", "\\", "&#36;", "&#92;", "{", "}", "@@0@@", "\\frac", "\x00"),
    *("\\href{//trap}{x}", "href", "\\style{a:url(//trap)}{x}", "\\begin{equation}", "\\end{equation}"),
    *("| a | b |\n|---|--:|\n| ", "|", "> ", "- ", "7. ", "# ", "*", "**", "_", "~~", "===", "\x1b"),
]


class Page(HTMLParser):
    """`prose` is each run of text that MathJax would search, and `code` each run that it would skip."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.prose, self.code, self._in_code = set(), [], [""], [], False
        self.feed(source)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        if tag == "code":
            self._in_code = True
            self.code.append("")
        if tag != "br":
            self.prose.append("")

    def handle_endtag(self, tag):
        self._in_code &= tag != "code"
        self.prose.append("")

    def handle_data(self, data):
        (self.code if self._in_code else self.prose)[-1] += data


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
def test_nothing_in_the_result_can_run_or_fetch(text):
    page = Page(render(text))
    assert page.tags <= set(TAGS.split())
    for name, value in page.attributes:
        assert name in ("style", "start", "dir")
        assert "trap" not in value
    for run in page.prose:
        if len(run) > 1 and re.search(r"[$\\]", run):
            assert re.fullmatch(r"\\\(.*\\\)|\\\[.*\\\]", run, re.DOTALL)
            assert not re.search(r"\\(href|style)\b", run.replace("\\\\", ""))


@given(
    st.lists(st.sampled_from([each for each in FRAGMENTS if each.isprintable()] + ["\n", "\t"])).map("".join),
    st.sampled_from(["", "python", "html", "mermaid", "no-such-language"]),
    st.booleans(),
)
def test_a_code_block_is_unchanged_even_while_it_is_open(code, language, closed):
    fence = "`" * (code.count("`") + 3)
    page = Page(render(f"Look:\n{fence}{language}\n{code}\n{fence if closed else ''}"))
    assert page.code == [code + "\n"]


@pytest.mark.parametrize("before", ["It costs $5, and", "$$ or", "\\("])
def test_inline_code_is_unchanged(before):
    code = r"<img src=x> ![a](b) $x$ $$ \(y\) &amp;"
    assert Page(render(f"{before} `{code}` is code")).code == [code]


@pytest.mark.parametrize(
    "text", ["<b>x</b>", "![x](//a/b.png)", "[x](javascript:f())", "[x]: //a", "$5 or $6"]
)
def test_what_is_not_rendered_stays_as_it_was_written(text):
    assert "".join(Page(render(text)).prose).strip() == text


def test_markdown_is_rendered():
    page = Page(render("# A\n**b** *c*\n\n1. d\n\n> e\n\n| f |\n|---|\n| g |\n\n```python\nimport os\n```"))
    assert page.tags >= {"h1", "strong", "em", "ol", "blockquote", "table", "pre"}
    assert ("style", "color:var(--jp-mirror-editor-keyword-color)") in page.attributes


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        (r"So $a_1 * b_1 < \frac{x}{y} * 2$.", r"\(a_1 * b_1 < \frac{x}{y} * 2\)"),
        (r"So \(\alpha\).", r"\(\alpha\)"),
        ("So:\n$$\na\n- b\n=\nc\n$$\nDone", "\\[a\n- b\n=\nc\\]"),
        (r"\[\begin{matrix} a \\ b \end{matrix}\]", r"\[\begin{matrix} a \\ b \end{matrix}\]"),
    ],
)
def test_plain_mathematics_reaches_mathjax_whole(text, formula):
    assert f'<span dir="ltr">{html.escape(formula)}</span>' in render(text)


@pytest.mark.parametrize(
    "command", ["href{x}", "style{x}", "require{x}", "def", "bbox[x]", "unicode[x]", "color"]
)
def test_other_formulas_are_shown_as_code(command):
    assert Page(render(f"$\\{command}{{y}}$")).code == [f"$\\{command}{{y}}$"]
