"""Makes an engine by its name."""

from exo_jupyter.engines.base import Engine, Report, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.model_spec import EngineName


def make_engine(name: EngineName, checkpoint: Checkpoint, shard: Shard, report: Report) -> Engine:
    # Each takes a while to import, and may be missing where it is not used.
    if name == "cpu":
        from exo_jupyter.engines.cpu.engine import CpuEngine

        return CpuEngine(checkpoint, shard, report)
    from exo_jupyter.engines.mlx.engine import MlxEngine

    return MlxEngine(checkpoint, shard, report)
