"""Run a language model across MPI ranks from a notebook.

    import exo_jupyter as exo

    model = exo.load("HuggingFaceTB/SmolLM2-135M-Instruct", ranks=2)
    print(model.generate([{"role": "user", "content": "Why is the sky blue?"}]))

The names in `__all__` are the public interface. Every submodule is internal.
"""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from exo_jupyter.client import presenter as _presenter
from exo_jupyter.protocol.version import VERSION as _VERSION

if _TYPE_CHECKING:
    from exo_jupyter.client.api_key import api_key
    from exo_jupyter.client.catalog import Card, catalog
    from exo_jupyter.client.chat.chat import Chat
    from exo_jupyter.client.chat.turn import ChatStream
    from exo_jupyter.client.comparison import Comparison, compare
    from exo_jupyter.client.compression import Budget
    from exo_jupyter.client.engines import EngineInfo, list_engines
    from exo_jupyter.client.harvest.reader import Examples, Harvest, open_harvest
    from exo_jupyter.client.interventions.attribution import Attribution
    from exo_jupyter.client.interventions.edits import (
        Ablate,
        Clamp,
        Hook,
        Mask,
        Noise,
        Patch,
        Project,
        Read,
        Steer,
    )
    from exo_jupyter.client.interventions.gradients import Direction, Gradients, LogitDiff, LogProb, Loss
    from exo_jupyter.client.interventions.lens import Lens, Predictions
    from exo_jupyter.client.interventions.trace import Trace, open_trace
    from exo_jupyter.client.kv_cache.cache import CacheLayer, HeldCache, KVCache
    from exo_jupyter.client.loading import get, load, models
    from exo_jupyter.client.model import Adapter, Model, Rank
    from exo_jupyter.client.plan import Plan, PlannedHost, PlannedRank, plan
    from exo_jupyter.client.reply import Alternative, Chunk, Reply, Stats, Usage
    from exo_jupyter.client.servers import Server, connect
    from exo_jupyter.client.storage import StoredModel, remove_stored, storage
    from exo_jupyter.client.stream import Stream
    from exo_jupyter.client.tools.calls import ToolCall, ToolResult
    from exo_jupyter.client.weights import Weights
    from exo_jupyter.protocol.errors import (
        ChatWarning,
        ExoError,
        LoadError,
        RankError,
        ReplayWarning,
        RequestError,
        RestartWarning,
    )
    from exo_jupyter.protocol.hosts import Host

__version__ = _VERSION
__all__ = [
    "Ablate",
    "Adapter",
    "Alternative",
    "Attribution",
    "Budget",
    "CacheLayer",
    "Card",
    "Chat",
    "ChatStream",
    "ChatWarning",
    "Chunk",
    "Clamp",
    "Comparison",
    "Direction",
    "EngineInfo",
    "Examples",
    "ExoError",
    "Gradients",
    "Harvest",
    "HeldCache",
    "Hook",
    "Host",
    "KVCache",
    "Lens",
    "LoadError",
    "LogProb",
    "LogitDiff",
    "Loss",
    "Mask",
    "Model",
    "Noise",
    "Patch",
    "Plan",
    "PlannedHost",
    "PlannedRank",
    "Predictions",
    "Project",
    "Rank",
    "RankError",
    "Read",
    "ReplayWarning",
    "Reply",
    "RequestError",
    "RestartWarning",
    "Server",
    "Stats",
    "Steer",
    "StoredModel",
    "Stream",
    "ToolCall",
    "ToolResult",
    "Trace",
    "Usage",
    "Weights",
    "api_key",
    "catalog",
    "compare",
    "connect",
    "get",
    "list_engines",
    "load",
    "models",
    "open_harvest",
    "open_trace",
    "plan",
    "remove_stored",
    "storage",
]

_HOMES = (
    "protocol.errors",
    "protocol.hosts",
    "client.api_key",
    "client.servers",
    "client.tools.calls",
    "client.reply",
    "client.stream",
    "client.chat.turn",
    "client.chat.chat",
    "client.interventions.edits",
    "client.interventions.gradients",
    "client.interventions.lens",
    "client.interventions.attribution",
    "client.interventions.trace",
    "client.kv_cache.cache",
    "client.compression",
    "client.harvest.reader",
    "client.weights",
    "client.model",
    "client.comparison",
    "client.loading",
    "client.plan",
    "client.catalog",
    "client.engines",
    "client.storage",
)


def __getattr__(name: str) -> _Any:
    # Imported on first use, since every rank, agent and helper process imports this package too.
    if name in __all__:
        for home in _HOMES:
            if value := getattr(_import_module(f"{__name__}.{home}"), name, None):
                return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: _Any) -> None:
    """Called by `%load_ext exo_jupyter`."""
    _import_module("exo_jupyter.notebook.magics").register(shell)


def _jupyter_server_extension_points() -> list[dict[str, _Any]]:
    from exo_jupyter.server.extension import ExoExtension

    return [{"module": __name__, "app": ExoExtension}]


def _display() -> _presenter.Presenter:
    from exo_jupyter.display import presenter

    return presenter


_presenter.install(_display)
if "ipykernel" in _sys.modules:  # so that a Chat or a cache displays as its widget, also without %load_ext
    _import_module("exo_jupyter.notebook.widgets.offer").offer_widgets(_sys.modules["IPython"].get_ipython())
