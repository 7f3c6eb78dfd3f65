"""The commands of `%exo`."""

from typing import Any

from exo_jupyter.client import loading
from exo_jupyter.client.model import Model
from exo_jupyter.commands import flags
from exo_jupyter.commands.commands import Command, shared_commands
from exo_jupyter.commands.flags import Flag, Syntax, UsageError
from exo_jupyter.config.load_options import load_options
from exo_jupyter.display.listings import Log, Models
from exo_jupyter.display.live.activity import show
from exo_jupyter.display.views.model import model_view
from exo_jupyter.notebook.cache_command import KV
from exo_jupyter.notebook.chat_command import CHAT
from exo_jupyter.notebook.current_model import MODEL, chosen_model

NAME = Flag("running", "the same as --model NAME", "NAME")


def _load(given: dict[str, Any]) -> Model:
    options = load_options(flags.pick(given, (flags.SOURCE, *flags.LOAD)))
    return loading.start_and_show(options, "always" if "replace" in given else "if nothing is lost")


def _unload(given: dict[str, Any]) -> Model:
    name = _named(given)
    model = chosen_model(name)
    model._unload(if_unshared=name is None and model.name not in loading.recent_names())
    show(model, model_view(model._info()))
    return model


def _status(given: dict[str, Any]) -> list[Model]:
    name = _named(given)
    models = Models(loading.models() if name is None else [loading.get(name)])
    show(models, models._view())
    return models


def _logs(given: dict[str, Any]) -> Log:
    log = _read_log(_named(given), given.get("rank"))
    show(log, log._view())
    return log


def _read_log(name: str | None, rank: int | None) -> Log:
    if name is None:  # a model that failed to load is not listed, but has a log
        name = next(iter(loading.recent_names()), None) or chosen_model(None).name
    lines = loading.logs(name)
    if rank is None:
        return Log(lines)
    count = next((len(info.ranks) for info in loading.listing() if info.name == name), 0)
    if rank < 0 or 0 < count <= rank:
        choices = f"0 to {count - 1}" if count else "0 or more"
        raise UsageError(f"{name!r} has no rank {rank}. Give --rank {choices}.")
    return Log(line for line in lines if line.rank == rank)


def _named(given: dict[str, Any]) -> str | None:
    names = {given[flag.option] for flag in (NAME, MODEL) if flag.option in given}
    if len(names) > 1:
        raise UsageError(f"Both {' and '.join(map(repr, sorted(names)))} are named. Give one model.")
    return next(iter(names), None)


COMMANDS = {
    "load": Command(
        Syntax(
            "%exo load",
            "Start a model on its ranks, and return it.",
            "HuggingFaceTB/SmolLM2-360M-Instruct --ranks 2",
            (flags.SOURCE, *flags.LOAD, flags.REPLACE),
        ),
        _load,
    ),
    "unload": Command(
        Syntax("%exo unload", "Stop a model, for every notebook.", "SmolLM2-360M-Instruct", (NAME, MODEL)),
        _unload,
    ),
    "status": Command(
        Syntax(
            "%exo status",
            "Show the models and their ranks.",
            "SmolLM2-360M-Instruct",
            (NAME, Flag("--model", "only this model (default: all)", "NAME")),
        ),
        _status,
    ),
    "logs": Command(
        Syntax(
            "%exo logs",
            "Show a model's recent log, also after it has failed.",
            "--rank 1",
            (NAME, MODEL, Flag("--rank", "only this rank's lines", "N", flags.whole)),
        ),
        _logs,
    ),
    "chat": CHAT,
    "kv": KV,
    **shared_commands("%exo"),
}
