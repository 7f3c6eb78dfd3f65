"""The capture of the site "router", which displays as a picture of its experts."""

from collections.abc import Sequence
from typing import NamedTuple

from exo_jupyter.client.facade import Facade
from exo_jupyter.client.interventions.captures import Capture
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.protocol.arrays import Floats


class RoutedTokens(NamedTuple):
    """Those of a capture's rows."""

    tokens: Sequence[bytes]
    positions: Sequence[int]


class Routing(Capture, Facade[RoutedTokens], Displayed):
    """By layer, [tokens, experts]: the weight of each expert, which is 0 if it was not chosen."""

    def __init__(
        self, arrays: dict[int, Floats], n_layers: int, unserved: dict[int, str], rows: RoutedTokens
    ) -> None:
        super().__init__("router", arrays, n_layers, unserved)
        self._inner = rows
