"""The commands of `%exo`, apart from those that it shares with `exo-jupyter`."""

from collections.abc import Sequence
from typing import Any

from IPython.display import display

from exo_jupyter.client import loading
from exo_jupyter.client.chat.chat import Chat, read_conversation
from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.trace import Trace
from exo_jupyter.client.ipython import running_shell
from exo_jupyter.client.kv_cache.cache import KVCache, live_handles
from exo_jupyter.client.model import Model
from exo_jupyter.client.servers import connect
from exo_jupyter.commands import flags
from exo_jupyter.commands.commands import Subcommand, shared_commands
from exo_jupyter.commands.flags import Flag, Syntax, UsageError
from exo_jupyter.config.load_options import load_options
from exo_jupyter.display.live.surfaces import in_notebook, mark_shown
from exo_jupyter.display.presenter import RenderedList, show, view_of
from exo_jupyter.display.views.model import log_view
from exo_jupyter.notebook import variables
from exo_jupyter.notebook.conversation import (
    CHAT_FLAGS,
    GENERATION_FLAGS,
    MODEL,
    NEW,
    chosen_model,
    conversations_of,
)
from exo_jupyter.protocol.status import LogLine

Inspectable = KVCache | Chat | Trace

NAME = Flag("running", "the same as --model NAME", "NAME")
CACHE = Flag(
    "cache",
    "a variable with a KVCache, a Chat or a Trace (default: the %%exo conversation, else the newest cache)",
    "CACHE",
)
_KV = Syntax("%exo kv", "Open the inspector of a cache, and return the cache.", "cache", (CACHE, MODEL))
_CHAT = Syntax(
    "%exo chat",
    "Open the conversation of %%exo as a chat widget, and return it.",
    '--system "Answer briefly." --temperature 0.7',
    (
        Flag("message", "send this first, and wait for the answer", "MESSAGE"),
        NEW,
        MODEL,
        *CHAT_FLAGS,
        *GENERATION_FLAGS,
    ),
    "Put quotes around the message, and around any value that has spaces.",
)


class Log(RenderedList[LogLine]):
    """A list of lines, oldest first. Each has `time`, `rank` (None for the Manager) and `text`."""

    def __str__(self) -> str:
        return view_of(self).text

    def __repr__(self) -> str:
        return f"<Log of {len(self):,} lines>"


def _load(given: dict[str, Any]) -> Model:
    options = load_options(flags.pick(given, (flags.SOURCE, *flags.LOAD)))
    return loading.start_and_show(options, "always" if "replace" in given else "if nothing is lost")


def _unload(given: dict[str, Any]) -> Model:
    name = _named(given)
    model = chosen_model(name)
    inner(model).unload(if_unshared=name is None and model.name not in loading.recent_names())
    return show(model)


def _status(given: dict[str, Any]) -> list[Model]:
    name = _named(given)
    return show(loading.models() if name is None else loading.Models([loading.get(name)]))


def _logs(given: dict[str, Any]) -> Log:
    return show(Log(_read_log(_named(given), given.get("rank")), log_view))


def _read_log(name: str | None, rank: int | None) -> Sequence[LogLine]:
    if name is None:  # a model that failed to load is not listed, but has a log
        name = next(iter(loading.recent_names()), None) or chosen_model(None).name
    lines = loading.logs(name)
    if rank is None:
        return lines
    count = next((len(info.ranks) for info in loading.listing() if info.name == name), 0)
    if rank < 0 or 0 < count <= rank:
        choices = f"0 to {count - 1}" if count else "0 or more"
        raise UsageError(f"{name!r} has no rank {rank}. Give --rank {choices}.")
    return [line for line in lines if line.rank == rank]


def _named(given: dict[str, Any]) -> str | None:
    names = {given[flag.option] for flag in (NAME, MODEL) if flag.option in given}
    if len(names) > 1:
        raise UsageError(f"Both {' and '.join(map(repr, sorted(names)))} are named. Give one model.")
    return next(iter(names), None)


def inspectable_names() -> list[str]:
    names = (name for name, value in running_shell().user_ns.items() if isinstance(value, Inspectable))
    return [name for name in names if not name.startswith("_")]


def _open_inspector(given: dict[str, Any]) -> KVCache | Trace:
    if "cache" in given and "model" in given:
        _KV.refuse(f"{given['cache']} has its own model. Leave out --model.")
    subject = _inspectable(given["cache"]) if "cache" in given else _default_cache(given.get("model"))
    display(subject)
    mark_shown(subject, remember=False)  # Out would hold its memory on the ranks for good
    return subject


def _inspectable(name: str) -> KVCache | Trace:
    value = variables.look_up(name.removesuffix(".cache"), running_shell().user_ns, "%exo kv")
    if not isinstance(value, Inspectable):
        _KV.refuse(f"{name} is of type {type(value).__name__}. Name a KVCache, a Chat or a Trace.")
    return value.cache if isinstance(value, Chat) else value


def _default_cache(name: str | None) -> KVCache:
    model = chosen_model(name)
    if (chat := conversations_of(running_shell()).chat_with(model)).messages:
        return read_conversation(chat).cache  # not chat.cache, which an earlier cell may have changed
    if caches := [cache for cache in live_handles() if inner(cache).model.target.name == model.name]:
        return caches[-1]
    names = inspectable_names()
    remedy = f"Name a variable, as in %exo kv {names[-1]}." if names else ""
    raise UsageError(
        f"{model.name!r} has no conversation or cache in this kernel yet. "
        + (remedy or "Ask something with %%exo, or run cache = model.prefill(text).")
    )


def _open_chat(given: dict[str, Any]) -> Chat:
    chat = conversations_of(running_shell()).configured(_CHAT, given)
    if in_notebook():
        display(chat)
    if "message" in given:
        chat.send(given["message"])
    if not in_notebook():  # text cannot follow the chat, so it comes last
        display(chat)
    mark_shown(chat)
    return chat


COMMANDS = {
    "load": Subcommand(
        Syntax(
            "%exo load",
            "Start a model on its ranks, and return it.",
            "HuggingFaceTB/SmolLM2-360M-Instruct --ranks 2",
            (flags.SOURCE, *flags.LOAD, flags.REPLACE),
        ),
        _load,
    ),
    "unload": Subcommand(
        Syntax("%exo unload", "Stop a model, for every notebook.", "SmolLM2-360M-Instruct", (NAME, MODEL)),
        _unload,
    ),
    "status": Subcommand(
        Syntax(
            "%exo status",
            "Show the models and their ranks.",
            "SmolLM2-360M-Instruct",
            (NAME, Flag("--model", "only this model (default: all)", "NAME")),
        ),
        _status,
    ),
    "logs": Subcommand(
        Syntax(
            "%exo logs",
            "Show a model's recent log, also after it has failed.",
            "--rank 1",
            (NAME, MODEL, Flag("--rank", "only this rank's lines", "N", flags.whole)),
        ),
        _logs,
    ),
    "connect": Subcommand(
        Syntax(
            "%exo connect",
            "Use the models of `exo-jupyter serve`, or of another Jupyter server.",
            "--port 8642",
            (
                Flag("--port", "of the server, if several are running", "N", flags.whole),
                Flag("--pid", "or its process id", "N", flags.whole),
            ),
        ),
        lambda given: show(connect(**given)),
    ),
    "chat": Subcommand(_CHAT, _open_chat),
    "kv": Subcommand(_KV, _open_inspector),
    **shared_commands("%exo"),
}
