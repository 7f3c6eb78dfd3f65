"""Reads a load's adapters on a rank, or in a helper that checks them for one."""

from collections.abc import Sequence
from pathlib import Path

from exo_jupyter.engines.base import Engine, OnProgress, SupportsAdapters
from exo_jupyter.engines.checkpoint.adapter import Adapter, read_adapter
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.messages.rank import AdapterFolder
from exo_jupyter.rank.text_worker.adapter_tokenizer import own_tokenizer


def read_from(place: AdapterFolder, base: Checkpoint) -> Adapter:
    return read_adapter(Path(place.folder), base, Path(place.headers) if place.headers else None)


def load_adapters(engine: Engine, adapters: dict[str, Adapter], report: OnProgress) -> None:
    for name, adapter in adapters.items():
        if not isinstance(engine, SupportsAdapters):
            reason = SupportsAdapters.lacking_in(engine.name)
            raise LoadError(f"The adapter {name!r} cannot be applied: {reason}. Choose another engine.")
        report(f"loading the adapter {name}", 0, 0)
        engine.load_adapter(name, adapter)


def default_tokenizer(adapters: Sequence[AdapterFolder], base: Checkpoint) -> Path | None:
    """The folder of the adapter that the model was loaded from, if that has a tokenizer or template."""
    return next((own_tokenizer(Path(each.folder), base.folder) for each in adapters if each.is_default), None)
