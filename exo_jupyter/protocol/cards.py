"""Model cards: what is known of a model before anything is fetched."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.llm.sampling_params import MODEL_OPTIONS
from exo_jupyter.protocol.plans import PlannedHostInfo
from exo_jupyter.protocol.wire import Message, Record

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)

_VERSION = 1
_CAPABILITIES = ("text", "tools", "thinking", "thinking_toggle")
_LARGEST = {"layers": 10**5, "hidden_size": 10**7, "kv_heads": 10**5, "bytes": 10**15, "context": 2**30}
_LABELS = ("family", "quantization", "source")
_FIELDS = ("version", "id", "name", *_LARGEST, *_LABELS, "capabilities", "sampling")
_check = Checks(LoadError)


class ModelCard(Record, frozen=True):
    """The facts that a card states of one model. What it does not state is None or empty."""

    id: str  # a Hub id, or an absolute path
    name: str  # the short one, in lower case
    family: str | None = None
    layers: int | None = None
    hidden_size: int | None = None
    kv_heads: int | None = None
    bytes: int | None = None  # of the weights
    quantization: str | None = None
    context: int | None = None
    capabilities: tuple[str, ...] = ()
    sampling: dict[str, int | float] = {}
    source: str | None = None  # of the figures
    file: str | None = None  # the user's own; None if it is shipped


class CardProblem(NamedTuple):
    file: Path
    reason: str
    name: str  # the short name that it was probably meant to have

    def __str__(self) -> str:
        return f"The model card {self.file} cannot be used. {self.reason}"


class Fit(Record, frozen=True):
    """Whether a model fits on the hosts, as estimated from its card alone."""

    card: ModelCard
    fits: bool | None  # None if the card does not state its size
    hosts: tuple[str, ...] = ()  # the fewest that would hold it
    shortfall: int = 0  # bytes
    downloaded: bool = False

    def fields(self) -> dict[str, Any]:
        """Its fields side by side with the card's, as users see them."""
        own = msgspec.structs.asdict(self)
        return msgspec.structs.asdict(own.pop("card")) | own


class CatalogInfo(Message, frozen=True):
    cards: tuple[Fit, ...]
    hosts: tuple[PlannedHostInfo, ...]
    problems: tuple[str, ...]  # one for each file that could not be used


def card_fields(table: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a ModelCard that a file's table states. Raises LoadError."""
    if "version" not in table:
        raise LoadError(f"version is missing. Put `version = {_VERSION}` on the first line.")
    if (version := _check.whole("version", table["version"], 1, 1000)) != _VERSION:
        raise LoadError(f"It has version {version}, which needs a newer exo-jupyter.")
    if misplaced := table.keys() & MODEL_OPTIONS.keys():
        raise LoadError(f"{min(misplaced)} belongs below a line that says [sampling].")
    _check.known_options(table, _FIELDS)
    if "id" not in table:
        raise LoadError('id is missing. Add a line such as `id = "HuggingFaceTB/SmolLM2-135M-Instruct"`.')
    return {name: _field(name, value) for name, value in table.items() if name != "version"}


def _field(name: str, value: object) -> object:
    if name in _LARGEST:
        return _check.whole(name, value, 1, _LARGEST[name])
    if name in _LABELS:
        return _check.label(name, value, 1000)
    return {"id": _id, "name": _name, "capabilities": _capabilities, "sampling": _sampling}[name](value)


def _id(value: object) -> str:
    text = _check.label("id", value, 4096)
    if os.path.isabs(path := os.path.expanduser(text)):
        return os.path.normpath(path)
    if not HUB_ID.fullmatch(text):
        _check.refuse("id", "a Hub id, or the path of a folder that starts with / or ~", value)
    return text


def _name(value: object) -> str:
    text = _check.label("name", value, 100)
    if "/" in text or not HUB_ID.fullmatch(text):
        _check.refuse("name", "one word of ASCII letters, digits, dots and dashes, such as 'my-model'", value)
    return text.lower()


def _capabilities(value: object) -> tuple[str, ...]:
    items = _check.items("capabilities", value, 'a list such as ["text", "thinking"]', 100)
    return tuple(_check.choice("Each of capabilities", item, _CAPABILITIES) for item in items)


def _sampling(value: object) -> dict[str, int | float]:
    if not isinstance(value, dict):
        _check.refuse("sampling", "a table, begun by a line that says [sampling]", value)
    if misplaced := value.keys() & set(_FIELDS):
        raise LoadError(f"{min(misplaced)} belongs above the line that says [sampling].")
    _check.known_options(value, MODEL_OPTIONS)
    return {name: MODEL_OPTIONS[name].checked(_check, name, given) for name, given in value.items()}
