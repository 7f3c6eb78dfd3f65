"""Registers `%exo` and `%%exo`, gets their text past IPython unchanged, and passes it to their commands."""

import contextlib
import itertools
import re
import shlex
from collections.abc import Iterator
from typing import Any

from IPython.core.inputtransformer2 import make_tokens_by_line
from IPython.core.magic import no_var_expand

from exo_jupyter.client.ipython import running_shell
from exo_jupyter.client.reply import Reply
from exo_jupyter.commands import flags
from exo_jupyter.commands.commands import dispatch
from exo_jupyter.commands.flags import UsageError
from exo_jupyter.display.markup.elements import printable
from exo_jupyter.notebook import completion
from exo_jupyter.notebook.commands import COMMANDS
from exo_jupyter.notebook.conversation import ASK, conversations_of
from exo_jupyter.protocol.errors import ExoError

_CELL_MAGIC = re.compile(r"\s*%%exo(?:\s+(.*?))?\s*")
_QUESTION = re.compile(r"\s*(?:[^=%#]+=\s*)?%exo\s+\S.*\?\s*")
# Everything up to a `#` that starts a word.
_BARE_BACKSLASH = re.compile(r"""(?:^|\s)--regex[=\s]\s*(?:[^\s'"\\]|'[^']*'|"[^"]*")*\\""")
_BEFORE_COMMENT = re.compile(r"""(?:\s*+(?!#)(?:"(?:\\.|[^"\\])*+"|'[^']*+'|\\.|\S)++)*+""")
_VARIABLE = re.compile(r"\$?\{([A-Za-z_][^{}]*)\}|\$([A-Za-z_]\w*)")


def register(shell: Any) -> None:
    """Add the magics and their completion to `shell`. A second call, from %reload_ext, changes nothing."""
    if any(isinstance(each, InputGuard) for each in shell.input_transformers_cleanup):
        return
    shell.register_magic_function(_line_magic, "line", "exo")
    shell.register_magic_function(_cell_magic, "cell", "exo")
    shell.input_transformers_cleanup.insert(0, InputGuard())
    shell.Completer.custom_matchers.append(completion.matcher)


@no_var_expand
def _line_magic(line: str) -> object:
    """Manage language models that run across MPI ranks.

        %exo load HuggingFaceTB/SmolLM2-360M-Instruct --ranks 2

    `%exo` lists the commands, and `%exo COMMAND --help` a command's flags.
    """
    with _without_traceback():
        match split(line):
            case [] | ["--help" | "-h" | "help" | "?"]:
                print(flags.overview("%exo", {name: each.syntax for name, each in COMMANDS.items()}))
                print("%%exo streams the answer to a cell's text; see %%exo --help.")
            case ["help", *name] | [*name, "?"]:
                _run([*name, "--help"])
            case [*family, last] if last.endswith("?") and (
                not family or " ".join([*family, last.rstrip("?")]) in COMMANDS
            ):
                _run([*family, last.rstrip("?"), "--help"])
            case words:
                return _run(words)
    return None


@no_var_expand
def _cell_magic(line: str, cell: str) -> Reply | None:
    """Stream a model's answer to the cell's text. Successive cells are one conversation.

        %%exo --to reply
        Why is the sky blue?

    `%%exo --help` lists the flags.
    """
    with _without_traceback():
        given = ASK.parse(split(line, "Put the question on the next line. "))
        conversations = conversations_of(running_shell())
        return None if given is None else conversations.ask(given, cell.removesuffix("\n"))


def _run(words: list[str]) -> object:
    try:
        return dispatch("%exo", COMMANDS, words)
    except ExoError as error:
        if hint := expansion_hint(words, str(error)):
            raise flags.UsageError(hint) from None
        raise


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    """Have IPython show only an error's message. The exception still ends the cell, and so Run All."""
    try:
        yield
    except (ExoError, KeyboardInterrupt) as error:
        message = f"{type(error).__name__}: {error}" if isinstance(error, ExoError) else "Interrupted."
        vars(error)["_render_traceback_"] = printable(message).splitlines
        raise


def split(line: str, advice: str = "") -> list[str]:
    """Split a line as a shell does, but with no expansion. `advice` opens the remedy for an open quote."""
    code = _BEFORE_COMMENT.match(line)
    assert code  # it matches the empty string
    if _BARE_BACKSLASH.search(code[0]):
        raise UsageError("A backslash outside quotes is dropped. Put the value of --regex in single quotes.")
    try:
        return shlex.split(code[0])
    except ValueError as error:
        raise UsageError(
            f"{error} in: {line}\n{advice}Close the quote, or put double quotes around a value with an "
            "apostrophe."
        ) from None


def expansion_hint(words: list[str], problem: str) -> str:
    """What to say instead of `problem`, if that is about a word which other magics would have expanded."""
    for before, word in itertools.pairwise(words):
        if (found := _VARIABLE.search(word)) and found[0] in problem:
            hint = f"Nothing is expanded in %exo, so {found[0]} was taken as it stands."
            if words[0] not in ("load", "plan"):
                return f"{hint} Write out its value."
            variable = found[1] or found[2]
            value = variable if found[0] == word else "f" + repr(word.replace(found[0], f"{{{variable}}}"))
            is_value = before.startswith("--") and before not in ("--replace", "--trust-remote-code")
            argument = f"..., {before[2:].replace('-', '_')}={value}" if is_value else value
            return (
                f"{hint} To use a variable, call exo.{words[0]}({argument}) after import exo_jupyter as exo."
            )
    return ""


class InputGuard:
    """An input transformer that runs before IPython's own.

    Those would strip `>>>` from a question about Python, refuse `%%exo --help` for its empty body, and take
    a line that ends in `?` as a request for help on its last word.
    """

    has_side_effects = True  # keeps it out of a terminal's test of whether the cell is complete

    def __call__(self, lines: list[str]) -> list[str]:
        first = next((index for index, line in enumerate(lines) if line.strip()), None)
        if first is None:
            return lines
        if magic := _CELL_MAGIC.fullmatch(lines[first]):
            body = "".join(lines[first + 1 :]) or "\n"
            return [f"get_ipython().run_cell_magic('exo', {magic[1] or ''!r}, {body!r})\n"]
        if lines[first].lstrip().startswith("%%") or not any(map(_QUESTION.fullmatch, lines)):
            return lines
        # Unlike a line inside a string, a magic's line ends in a token that is the question mark alone.
        asking = {
            tokens[-2].start[0] - 1
            for tokens in make_tokens_by_line(lines)
            if len(tokens) > 2 and tokens[-2].string == "?"
        }
        return [
            f"{line.rstrip()} #\n" if index in asking and _QUESTION.fullmatch(line) else line
            for index, line in enumerate(lines)
        ]
