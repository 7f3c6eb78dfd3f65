"""A mixture of experts. Tokens are grouped by expert, so that a step reads each chosen expert once.

Each of a token's choices has a working row, and an expert's working rows are adjacent. The grouping shows
in no bit: a product's rows do not affect each other, and a token's experts are added in the order of their
scores.
"""

from numba import float32

from exo_jupyter.engines.cpu.kernels.language import (
    at,
    expert_group_at,
    expert_matrix_at,
    floats,
    int32s,
    int64s,
    kernel,
    mixture_at,
)
from exo_jupyter.engines.cpu.kernels.matrix import multiply, range_edge
from exo_jupyter.engines.cpu.kernels.rounding import round_row
from exo_jupyter.engines.cpu.kernels.row_math import exponentiate, swiglu
from exo_jupyter.engines.cpu.kernels.vector import load, splat, store
from exo_jupyter.engines.cpu.records import (
    GROUP_ROWS,
    LANES,
    PANEL,
    ExpertGroup,
    ExpertMatrix,
    KernelStep,
    Kind,
    Mixture,
    Operation,
    dtype_of,
)

_TAKEN = -1.0  # in place of a chosen expert's score; the others are never negative
_GROUP_BYTES = dtype_of(ExpertGroup).itemsize
_PART_LINES = 32 * 1024  # lines of weights times rows: less work is not worth cutting up for balance
_THREAD_PARTS = 8  # at most, unless there are more groups


@kernel
def route(scores: int, width: int, step: KernelStep, row: int) -> None:
    """Choose a token's experts, the best first. A NaN makes every share NaN, and still chooses real ones."""
    mixture = mixture_at(step.mixture, 0)
    choices, shares = at(mixture.choices, row * mixture.chosen), at(mixture.shares, row * mixture.chosen)
    denominator, kept = exponentiate(scores, 0, mixture.experts, width), float32(0)
    for choice in range(mixture.chosen):
        best, peak = 0, float32(_TAKEN)
        for expert in range(mixture.experts):
            if not floats(scores)[expert] <= peak and floats(scores)[expert] != _TAKEN:
                best, peak = expert, floats(scores)[expert]
        int32s(choices)[choice], floats(shares)[choice] = best, peak / denominator
        floats(scores)[best] = _TAKEN
        kept += floats(shares)[choice]
    for i in range(0, width, LANES):
        store(scores, i, splat(0))
    for choice in range(mixture.chosen):
        if mixture.normalised:
            floats(shares)[choice] /= kept
        floats(scores)[int32s(choices)[choice]] = floats(shares)[choice]


@kernel
def mix(target: int, width: int, step: KernelStep, row: int) -> None:
    """target = the sum of a token's experts' outputs, each times its share."""
    mixture = mixture_at(step.mixture, 0)
    for i in range(0, width, LANES):
        store(target, i, splat(0))
    for choice in range(row * mixture.chosen, (row + 1) * mixture.chosen):
        output = at(mixture.table, int32s(mixture.choices)[choice] * mixture.stride + mixture.outputs)
        share = splat(floats(mixture.shares)[choice])
        for i in range(0, width, LANES):
            store(target, i, load(target, i) + load(output, i) * share)


@kernel
def _group(mixture: Mixture, rows: int) -> None:
    """A counting sort of the choices. The busiest expert comes first, so that threads finish together."""
    choices, counts, order = int32s(mixture.choices), int32s(mixture.counts), int32s(mixture.order)
    for expert in range(mixture.experts):
        counts[expert] = 0
    for choice in range(rows * mixture.chosen):
        counts[choices[choice]] += 1
    used = 0
    for expert in range(mixture.experts):
        if counts[expert]:
            place = used
            while place and counts[order[place - 1]] < counts[expert]:
                order[place] = order[place - 1]
                place -= 1
            order[place] = expert
            used += 1
    first = n_groups = 0
    for place in range(used):
        expert = order[place]
        count = counts[expert]
        pieces = (count + GROUP_ROWS - 1) // GROUP_ROWS
        for piece in range(pieces):
            begin, end = count * piece // pieces, count * (piece + 1) // pieces
            group = int64s(mixture.groups + _GROUP_BYTES * n_groups)  # an ExpertGroup's fields
            group[0], group[1], group[2] = expert, first + begin, end - begin
            n_groups += 1
        counts[expert] = first  # from here on, its next free working row
        first += count
    int64s(mixture.n_groups)[0] = n_groups
    for choice in range(rows * mixture.chosen):
        expert = choices[choice]
        choices[choice], int32s(mixture.tokens)[counts[expert]] = counts[expert], choice // mixture.chosen
        counts[expert] += 1


@kernel
def _balanced_parts(operation: Operation, step: KernelStep, threads: int) -> int:
    work = operation.width // PANEL * operation.depth * step.rows * mixture_at(step.mixture, 0).chosen
    return threads * max(1, min(work // (threads * _PART_LINES), _THREAD_PARTS))


@kernel
def expert_parts(operation: Operation, step: KernelStep, threads: int) -> int:
    """Enough for any routing: a thread that comes late must count the same, when the groups are another's."""
    if operation.kind == Kind.GROUP:
        return 1
    mixture = mixture_at(step.mixture, 0)
    choices = step.rows * mixture.chosen
    return min(mixture.experts, choices) + choices // GROUP_ROWS + _balanced_parts(operation, step, threads)


@kernel
def _gather(target: int, source: int, matrix: ExpertMatrix) -> None:
    """Copy a row of inputs, in the form that `matrix` reads."""
    if matrix.rounds:
        round_row(target, source, matrix.depth, matrix.stored)
    else:
        for i in range(0, matrix.depth, LANES):
            store(target, i, load(source, i))


@kernel
def run_experts(operation: Operation, step: KernelStep, part: int, thread: int, threads: int) -> None:
    """A part of EXPERTS_UP or EXPERTS_DOWN is a group times a range of panels. Spare parts are empty."""
    mixture = mixture_at(step.mixture, 0)
    if operation.kind == Kind.GROUP:
        _group(mixture, step.rows)
        return
    n_groups, panels = int64s(mixture.n_groups)[0], operation.width // PANEL
    if n_groups == 0:
        return
    ranges = min(panels, (_balanced_parts(operation, step, threads) + n_groups - 1) // n_groups)
    if part >= n_groups * ranges:
        return
    group = expert_group_at(mixture.groups, part // ranges)
    begin, end = range_edge(panels, part % ranges, ranges), range_edge(panels, part % ranges + 1, ranges)
    rows, stride = at(mixture.table, group.first * mixture.stride), mixture.stride
    inputs, input_stride = (
        at(mixture.inputs, thread * GROUP_ROWS * mixture.input_stride),
        mixture.input_stride,
    )
    is_up, gathered = operation.kind == Kind.EXPERTS_UP, -1
    for index in range(0 if is_up else 2, 2 if is_up else 3):
        matrix = expert_matrix_at(operation.weights, 3 * group.expert + index)
        if not (is_up or matrix.rounds):
            inputs, input_stride = rows, stride
        elif matrix.stored != gathered:
            for row in range(group.length):
                token = int32s(mixture.tokens)[group.first + row]
                normed = at(step.table, token * step.stride + operation.source)
                _gather(at(inputs, row * input_stride), normed if is_up else at(rows, row * stride), matrix)
            gathered = matrix.stored
        # fmt: off
        multiply(
            at(rows, (mixture.outputs if index else 0) + begin * PANEL), stride,
            inputs, input_stride, group.length,
            matrix.panels + begin * matrix.panel_bytes, matrix.stored,
            matrix.lines, end - begin, matrix.lines, 0,
        )
        # fmt: on
    if is_up:
        for row in range(group.length):
            gate = at(rows, row * stride + begin * PANEL)
            swiglu(gate, at(gate, mixture.outputs), (end - begin) * PANEL)
