"""Stands in for an `mx.distributed` group, so that a model's sums travel by the rank's own transport.

MLX's collectives are lazy: which of them run, and in what order, would depend on what each rank happens to
evaluate. They also spin inside MPI while they wait. These run as they are called.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import mlx.core as mx

from exo_jupyter.engines.base import Peers
from exo_jupyter.engines.mlx.batching import shared
from exo_jupyter.engines.mlx.boundary import to_host
from exo_jupyter.engines.mlx.tape import is_reversing, on_host


class TensorParallelGroup:
    """Gives model code its all-reduces. Until `joined` to its peers, one is a lazy copy, fit for tracing."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._peers: Peers | None = None

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    @contextmanager
    def joined(self, peers: Peers) -> Iterator[None]:
        self._peers = peers
        try:
            yield
        finally:
            self._peers = None

    def all_sum(self, x: mx.array) -> mx.array:
        """The gradient by a value that all ranks hold is kept as a term on each, and summed only here.

        So the sums that mlx-lm's own backward rules ask for are left out.
        """
        if self._peers is None or is_reversing():
            return mx.array(x)
        return on_host(x, self._sum, self._sum)

    @shared
    def _sum(self, x: mx.array) -> mx.array:
        assert self._peers
        values = to_host(mx.contiguous(x.astype(mx.float32)))
        self._peers.all_reduce(values)
        return mx.array(values).astype(x.dtype)

    def all_gather(self, x: mx.array) -> mx.array:
        parts = [x if rank == self._rank else mx.zeros_like(x) for rank in range(self._size)]
        return self.all_sum(mx.concatenate(parts))


@contextmanager
def uncompiled() -> Iterator[None]:
    """For a model's first calls, before and after it is divided. Compiled code cannot wait for ranks.

    MiniMax then compiles a sum, and on Metal, Kimi K3 a whole decode step.
    """
    with mock.patch.object(mx, "compile", lambda function, **_: function):
        yield


def _reroute(name: str) -> None:
    original = getattr(mx.distributed, name)

    def collective(x: mx.array, *, group: Any = None, **options: Any) -> Any:
        if isinstance(group, TensorParallelGroup):
            return getattr(group, name)(x)
        return original(x, group=group, **options)

    setattr(mx.distributed, name, collective)


_reroute("all_sum")
_reroute("all_gather")
