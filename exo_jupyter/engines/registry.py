"""Finds an engine's class by its name, and loads a shard with it."""

from pkgutil import resolve_name

from exo_jupyter.engines.base import Engine, OnProgress, Shard, SupportsTensorParallel
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import LoadError

# As text, since each takes a while to import, and may be missing where it is not used.
ENGINES = {
    "cpu": "exo_jupyter.engines.cpu.engine:CpuEngine",
    "mlx": "exo_jupyter.engines.mlx.engine:MlxEngine",
}


def make_engine(name: str, checkpoint: Checkpoint, shard: Shard, report: OnProgress) -> Engine:
    engine_class = resolve_name(ENGINES[name])
    if shard.share and not issubclass(engine_class, SupportsTensorParallel):
        reason = SupportsTensorParallel.lacking_in(name)
        raise LoadError(f"The layers cannot be divided among ranks: {reason}. Use strategy='pipeline'.")
    engine: Engine = engine_class(checkpoint, shard, report)
    return engine
