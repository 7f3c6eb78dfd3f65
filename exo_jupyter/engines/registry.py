"""Finds an engine's class and its survey by its name, and loads a shard with it."""

from collections.abc import Callable
from pkgutil import resolve_name

from exo_jupyter.engines.base import Engine, OnProgress, Shard, SupportsTensorParallel
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.plugins.registry import declaration_of
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import EngineFacts, Structure, Survey

SurveyFunction = Callable[[Checkpoint, Survey], tuple[Structure, EngineFacts]]


def engine_class(name: str) -> type[Engine]:
    """Importing it takes a while. Raises LoadError if there is no such engine."""
    found: type[Engine] = resolve_name(declaration_of(name).engine)
    return found


def engine_survey(name: str) -> SurveyFunction:
    found: SurveyFunction = resolve_name(declaration_of(name).survey)
    return found


def make_engine(name: str, checkpoint: Checkpoint, shard: Shard, report: OnProgress) -> Engine:
    kind = engine_class(name)
    if shard.share and not issubclass(kind, SupportsTensorParallel):
        reason = SupportsTensorParallel.lacking_in(name)
        raise LoadError(f"The layers cannot be divided among ranks: {reason}. Use strategy='pipeline'.")
    load: Callable[[Checkpoint, Shard, OnProgress], Engine] = kind
    return load(checkpoint, shard, report)
