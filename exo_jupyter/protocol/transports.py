"""What carries the ranks' traffic, as a plan chooses it and as ranks are told."""

from typing import Literal

from exo_jupyter.protocol.wire import Record

TransportName = Literal["mpi", "encrypted", "ucx"]
TransportChoice = Literal["auto", TransportName]


class TransportPlan(Record, frozen=True):
    name: TransportName = "encrypted"
    confined: bool = False  # Open MPI runs in a network namespace of its own
    exposure: str = ""  # what others on the network could do; empty if nothing
    note: str = ""  # why `auto` took it, where there is a choice to make


class Place(Record, frozen=True):
    """Where a rank runs."""

    host: str
    address: str  # IPv4, on the ranks' network


class Endpoint(Record, frozen=True):
    """Where a rank of the encrypted transport waits for the others."""

    path: str = ""  # a Unix socket, for those on its host
    port: int = 0  # at its address, for the rest
