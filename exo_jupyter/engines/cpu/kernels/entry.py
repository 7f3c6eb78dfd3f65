"""The entry point: every thread walks the same list of operations and claims parts of each.

Threads wait for parts to be finished, never for each other to arrive. One that starts late or loses its
core holds up nobody unless it has claimed a part, and any one thread can do the whole step.
"""

import math
import time
from typing import Any

from numba import types
from numba.core import cgutils

from exo_jupyter.engines.cpu.kernels.adapters import adapt
from exo_jupyter.engines.cpu.kernels.all_reduce import add_up, yield_core
from exo_jupyter.engines.cpu.kernels.attention import attend
from exo_jupyter.engines.cpu.kernels.caching import access, compact, store_token
from exo_jupyter.engines.cpu.kernels.experts import expert_parts, mix, route, run_experts
from exo_jupyter.engines.cpu.kernels.language import (
    I32,
    I64,
    at,
    call,
    floats,
    geometry_at,
    increment,
    kernel,
    observe,
    operation_at,
    primitive,
    publish,
    step_at,
)
from exo_jupyter.engines.cpu.kernels.matrix import project, project_parts
from exo_jupyter.engines.cpu.kernels.rounding import round_row
from exo_jupyter.engines.cpu.kernels.row_math import (
    accumulate,
    exact_gelu,
    gelu,
    layer_norm,
    product,
    rescale,
    rms_norm,
    soft_cap,
    sum_of_squares,
    swiglu,
    weigh,
)
from exo_jupyter.engines.cpu.records import COUNTERS, DONE, NUMBER, RELEASED, KernelStep, Kind, Operation

_SPINS = 50_000  # some tens of microseconds: the usual wait for a thread that is running
_YIELDS = 2_000  # about a millisecond more, if nothing else wants this core
_NAP_MICROSECONDS = 50
_LINGERING_MICROSECONDS = 3_000  # the caller's time between the steps of a reply
_PART_ROWS = 8


@primitive(types.int32)
def _nap(builder: Any) -> Any:
    return call(builder, "usleep", I32, I32(_NAP_MICROSECONDS))


@primitive(types.int64)
def _microseconds(builder: Any) -> Any:
    timespec = cgutils.alloca_once(builder, I64, 2)
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
    seconds, nanoseconds = (builder.load(builder.gep(timespec, [I32(field)])) for field in range(2))
    return builder.add(builder.mul(seconds, I64(10**6)), builder.sdiv(nanoseconds, I64(1000)))


@kernel
def _wait(counter: int, count: int) -> None:
    tries = 0
    while observe(counter) < count:
        tries += 1
        if tries > _SPINS + _YIELDS:
            _nap()
        elif tries > _SPINS:
            yield_core()


@kernel
def _linger(step: KernelStep, done: int) -> int:
    """Stay awake for more of this run, or for the next. Returns how many of its operations may be done.

    Waking a thread can take as long as several small layers.
    """
    deadline = _microseconds() + _LINGERING_MICROSECONDS
    while observe(step.progress + 8 * RELEASED) <= done:
        if observe(step.begun) > observe(step.progress + 8 * NUMBER) or _microseconds() > deadline:
            break
        yield_core()
    released: int = observe(step.progress + 8 * RELEASED)
    return released


@kernel
def _run_row(operation: Operation, step: KernelStep, row: int) -> None:
    source = at(step.table, row * step.stride + operation.source)
    target = at(step.table, row * step.stride + operation.target)
    epsilon = geometry_at(step.geometry, 0).epsilon
    if operation.kind == Kind.NORM:
        rms_norm(target, source, operation.weights, operation.width, epsilon)
    elif operation.kind == Kind.LAYER_NORM:
        layer_norm(target, source, operation.weights, operation.bias, operation.width, epsilon)
    elif operation.kind == Kind.ROUND:
        round_row(target, source, operation.width, operation.stored)
    elif operation.kind == Kind.GELU:
        gelu(target, operation.width)
    elif operation.kind == Kind.ADD:
        accumulate(target, source, operation.width)
    elif operation.kind == Kind.SWIGLU:
        swiglu(target, source, operation.width)
    elif operation.kind == Kind.EXACT_GELU:
        exact_gelu(target, operation.width)
    elif operation.kind == Kind.MULTIPLY:
        product(target, source, operation.width)
    elif operation.kind == Kind.SCALE:
        rescale(target, source, operation.factor, operation.width)
    elif operation.kind == Kind.CAP:
        soft_cap(target, operation.factor, operation.width)
    elif operation.kind == Kind.MEAN_SQUARE:
        floats(target)[0] = operation.factor * sum_of_squares(source, operation.width) / operation.width
    elif operation.kind == Kind.SLICE_NORM:
        scale = 1 / math.sqrt(floats(source)[0] + epsilon)
        weigh(target, target, scale, operation.weights, operation.width)
    elif operation.kind == Kind.ROUTE:
        route(source, operation.width, step, row)
    elif operation.kind == Kind.MIX:
        mix(target, operation.width, step, row)
    else:
        store_token(operation, step, row)


@kernel
def _attends(operation: Operation) -> int:
    return operation.kind == Kind.ATTEND or operation.kind == Kind.WEIGH or operation.kind == Kind.SCORE


@kernel
def _accesses(operation: Operation) -> int:
    return operation.kind == Kind.READ or operation.kind == Kind.WRITE or operation.kind == Kind.MEASURE


@kernel
def _is_grouped(operation: Operation) -> int:
    kind = operation.kind
    return kind == Kind.GROUP or kind == Kind.EXPERTS_UP or kind == Kind.EXPERTS_DOWN


@kernel
def _parts(operation: Operation, step: KernelStep, threads: int) -> int:
    kv_heads = geometry_at(step.geometry, 0).kv_heads
    if operation.kind == Kind.PROJECT:
        return project_parts(operation, step, threads)
    if operation.kind == Kind.ADAPT:
        return step.n_adapted * operation.width
    if _is_grouped(operation):
        return expert_parts(operation, step, threads)
    if _attends(operation):
        return step.n_spans * kv_heads * step.pieces
    if operation.kind == Kind.COMPACT or _accesses(operation):
        return 2 * kv_heads
    return (step.rows + _PART_ROWS - 1) // _PART_ROWS


@kernel
def _walk(
    operations: int, first: int, stop: int, step: KernelStep, counters: int, thread: int, threads: int
) -> int:
    """Returns `stop`, unless thread 0 leaves a SUM for its caller to complete: then that one's index."""
    scratch = at(step.scratch, thread * step.scratch_stride)
    for index in range(first, stop):
        operation = operation_at(operations, index)
        if operation.kind == Kind.SUM:
            completed = counters + 8 * COUNTERS * index  # by the caller
            if thread == 0:
                if not (observe(completed) or add_up(operation, step)):
                    return index
                increment(completed + 8)
            _wait(completed + 8, 1)
            continue
        parts = _parts(operation, step, threads)
        if parts == 0:  # as for ADAPT in a step without adapters, which then touches no counter
            continue
        for stage in range(2 if _attends(operation) and step.pieces > 1 else 1):
            claimed = counters + 8 * (COUNTERS * index + 2 * stage)
            finished = claimed + 8
            part = increment(claimed)
            while part < parts:
                if operation.kind == Kind.PROJECT:
                    project(operation, step, part, parts, threads)
                elif operation.kind == Kind.ADAPT:
                    adapt(operation, step, part, thread)
                elif _is_grouped(operation):
                    run_experts(operation, step, part, thread, threads)
                elif operation.kind == Kind.COMPACT:
                    compact(operation, step, part)
                elif _accesses(operation):
                    access(operation, step, part, scratch)
                elif _attends(operation):
                    attend(operation, step, stage, part, scratch)
                else:
                    for row in range(part * _PART_ROWS, min((part + 1) * _PART_ROWS, step.rows)):
                        _run_row(operation, step, row)
                increment(finished)
                part = increment(claimed)
            _wait(finished, parts)
    return stop


@kernel
def run(operations: int, stop: int, step_address: int, counters: int, thread: int, threads: int) -> None:
    """Go on from the operations that are DONE. `counters` is int64 [operations, COUNTERS], zeroed at first.

    Thread 0 goes as far as `stop`. The others follow it, also through its later calls if these come soon,
    so that a pause for a probe does not send them back to Python.
    """
    step = step_at(step_address, 0)
    done = observe(step.progress + 8 * DONE)
    if thread == 0:
        publish(step.progress + 8 * RELEASED, stop)
        publish(step.begun, observe(step.progress + 8 * NUMBER))
    else:
        stop = _linger(step, done)
    while done < stop:
        done = _walk(operations, done, stop, step, counters, thread, threads)
        if thread == 0:
            publish(step.progress + 8 * DONE, done)
            return
        stop = _linger(step, done)
