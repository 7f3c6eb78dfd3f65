"""The API's options as flags, for the magics and the command line."""

import argparse
import difflib
import itertools
import json
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast, get_args

from exo_jupyter.client.compression import Budget
from exo_jupyter.plugins.registry import engine_names
from exo_jupyter.protocol.errors import ExoError, RequestError
from exo_jupyter.protocol.llm.kv_cache import Policy
from exo_jupyter.protocol.llm.requests import ReasoningEffort
from exo_jupyter.protocol.llm.sampling_params import SAMPLING_OPTIONS
from exo_jupyter.protocol.load_options import BITS, CACHE_BITS
from exo_jupyter.protocol.model_spec import Dtype, Strategy
from exo_jupyter.protocol.transports import TransportChoice


class UsageError(ExoError):
    """A command was not written as its help says."""


@dataclass(frozen=True)
class Flag:
    """One argument of a command: a switch if it has no `value`, and positional if its name has no dashes.

    Only the spelling of a value is checked here. Its range is the API's business.
    """

    name: str
    help: str
    value: str = ""  # its placeholder in the help
    convert: Callable[[str], Any] = str
    suggestions: tuple[str, ...] = ()
    repeats: bool = False
    required: bool = False

    @property
    def is_positional(self) -> bool:
        return not self.name.startswith("-")

    @property
    def option(self) -> str:
        return self.name.lstrip("-").replace("-", "_")


@dataclass(frozen=True)
class Syntax:
    """What a command accepts. It parses the command's words, and writes its help and its refusals."""

    name: str  # as it is typed, such as "%exo load"
    summary: str
    example: str  # what follows the name
    flags: tuple[Flag, ...]
    surplus: str = "Put quotes around a value that has spaces."  # what to do about a word too many

    def parse(self, words: Sequence[str]) -> dict[str, Any] | None:
        """The options that were given, by their names in the API. None if help was asked for, and printed."""
        parser = self._parser(lambda problem: self.refuse(problem + _dash_hint(problem, words)))
        if asks_for_help(words):
            print(parser.format_help(), end="")
            return None
        given, extra = parser.parse_known_args(words)
        if unknown := [word.partition("=")[0] for word in extra if word.startswith("--") and word != "--"]:
            guess = suggest(unknown[0], [flag.name for flag in self.flags if not flag.is_positional])
            self.refuse(f"There is no flag {unknown[0]}.{guess}")
        if extra:
            self.refuse(f"{extra[0]!r} is one word too many. {self.surplus}")
        options = {option: value for option, value in vars(given).items() if value is not None}
        if both := next((option for option in options if f"no_{option}" in options), None):
            self.refuse(f"--{both} and --no-{both} contradict each other. Leave one out.")
        return options

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{problem}\nExample: {self._example}\nSee: {self.name} --help")

    @property
    def _example(self) -> str:
        return f"{self.name} {self.example}".rstrip()

    def _parser(self, refuse: Callable[[str], NoReturn]) -> argparse.ArgumentParser:
        operands = [f.value if f.required else f"[{f.value}]" for f in self.flags if f.is_positional]
        parser = _Parser(
            refuse,
            usage=" ".join([self.name.replace("%", "%%"), *operands, "[flags]"]),
            description=self.summary,
            epilog=f"example: {self._example}",
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(
                prog, max_help_position=28, width=100
            ),
            allow_abbrev=False,
        )
        for flag in self.flags:
            settings: dict[str, Any] = {"action": "store_true", "default": None}
            if flag.value:
                settings = {"metavar": flag.value, "type": flag.convert}
                settings |= {"action": "append"} if flag.repeats else {}
                settings |= {"nargs": "?"} if flag.is_positional and not flag.required else {}
            parser.add_argument(flag.name, help=flag.help.replace("%", "%%"), **settings)
        return parser


class _Parser(argparse.ArgumentParser):
    def __init__(self, refuse: Callable[[str], NoReturn], **settings: Any) -> None:
        super().__init__(**settings)
        self._refuse = refuse

    def error(self, message: str) -> NoReturn:
        self._refuse(f"{message[0].upper()}{message[1:]}.")


def asks_for_help(words: Sequence[str]) -> bool:
    """Whether `--help` is among the flags. After `--`, every word is an operand."""
    return any(word in ("--help", "-h") for word in itertools.takewhile(lambda word: word != "--", words))


def _dash_hint(problem: str, words: Sequence[str]) -> str:
    """Advice for a value that starts with a dash, which argparse takes for a flag."""
    if starved := re.match(r"Argument (--\S+): expected one argument", problem):
        for word, value in itertools.pairwise(words):
            if word == starved[1] and value.startswith("-"):
                return f" If {value} is its value, write {word}={shlex.quote(value)}"
    return ""


def suggest(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def overview(program: str, commands: Mapping[str, Syntax]) -> str:
    width = max(map(len, commands)) + 2
    rows = "".join(f"  {name:<{width}}{syntax.summary}\n" for name, syntax in commands.items())
    return f"usage: {program} COMMAND [flags]\n\n{rows}\n{program} COMMAND --help lists a command's flags."


def unknown_command(program: str, word: str, commands: Collection[str]) -> UsageError:
    remedy = suggest(word, commands) or f" Its commands are: {', '.join(commands)}."
    return UsageError(f"{program} has no command {word!r}.{remedy}")


def pick(given: Mapping[str, Any], flags: Sequence[Flag]) -> dict[str, Any]:
    """The given ones among `flags`, as the API takes them: `--no-reuse` is `reuse=False`."""
    names = [flag.option for flag in flags if flag.option in given]
    return {name.removeprefix("no_"): not name.startswith("no_") and given[name] for name in names}


def _converter(convert: Callable[[str], Any], wanted: str) -> Callable[[str], Any]:
    def converted(text: str) -> Any:
        try:
            return convert(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}") from None

    return converted


whole = _converter(int, "a whole number")
_real = _converter(float, "a number")
_counts = _converter(lambda text: [int(part) for part in text.split(",")], "numbers such as 10,20")
_words = _converter(shlex.split, 'words for ssh, such as "-p 2222"')


def _unescaped(text: str) -> str:
    """Read `\\n` and `\\t`: a magic's line cannot hold a newline, the commonest stop string."""
    return "\\".join(part.replace(r"\n", "\n").replace(r"\t", "\t") for part in text.split("\\\\"))


def _token_and_amount(text: str) -> tuple[int | str, float]:
    token, _, amount = text.rpartition("=")
    return int(token) if token.isascii() and token.isdecimal() else _unescaped(token), float(amount)


_bias = _converter(_token_and_amount, 'a token and a number, such as 198=-5 or " Paris"=2')


def _budget(text: str) -> Budget:
    policy, _, rows = text.partition(":")
    try:
        return Budget(cast(Policy, policy), keep=int(rows))
    except (ValueError, RequestError):
        wanted = f"a policy ({', '.join(get_args(Policy))}), a colon and the rows to keep"
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}") from None


SOURCE = Flag(
    "source", "a Hugging Face Hub id, a short name from the catalog, or a folder", "MODEL", required=True
)
RAW = Flag("--raw", "continue the text as it is, without the chat template")
SYSTEM = Flag("--system", "the system prompt", "TEXT")
TEMPLATE = (
    Flag(
        "--reasoning-effort",
        "how long a model that reasons does so, from none to max",
        "EFFORT",
        str,
        get_args(ReasoningEffort),
    ),
    Flag(
        "--template-options",
        "variables for the chat template",
        "JSON",
        _converter(json.loads, """JSON such as '{"name": 1}'"""),
    ),
)
REPLACE = Flag("--replace", "replace a model of this name, whatever is lost with it")
HOSTS = Flag(
    "--hosts", "names for ssh, a hostfile, or slurm (default: this machine and the saved hosts)", "HOST,HOST"
)
INTERFACE = Flag(
    "--interface", "the ranks' network, as en0 or 10.0.0.0/24 (default: one that all hosts share)", "NETWORK"
)
SELF_TEST = Flag("--self-test", "also run a tiny model on each host and device, and check its numbers")
HOST = Flag("address", "what you would give ssh, such as studio or me@10.0.0.2", "HOST", required=True)
PYTHON = Flag("--python", "the Python there that has exo-jupyter (default: it is looked for)", "PATH")
BASE_PYTHON = Flag(
    "--python", "the Python there to make the environment from (default: it is looked for)", "PATH"
)
ENGINES = Flag(
    "--engines",
    "the optional engines to install there, with commas, or none (default: all that this machine has)",
    "ENGINES",
    lambda text: [] if text == "none" else text.split(","),
    ("none", *engine_names()),
)
SSH_OPTIONS = Flag("--ssh-options", 'more arguments for ssh, such as "-p 2222"', "TEXT", _words)
MEMORY = Flag(
    "--memory",
    "the most that models may use there, such as 12GB (default: what is free)",
    "SIZE",
    lambda text: int(text) if text.isdecimal() else text,
)
SLOTS = Flag("--slots", "its share of the ranks, when there are more than hosts (default: 1)", "N", whole)
LOAD = (
    Flag(
        "--ranks", "how many processes share the layers (default: one for each host worth using)", "N", whole
    ),
    HOSTS,
    INTERFACE,
    Flag(
        "--transport",
        "auto or encrypted; or mpi or ucx, which between machines are open to the network",
        "TRANSPORT",
        str,
        get_args(TransportChoice),
    ),
    Flag(
        "--strategy",
        "pipeline, or tensor for a slice of every layer on each rank",
        "STRATEGY",
        str,
        get_args(Strategy),
    ),
    Flag("--split", "layers for each rank (default: by memory and speed)", "N,N", _counts),
    Flag(
        "--engine",
        "auto, or a name that `engines` lists; or one for each rank, with commas",
        "ENGINE",
        lambda text: text.split(","),
        ("auto", *engine_names()),
    ),
    Flag("--threads", "for each rank on a CPU (default: a share of the cores)", "N", whole),
    Flag("--dtype", f"the precision: {', '.join(get_args(Dtype))}", "DTYPE", str, get_args(Dtype)),
    Flag("--bits", "4 or 8: quantise the weights while loading", "N", whole, tuple(map(str, BITS))),
    Flag(
        "--cache-bits", "16 or 8: store the KV cache in fewer bits", "N", whole, tuple(map(str, CACHE_BITS))
    ),
    Flag("--draft", "a small model with the same vocabulary, which guesses tokens ahead", "MODEL"),
    Flag(
        "--adapters",
        "a LoRA adapter's folder or Hub id, by name; may be repeated",
        "NAME=SOURCE",
        repeats=True,
    ),
    Flag("--base", "if MODEL is an adapter, the model under it (default: the one that it names)", "MODEL"),
    Flag("--name", "what notebooks call it (default: the last part of MODEL)", "NAME"),
    Flag(
        "--context",
        "the most tokens in a prompt and its reply (default: the model's, if memory allows)",
        "N",
        whole,
    ),
    Flag("--revision", "a branch, tag or commit on the Hub", "REVISION"),
    Flag("--restarts", "how often the model is relaunched after losing a rank (default: 2)", "N", whole),
    Flag("--step-timeout", "when a rank stuck in one step counts as lost (default: 300)", "SECONDS", _real),
    Flag("--trust-remote-code", "allow Python code that comes with the model to run"),
)
SAMPLING = (
    Flag("--max-tokens", "the longest reply (default: up to the end of the context)", "N", whole),
    *(
        Flag(f"--{name.replace('_', '-')}", each.help, each.placeholder, whole if each.kind is int else _real)
        for name, each in SAMPLING_OPTIONS.items()
        if each.placeholder
    ),
    Flag(
        "--stop",
        r"end before this text, where \n is a newline; may be repeated",
        "TEXT",
        _unescaped,
        repeats=True,
    ),
    Flag(
        "--logit-bias",
        "add X to the logit of a token's id or text; may be repeated",
        "TOKEN=X",
        _bias,
        repeats=True,
    ),
    Flag(
        "--choices", "answer with exactly one of these", "TEXT,TEXT", lambda text: _unescaped(text).split(",")
    ),
    Flag("--regex", "answer with a match of this regular expression", "REGEX"),
    Flag("--ignore-eos", "go on past end tokens"),
    Flag("--adapter", "answer with this one of the model's adapters", "NAME"),
    Flag("--no-adapter", "answer with the base of a model that was loaded from an adapter"),
    Flag("--budget", "compress the KV cache as it grows, such as sinks:256", "POLICY:ROWS", _budget),
    Flag("--no-speculate", "do not guess several tokens at a time, from the text so far or with a draft"),
    Flag("--no-reuse", "neither start from a cached prefix nor leave one"),
)
