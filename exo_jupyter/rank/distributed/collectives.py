"""Carries a tensor split's traffic: commands from rank 0, answers to it, and all-reduces among all ranks."""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeVar

import msgspec
import numpy as np

from exo_jupyter.engines.base import PreparedSum
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.wire import encode
from exo_jupyter.rank.distributed.transports.base import Channel, Transport
from exo_jupyter.rank.runtime.vitals import Vitals

Value = TypeVar("Value")

_SPIN_SECONDS = 0.002  # longer than the usual wait for a slower rank, or for the next step of a reply
_DIRECT_FLOATS = 2**14  # up to here a second exchange costs more than the bytes that it saves


class Collectives:
    """Broadcasts, gathers and all-reduces. Every method returns once its messages have left and arrived."""

    def __init__(self, transport: Transport, vitals: Vitals) -> None:
        self.rank, self.size = transport.rank, transport.size
        self._transport, self._vitals = transport, vitals
        self._others = [rank for rank in range(self.size) if rank != self.rank]

    def broadcast(self, message: object) -> None:
        """From rank 0."""
        data = encode(message)
        for rank in self._others:
            self._transport.send(rank, data)
        self._flush()

    def send(self, rank: int, message: object) -> None:
        self._transport.send(rank, encode(message))
        self._flush()

    def receive(self, rank: int, decoder: msgspec.msgpack.Decoder[Value]) -> Value:
        return decoder.decode(self._until(partial(self._transport.poll, rank)))

    def gather(self, decoder: msgspec.msgpack.Decoder[Value]) -> list[Value]:
        """On rank 0: a message from each of the others, in their order."""
        return [self.receive(rank, decoder) for rank in self._others]

    def all_reduce(self, values: Floats) -> None:
        """Sum `values` over the ranks, in place and in their order. So all get the same bits, whatever else
        is in the batch and whatever the transport, which MPI's own reductions do not promise."""
        own = np.ascontiguousarray(values)
        if self.size == 2 or own.size <= _DIRECT_FLOATS:
            _add_in_order([each.reshape(own.shape) for each in self._exchange([own] * self.size)], values)
            return
        # Each rank adds up one piece, and then hands that round.
        flat, edges = own.reshape(-1), (own.size * rank // self.size for rank in range(self.size + 1))
        pieces = [flat[begin:end] for begin, end in pairwise(edges)]
        _add_in_order(self._exchange(pieces), pieces[self.rank])
        values[...] = np.concatenate(self._exchange([pieces[self.rank]] * self.size)).reshape(own.shape)

    def prepare(self, shape: tuple[int, ...]) -> PreparedSum | None:
        return self._transport.prepare_sum(shape) if math.prod(shape) <= _DIRECT_FLOATS else None

    def finish(self, prepared: PreparedSum, total: Floats) -> None:
        self._until(lambda: prepared.arrived() or None)
        _add_in_order(list(prepared.terms), total)

    def _exchange(self, outgoing: Sequence[Floats]) -> list[Floats]:
        """Each rank gets its entry of `outgoing`. Returns what each had for this one."""
        transport, terms = self._transport, list(outgoing)
        for rank in self._others:
            transport.send(rank, outgoing[rank].reshape(-1).view(np.uint8).data, Channel.SUM)
        for rank in self._others:
            terms[rank] = np.frombuffer(self._until(partial(transport.poll, rank, Channel.SUM)), np.float32)
        self._flush()
        return terms

    def _flush(self) -> None:
        if self._transport.sending:
            self._until(lambda: self._transport.flush() or None)

    def _until(self, attempt: Callable[[], Value | None]) -> Value:
        """Wait for `attempt` to give a value. It yields before it sleeps, as ranks may share a core."""
        self._vitals.held_up, began = True, time.perf_counter()
        while (result := attempt()) is None:
            if (waited := time.perf_counter() - began) < _SPIN_SECONDS:
                os.sched_yield()
            else:
                self._transport.pause(waited)
        self._vitals.go_on(time.perf_counter() - began)
        return result


def _add_in_order(terms: Sequence[Floats], total: Floats) -> None:
    """`total` may be one of the terms."""
    np.add(sum(terms[1:-1], terms[0]), terms[-1], out=total)
