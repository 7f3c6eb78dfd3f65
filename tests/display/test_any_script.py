"""The static views of text in any script. tests/browser/test_saved_output.py has them in a browser."""

import re
from xml.etree import ElementTree

import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.client.reply import alternative_bytes, reply_bytes
from exo_jupyter.conformance import checkpoints
from exo_jupyter.display.markup.direction import direction_of
from exo_jupyter.display.markup.elements import text_table
from exo_jupyter.display.markup.markdown import render
from exo_jupyter.display.presenter import view_of
from exo_jupyter.display.views.answer import Presentation, ShownAnswer, answer_view, thinking_line, verbatim
from exo_jupyter.display.views.tokens import token_strip

pytestmark = pytest.mark.ranks_in_threads

TEXT = "Привет 東京 café 😀 שלום مرحبا नमस्ते น้ำ"
SCRIPT = [b" \xe6\x9d", b"\xb1", "\ufffd", "!"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with exo.load(
        checkpoints.write_scripted(tmp_path_factory.mktemp("any"), {":": SCRIPT}), ranks=2
    ) as model:
        yield model


def parsed(html):
    return ElementTree.fromstring(f"<div>{html.replace('<br>', '<br/>')}</div>")


def text_of(element):
    return "".join(element.itertext())


def directions(html, *tags):
    return [(text_of(each).strip(), each.get("dir")) for each in parsed(html).iter() if each.tag in tags]


def test_a_reply_and_its_alternatives_know_their_bytes_and_keep_their_pieces(model):
    reply = model.generate("Say:", temperature=0, top_logprobs=100)
    assert reply_bytes(reply) == [b" \xe6\x9d", b"\xb1", "\ufffd".encode(), b"!"]
    assert reply.pieces == [" \ufffd", "\ufffd", "\ufffd", "!"]
    others = [each for alternatives in reply.top_logprobs for each in alternatives]
    assert [alternative_bytes(reply, each) for each in others] == inner(model).token_bytes(
        [each.token for each in others]
    )
    assert inner(model).token_bytes(range(256)) == [bytes([byte]) for byte in range(256)]


@pytest.mark.parametrize("make", ["prefill", "trace"])
def test_a_cache_and_a_trace_show_whole_characters(model, make):
    view = view_of(getattr(model, make)(TEXT))
    assert f"<s>{TEXT}" in view.text
    titles = {text_of(each): each.get("title") for each in parsed(view.html).iterfind(".//span[@title]")}
    assert (titles["東"], titles["c"]) == ("positions 14–16", "position 21")
    assert {"😀", "น้ำ"} <= titles.keys()


def test_what_an_eviction_leaves_of_a_character_is_shown_as_bytes(model):
    cache = model.prefill("東京")
    cache.evict([3, 4])
    assert r"<s>\xe6\x9d [2 evicted] \xba\xac" in view_of(cache).text


def test_a_long_strip_is_cut_between_characters_and_counts_what_it_leaves_out():
    tokens = [bytes([byte]) for byte in ("東" * 300).encode()]
    positions = [*range(450), *range(457, 907)]
    assert token_strip(tokens, positions, 909).text == (
        f"  {'東' * 120} [180 more, 7 evicted] {'東' * 120} [2 evicted]"
    )


def test_the_lens_heads_the_columns_of_a_character_with_it(model):
    view = view_of(model.trace("東" * 5 + "a:").lens())
    headers = [(text_of(each), each.get("colspan")) for each in parsed(view.html).iter("th")]
    assert headers == [("東", "2"), *[("東", "3")] * 4, ("a", "1"), (":", "1")]
    assert text_of(parsed(view.html).findall(".//tr")[1][-1]) == r" \xe6\x9d"
    head, top, *_ = view.text.splitlines()
    assert re.split(" {2,}", head)[-5:] == ["'東' 1/3", "'東' 2/3", "'東' 3/3", "'a'", "':'"]
    assert top.endswith(r"b' \xe6\x9d'")


@pytest.mark.parametrize(
    ("text", "direction"),
    [
        ("מה זה Jupyter Notebook Server?", "rtl"),
        ("Python هي لغة برمجة.", "rtl"),
        ("1. «שלום»", "rtl"),
        ("The word שלום means peace.", "ltr"),
        (TEXT, "ltr"),
    ],
)
def test_a_text_runs_as_its_first_letter_or_most_of_its_words_do(text, direction):
    assert direction_of(text) == direction_of(text, "rtl") == direction


def test_each_block_of_markdown_has_its_own_direction_and_code_has_one():
    html = render(
        "# שלום\n`a b c` עולם\n\nEnglish\n- אחד\n- two\n- 3\n\n> مرحبا\n\n"
        "| שם | ערך |\n|---|---|\n| four | five |\n\n```\nשש\n```"
    )
    assert directions(html, "h1", "p", "li", "blockquote", "td", "pre") == [
        *[("שלום", "rtl"), ("a b c עולם", "rtl"), ("English", "ltr")],
        *[("אחד", "rtl"), ("two", "ltr"), ("3", "rtl"), ("مرحبا", "rtl"), ("مرحبا", "rtl")],
        *[("four", "ltr"), ("five", "ltr"), ("שש", "ltr")],
    ]
    assert parsed(html).find("p/code").get("dir") == "ltr"
    assert {each.get("dir") for each in parsed(html).iter("tr")} == {"rtl"}  # or columns would change places


def test_each_line_of_a_question_or_a_strip_has_its_own_direction():
    text = "מה זה Python?\n\n1 + 2\nIn English.\n"
    blocks = [(text_of(each), each.get("dir")) for each in parsed(verbatim(text))]
    assert blocks == [("מה זה Python?\n\n1 + 2\n", "rtl"), ("In English.\n", "ltr")]
    tokens = [b"<s>", b"\x9c", *(bytes([byte]) for byte in "שלום\nHi".encode())]
    lines = parsed(token_strip(tokens, range(5, 5 + len(tokens)), 5 + len(tokens)).html)[0]
    found = [(text_of(each), each.get("dir")) for each in lines]
    assert found == [(r" [5 evicted] <s>\x9cשלום↵", "rtl"), ("Hi", "ltr")]


def test_the_columns_of_plain_text_line_up_and_keep_their_order():
    rows = [["東京", "a"], ["e\u0301", "b"], ["של", "c"]]
    assert text_table(rows) == ["  東京  a", "  e\u0301     b", "  של\u200e    c"]


def test_reasoning_has_its_own_direction_in_its_fold_and_above_it():
    thought = "אני חושב על Python עכשיו"
    fold = parsed(answer_view(ShownAnswer("", thought, is_live=True), "", Presentation()).html).find(
        ".//details"
    )
    assert [(text_of(each), each.get("dir")) for each in fold.iterfind(".//*[@dir]")] == [
        (thought, "rtl")
    ] * 2


def test_the_newest_reasoning_shows_in_a_script_without_spaces():
    assert thinking_line("考" * 200 + "える").endswith("考える")
