"""A tensor split's sums, without a return to Python, which costs as much as a small layer's attention."""

from typing import Any

from llvmlite import ir
from numba import types

from exo_jupyter.engines.cpu.kernels.language import (
    I32,
    I64,
    at,
    call,
    exchange_at,
    kernel,
    pointer,
    primitive,
)
from exo_jupyter.engines.cpu.kernels.row_math import accumulate, rescale
from exo_jupyter.engines.cpu.records import KernelStep, Operation

_ROUNDS, _TRIES = 200, 16  # about half a millisecond. A longer wait goes on in Python, where it can sleep


def _call_at(builder: Any, function: Any, count: Any, *addresses: Any) -> Any:
    signature = ir.FunctionType(I32, [I32, *[I64] * len(addresses)])
    return builder.call(pointer(builder, function, signature), [builder.trunc(count, I32), *addresses])


_start = primitive(types.int32, *[types.int64] * 3)(_call_at)
_test = primitive(types.int32, *[types.int64] * 5)(_call_at)


@primitive(types.CPointer(types.int32), types.int64)
def _integers(builder: Any, address: Any) -> Any:
    return pointer(builder, address, I32)


@primitive(types.int32)
def yield_core(builder: Any) -> Any:
    return call(builder, "sched_yield", I32)


@kernel
def _arrived(address: int) -> int:
    exchange = exchange_at(address, 0)
    state = _integers(exchange.state)
    state[0] = _start(exchange.start, exchange.n_requests, exchange.requests)
    for attempt in range(1, _ROUNDS * _TRIES):
        if state[0]:
            break
        state[0] = _test(
            exchange.test, exchange.n_requests, exchange.requests, exchange.state + 4, exchange.state + 8
        )
        if state[1] and not state[0]:
            return 1
        if attempt % _TRIES == 0:
            yield_core()
    return 0


@kernel
def add_up(operation: Operation, step: KernelStep) -> int:
    """Whether it is done. If not, and the step has an exchange, that has been started."""
    if not step.exchange:
        return 0
    exchange, width = exchange_at(step.exchange, 0), operation.width
    for row in range(step.rows):
        own = at(exchange.terms, (exchange.rank * step.rows + row) * width)
        rescale(own, at(step.table, row * step.stride + operation.source), 1, width)
    if not _arrived(step.exchange):
        return 0
    for row in range(step.rows):
        total = at(step.table, row * step.stride + operation.source)
        rescale(total, at(exchange.terms, row * width), 1, width)
        for rank in range(1, exchange.size):
            accumulate(total, at(exchange.terms, (rank * step.rows + row) * width), width)
    return 1
