"""The sums over ranks in one pass of a slice."""

from exo_jupyter.engines.base import Peers
from exo_jupyter.engines.cpu.records import Exchange, address, packed
from exo_jupyter.protocol.arrays import Floats


class AllReduces:
    """Of `values`, the columns of the pass's table that every SUM names.

    Attributes:
        exchange: The address of the kernels' Exchange, or 0 if they must leave each sum to `complete`.
    """

    def __init__(self, peers: Peers, values: Floats) -> None:
        self._peers, self._values = peers, values
        self._prepared = prepared = peers.prepare(values.shape)
        self.exchange = 0
        if prepared:
            arrays = address(prepared.requests), address(prepared.state), address(prepared.terms)
            sizes = len(prepared.requests), peers.rank, peers.size
            self._record = packed([Exchange._make([prepared.start, prepared.test, *arrays, *sizes])])
            self.exchange = address(self._record)

    def complete(self) -> None:
        """The sum that the kernels have given up on."""
        if self._prepared:
            self._peers.finish(self._prepared, self._values)
        else:
            self._peers.all_reduce(self._values)
