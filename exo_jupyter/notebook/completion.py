"""Tab completion for the magics."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from IPython.core.completer import CompletionContext, SimpleCompletion, SimpleMatcherResult, context_matcher

from exo_jupyter.client import hosts, loading
from exo_jupyter.commands import flags
from exo_jupyter.commands.commands import STORED, find
from exo_jupyter.commands.flags import Flag, Syntax
from exo_jupyter.config.model_cards import read_card_files
from exo_jupyter.notebook.commands import CACHE, COMMANDS, NAME, inspectable_names
from exo_jupyter.notebook.conversation import ASK, MODEL
from exo_jupyter.protocol.errors import ExoError
from exo_jupyter.protocol.hosts import LOCALHOST, SLURM

_MAGIC = re.compile(r"\s*(?:[^=%#]+=\s*)?(%%?)exo\s(.*)")
_WORD = re.compile(r"""(?:"[^"]*"?|'[^']*'?|\\.?|[^\s"'\\])+""")  # its quote may still be open
_QUOTING = re.compile(r"""\\(.)|["']""")


def _complete(context: CompletionContext) -> SimpleMatcherResult:
    if not (magic := _MAGIC.fullmatch(context.text_until_cursor)):
        return {"completions": []}
    words = _WORD.findall(magic[2])
    typed = words.pop() if words and magic[2].endswith(words[-1]) else ""
    prefix = _QUOTING.sub(r"\1", typed)
    found = {each for each in _candidates(magic[1] == "%%", words, prefix) if each.startswith(prefix)}
    return {
        "completions": [SimpleCompletion(_quoted(each, typed), type="param") for each in sorted(found)],
        "matched_fragment": typed,
        "suppress": True,
    }


matcher = context_matcher(identifier="exo_jupyter", priority=100)(_complete)


def _candidates(is_cell: bool, words: list[str], prefix: str) -> Iterable[str]:
    if is_cell:
        return _arguments(ASK, words, prefix)
    names = [name.split() for name in COMMANDS]
    if following := [name[len(words)] for name in names if name[:-1] == words]:
        return following
    name, rest = find(COMMANDS, words)
    return _arguments(COMMANDS[name].syntax, rest, prefix) if name in COMMANDS else ()


def _arguments(syntax: Syntax, words: list[str], prefix: str) -> Iterable[str]:
    named = {flag.name: flag for flag in syntax.flags if not flag.is_positional}
    operands = [flag for flag in syntax.flags if flag.is_positional]
    awaiting: Flag | None = None
    for word in words:
        if awaiting:
            awaiting = None
        elif word in named and named[word].value:
            awaiting = named[word]
        elif not word.startswith("-"):
            operands = operands[1:]
    if awaiting:
        return _values(awaiting, prefix)
    if operands and not prefix.startswith("-"):
        return _values(operands[0], prefix)
    return [name for name, flag in named.items() if flag.repeats or name not in words] + ["--help"]


def _values(flag: Flag, prefix: str) -> Iterable[str]:
    if flag is flags.SOURCE:
        return [*_card_names(), *_cached_ids(), *_paths(prefix, files=False)]
    if flag is STORED:
        return _cached_ids()
    if flag is CACHE:
        return inspectable_names()
    if flag is flags.HOST:
        return _saved_hosts()
    if flag is flags.HOSTS:
        *earlier, _ = prefix.split(",")
        names = [",".join([*earlier, name]) for name in (LOCALHOST, *_saved_hosts()) if name not in earlier]
        names += [SLURM] if not earlier and "SLURM_JOB_ID" in os.environ else []
        return [*names, *(_paths(prefix, files=True) if "/" in prefix else ())]
    if flag.name in (MODEL.name, NAME.name):
        with contextlib.suppress(ExoError):
            return [info.name for info in loading.listing()]
    return flag.suggestions


def _saved_hosts() -> list[str]:
    try:
        return [host.address for host in hosts.saved()]
    except ExoError:
        return []


def _card_names() -> list[str]:
    return [name for card in read_card_files().cards for name in (card.name, card.id)]


def _cached_ids() -> list[str]:
    from huggingface_hub import constants

    configs = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*/config.json")
    return [config.parents[2].name.removeprefix("models--").replace("--", "/") for config in configs]


def _paths(prefix: str, *, files: bool) -> list[str]:
    parent, start = os.path.split(prefix)
    try:
        with os.scandir(os.path.expanduser(parent or ".")) as entries:
            names = [entry.name + "/" * entry.is_dir() for entry in entries if files or entry.is_dir()]
    except OSError:
        return []
    return [os.path.join(parent, name) for name in names if start or not name.startswith(".")]


def _quoted(text: str, typed: str) -> str:
    """`text`, quoted in the style that the user began."""
    if typed.startswith(("'", '"')):
        return typed[0] + text
    return re.sub(r"""[\s"'\\#]""", r"\\\g<0>", text)
