import io

import pytest

from exo_jupyter.client.reply import assemble
from exo_jupyter.display.live.streaming import Printed, Rendered
from exo_jupyter.display.live.surfaces import Pacer, Terminal
from exo_jupyter.display.markup.elements import View
from exo_jupyter.display.views.answer import Presentation
from exo_jupyter.protocol.llm.requests import Emitted, Finished, Notice, Prefilled, Token


class Recording(list):
    draw = settle = list.append


def emitted(text, held=""):
    return Emitted(text, held, Token(1, text, 0.0), 0.05)


def test_a_long_fast_answer_is_drawn_at_a_bounded_rate():
    drawn, token, seconds = Recording(), 0, 30
    pacer = Pacer(drawn, clock=lambda: token / 2000)
    for token in range(2000 * seconds):
        pacer.offer(lambda token=token: View("word" * token, ""))
    assert seconds < len(drawn) < 13 * seconds
    assert sum(len(view.html) for view in drawn) < 300_000 * seconds


def test_a_long_prompt_shows_progress_and_the_end_is_always_drawn():
    drawn = Recording()
    display = Rendered(drawn, Presentation("small"))
    display.update([Prefilled(256, 2048), Prefilled(512, 2048)])
    assert "512 of 2,048 tokens" in drawn[-1].html
    display.finish(assemble([emitted("a"), emitted("b"), Finished("length")], seed=0))
    assert drawn[-1].text == "ab"
    assert "small · 2 tokens · 20 tokens/s · cut off" in drawn[-1].html


def test_reasoning_shows_its_newest_words_while_folded_and_never_enters_a_pipe(capsys):
    outputs = [Emitted("", "", Token(1, "", 0.0), 0.05, "Early words. " * 20 + "Now <this>")]
    drawn = Recording()
    Rendered(drawn, Presentation()).update(outputs)
    title = drawn[-1].html.partition("</summary>")[0]
    assert ("Thinking…" in title, title.endswith("Now &lt;this&gt;</span>")) == (True, True)
    display = Printed(None, Presentation())
    display.update(outputs)
    display.finish(assemble(outputs, seed=0))
    printed = capsys.readouterr()
    assert (printed.out, printed.err.endswith("Now <this>\n")) == ("", True)


def test_a_pause_is_told_once_and_never_in_a_pipe(capsys):
    drawn, printed = Recording(), Printed(None, Presentation())
    Rendered(drawn, Presentation()).update([emitted("a")], is_paused=True)
    assert "1 token · paused" in drawn[-1].html
    for outputs in ([emitted("a")], []):
        printed.update(outputs, is_paused=True)
    assert capsys.readouterr() == ("a", "[paused]\n")


def test_a_restart_is_told_beside_the_answer_and_never_in_a_pipe(capsys):
    outputs = [emitted("a"), Notice("Rank 1 <died>.")]
    drawn = Recording()
    Rendered(drawn, Presentation()).update(outputs)
    assert "Rank 1 &lt;died&gt;." in drawn[-1].html
    assert "waiting for the restart" in drawn[-1].html
    Printed(None, Presentation()).update(outputs)
    assert capsys.readouterr() == ("a", "[Rank 1 <died>.]\n")


@pytest.mark.parametrize(
    ("is_terminal", "expected"),
    [(True, "a\n\\x1b]0;title\\x07\\rb<\n"), (False, "a\r\n\x1b]0;title\x07\rb<\n")],
)
def test_only_a_terminal_has_control_characters_spelt_out(capsys, monkeypatch, is_terminal, expected):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    outputs = [emitted("a\r"), emitted("\n\x1b]0;title\x07\r"), emitted("b", held="<")]
    display = Printed(None, Presentation())
    for output in outputs:
        display.update([output])
    display.finish(assemble(outputs, seed=0))
    assert capsys.readouterr().out == expected


def test_a_terminal_redraws_in_place_without_wrapping():
    file = io.StringIO()
    terminal = Terminal(file)
    terminal.draw(View("", "one\n" + "空" * 100))
    terminal.settle(View("", "done"))
    terminal.draw(View("", "next"))
    assert file.getvalue() == f"one\n{'空' * 39}\n\r\x1b[2A\x1b[Jdone\nnext\n"
