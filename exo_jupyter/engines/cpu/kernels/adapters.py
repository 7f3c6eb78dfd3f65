"""LoRA: adds a low-rank product to a projection's outputs, with another adapter for each span of rows."""

from exo_jupyter.engines.cpu.kernels.language import adapted_span_at, at, kernel, low_rank_at
from exo_jupyter.engines.cpu.kernels.matrix import multiply
from exo_jupyter.engines.cpu.kernels.row_math import accumulate, rescale
from exo_jupyter.engines.cpu.records import ADAPTED_OUTPUTS, ADAPTED_ROWS, PANEL, KernelStep, Operation

_AHEAD_BYTES = 16 * 1024  # the factors are too small to be read as several streams, and lie end to end


@kernel
def adapt(operation: Operation, step: KernelStep, part: int, thread: int) -> None:
    """A part is one span times one matrix. It does both products, so no thread waits between them."""
    span = adapted_span_at(step.adapted, part % step.n_adapted)
    matrix, column = operation.first + part // step.n_adapted, operation.target
    update = low_rank_at(span.updates, matrix)
    if update.rank == 0:
        return
    for earlier in range(operation.first, matrix):
        column += low_rank_at(span.updates, earlier).width
    rows, stride = at(step.table, span.first * step.stride), step.adapting_stride
    outputs = at(step.adapting, thread * ADAPTED_ROWS * stride)
    low = at(outputs, ADAPTED_OUTPUTS)
    # fmt: off
    multiply(
        low, stride, at(rows, operation.source), step.stride, span.length,
        update.a, update.stored, update.depth, (update.rank + PANEL - 1) // PANEL, update.depth, _AHEAD_BYTES,
    )
    for row in range(span.length):
        rescale(at(low, row * stride), at(low, row * stride), update.scale, update.rank)
    for begin in range(0, update.width, ADAPTED_OUTPUTS):
        width, panels = min(ADAPTED_OUTPUTS, update.width - begin), update.b + begin * update.output_bytes
        multiply(
            outputs, stride, low, stride, span.length,
            panels, update.stored, update.rank, width // PANEL, update.rank, _AHEAD_BYTES,
        )
        for row in range(span.length):
            accumulate(at(rows, row * step.stride + column + begin), at(outputs, row * stride), width)
    # fmt: on
