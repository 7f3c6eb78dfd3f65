"""Makes a kernel display the client's objects as widgets. Nothing heavy is imported until one is shown."""

from functools import partial
from importlib import import_module
from typing import Any

# A class of the client, and the module here whose `show` displays one.
_SHOWN_BY: dict[str, str] = {
    "chat.chat.Chat": "chat.widget",
    "kv_cache.cache.KVCache": "inspector",
    "interventions.trace.Trace": "inspector",
}


def offer_widgets(shell: Any) -> None:
    """Register the widgets with a kernel's `shell`. In a terminal, the objects keep their own text."""
    if getattr(shell, "kernel", None) is None:
        return
    for kind, module in _SHOWN_BY.items():
        home, _, name = f"exo_jupyter.client.{kind}".rpartition(".")
        shell.display_formatter.ipython_display_formatter.for_type_by_name(home, name, partial(_show, module))


def _show(module: str, value: object) -> None:
    import_module(f"{__package__}.{module}").show(value)
