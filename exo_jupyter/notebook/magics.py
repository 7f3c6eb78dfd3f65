"""Registers `%exo` and `%%exo` with IPython, and passes each use to its command."""

import contextlib
from collections.abc import Iterator
from typing import Any

from IPython.core.magic import no_var_expand

from exo_jupyter.client.ipython import running_shell
from exo_jupyter.client.reply import Reply
from exo_jupyter.commands import flags
from exo_jupyter.commands.commands import dispatch
from exo_jupyter.display.markup.elements import printable
from exo_jupyter.notebook import completion
from exo_jupyter.notebook.commands import COMMANDS
from exo_jupyter.notebook.conversation import ASK, conversations_of
from exo_jupyter.notebook.syntax import InputGuard, expansion_hint, split
from exo_jupyter.protocol.errors import ExoError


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
