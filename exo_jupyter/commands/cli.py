"""The `exo-jupyter` command."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from exo_jupyter.client import loading
from exo_jupyter.client.arguments import PromptLike, generate_request
from exo_jupyter.client.facade import inner
from exo_jupyter.client.plan import Plan
from exo_jupyter.client.storage import Removal
from exo_jupyter.commands import flags
from exo_jupyter.commands.commands import Findings, Subcommand, dispatch, shared_commands
from exo_jupyter.commands.flags import Flag, Syntax, UsageError
from exo_jupyter.commands.serve import SERVE
from exo_jupyter.config.load_options import load_options
from exo_jupyter.display.live.streaming import show_stream
from exo_jupyter.display.markup.elements import printable
from exo_jupyter.protocol.errors import ExoError
from exo_jupyter.protocol.version import VERSION

_PROGRAM = "exo-jupyter"
_GENERATE = Syntax(
    f"{_PROGRAM} generate",
    "Load a model, and stream its answer to stdout.",
    'HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --ranks 2',
    (
        flags.SOURCE,
        Flag("prompt", "what to ask, or - to read it from stdin", "PROMPT", required=True),
        flags.RAW,
        flags.SYSTEM,
        *flags.LOAD,
        flags.REPLACE,
        *flags.SAMPLING,
    ),
)


def _commands() -> dict[str, Subcommand]:
    return {"generate": Subcommand(_GENERATE, _generate), "serve": SERVE, **shared_commands(_PROGRAM)}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return 0, 1 for a failure, 2 for a usage error, or the shell's code for a signal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot encode
    try:
        result = _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except ExoError as error:
        _tell(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit
        return 128 + signal.SIGPIPE
    return 1 if _is_bad_news(result) else 0


def _dispatch(words: Sequence[str]) -> object:
    match words:
        case [] | ["--help" | "-h", *_]:
            print(flags.overview(_PROGRAM, {name: each.syntax for name, each in _commands().items()}))
            print(f"{_PROGRAM} --version prints the version.")
        case ["--version", *_]:
            print(_PROGRAM, VERSION)
        case _:
            return dispatch(_PROGRAM, _commands(), words)
    return None


def _is_bad_news(result: object) -> bool:
    if isinstance(result, Removal):
        return bool(result.problems)
    return (isinstance(result, Plan) and not result.fits) or (isinstance(result, Findings) and not result.ok)


def _generate(given: dict[str, Any]) -> None:
    text = _read_stdin() if given["prompt"] == "-" else given["prompt"]
    sampling = flags.pick(given, flags.SAMPLING)
    if not text:
        _GENERATE.refuse("The prompt is empty.")
    if "raw" in given and "system" in given:
        _GENERATE.refuse("--raw uses no chat template, so it has no place for --system. Leave one out.")
    try:  # before the load, which can take minutes
        generate_request(text, **sampling)
        options = load_options(flags.pick(given, (flags.SOURCE, *flags.LOAD)))
    except ExoError as error:
        raise UsageError(str(error)) from None
    with loading.start_and_show(options, "always" if "replace" in given else "never") as model:
        prompt: PromptLike = text
        if "raw" not in given and inner(model).settled().has_chat_template:
            system = [{"role": "system", "content": given["system"]}] if "system" in given else []
            prompt = [*system, {"role": "user", "content": text}]
        elif "raw" not in given:
            ignored = ", without --system" if "system" in given else ""
            _tell(f"{model.name} has no chat template, so it continues the text{ignored}.")
        show_stream(model.stream(prompt, **sampling))


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise UsageError(f"The prompt on stdin is not UTF-8 text (at byte {error.start:,}).") from None


def _tell(message: str) -> None:
    print(f"{_PROGRAM}: {printable(message)}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
