"""The models that have cards, and which of them fit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from exo_jupyter.client.facade import Facade
from exo_jupyter.client.loading import hub_settings
from exo_jupyter.client.presenter import DisplayedAsHtml, DisplayList, presenter
from exo_jupyter.client.rpc.connection import shared_connection
from exo_jupyter.config.hostfile import read_hosts
from exo_jupyter.config.model_cards import catalog_request
from exo_jupyter.protocol.cards import CatalogInfo, Fit
from exo_jupyter.protocol.hosts import Host


@dataclass(frozen=True, repr=False)
class Card(Facade[Fit], DisplayedAsHtml):
    """A model's card, and whether the model would fit. What the card does not state is None or empty."""

    id: str  # a Hub id or a folder
    name: str  # the short one, which `load` takes too
    family: str | None
    layers: int | None
    hidden_size: int | None
    kv_heads: int | None
    bytes: int | None  # of the weights
    quantization: str | None
    context: int | None
    capabilities: tuple[str, ...]
    sampling: dict[str, float]
    source: str | None  # of the figures
    file: str | None  # the user's own; None if it is shipped
    fits: bool | None  # None if its size is not stated
    hosts: tuple[str, ...]  # the fewest that would hold it
    shortfall: int  # bytes
    downloaded: bool  # whether this machine and the hosts together have all its files
    _inner: Fit = field(compare=False)

    def __repr__(self) -> str:
        verdict = {True: "fits", False: "does not fit", None: "size unknown"}[self.fits]
        return f"<Card {self.name!r}: {self.id}, {verdict}{', downloaded' * self.downloaded}>"


class Catalog(DisplayList[Card], Facade[CatalogInfo]):
    """A list of cards, the smallest model first. `problems` has a line for each file that is of no use."""

    def __init__(self, info: CatalogInfo) -> None:
        super().__init__(Card(**fit.fields(), _inner=fit) for fit in info.cards)
        self._inner = info
        self.problems = list(info.problems)

    def __str__(self) -> str:
        return presenter().bundle_of(self)["text/plain"]


def catalog(*, hosts: Sequence[str | Host] | str | os.PathLike[str] | None = None) -> Catalog:
    """The shipped cards and your own, and which would fit in the memory that is free now. Nothing is fetched.

    Args:
        hosts: As for `load`. Those that cannot be reached are left out.
    """
    question = catalog_request(None if hosts is None else read_hosts(hosts), hub_settings())
    doing = "asking the hosts for their free memory"
    return presenter().show_wait(
        "Catalog", doing, lambda: Catalog(shared_connection().ask(question, CatalogInfo))
    )
