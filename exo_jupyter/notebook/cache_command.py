"""`%exo kv`: the inspector of a cache."""

from typing import Any

from IPython.display import display

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.interventions.trace import Trace
from exo_jupyter.client.kv_cache.cache import KVCache, live_handles
from exo_jupyter.commands.commands import Command
from exo_jupyter.commands.flags import Flag, Syntax, UsageError
from exo_jupyter.display.live.echo import mark_shown
from exo_jupyter.display.live.surfaces import running_shell
from exo_jupyter.notebook import variables
from exo_jupyter.notebook.conversation import conversations_of
from exo_jupyter.notebook.current_model import MODEL, chosen_model

CACHE = Flag(
    "cache",
    "a variable with a KVCache, a Chat or a Trace (default: the %%exo conversation, else the newest cache)",
    "CACHE",
)
_SYNTAX = Syntax("%exo kv", "Open the inspector of a cache, and return the cache.", "cache", (CACHE, MODEL))


def inspectable_names() -> list[str]:
    return [name for name, value in _variables().items() if isinstance(value, KVCache | Chat | Trace)]


def _open(given: dict[str, Any]) -> KVCache | Trace:
    if "cache" in given and "model" in given:
        _SYNTAX.refuse(f"{given['cache']} has its own model. Leave out --model.")
    subject = _named(given["cache"]) if "cache" in given else _default(given.get("model"))
    display(subject)
    mark_shown(subject, remember=False)  # Out would hold its memory on the ranks for good
    return subject


def _named(name: str) -> KVCache | Trace:
    value = variables.look_up(name.removesuffix(".cache"), running_shell().user_ns, "%exo kv")
    if not isinstance(value, KVCache | Chat | Trace):
        _SYNTAX.refuse(f"{name} is of type {type(value).__name__}. Name a KVCache, a Chat or a Trace.")
    return value.cache if isinstance(value, Chat) else value


def _default(name: str | None) -> KVCache:
    model = chosen_model(name)
    if (chat := conversations_of(running_shell()).chat_with(model)).messages:
        return chat.cache
    if caches := [cache for cache in live_handles() if cache._remote.target.name == model.name]:
        return caches[-1]
    names = inspectable_names()
    remedy = f"Name a variable, as in %exo kv {names[-1]}." if names else ""
    raise UsageError(
        f"{model.name!r} has no conversation or cache in this kernel yet. "
        + (remedy or "Ask something with %%exo, or run cache = model.prefill(text).")
    )


def _variables() -> dict[str, Any]:
    return {name: value for name, value in running_shell().user_ns.items() if not name.startswith("_")}


KV = Command(_SYNTAX, _open)
