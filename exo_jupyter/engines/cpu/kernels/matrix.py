"""Products with matrices that are stored in panels: weights, and cached keys and values."""

from exo_jupyter.engines.cpu.kernels.emitting import STREAMS
from exo_jupyter.engines.cpu.kernels.float_tile import PAGED
from exo_jupyter.engines.cpu.kernels.language import at, kernel
from exo_jupyter.engines.cpu.kernels.row_math import accumulate
from exo_jupyter.engines.cpu.kernels.tile import MAX_ROWS, most_panels, most_rows, tile
from exo_jupyter.engines.cpu.records import BLOCK, PANEL, KernelStep, Operation
from exo_jupyter.engines.cpu.storage import FIXED, FloatFormat

_BF16, _F16 = int(FloatFormat.BF16), int(FloatFormat.F16)
PREFETCH_BYTES = 512
_BLOCK_FLOATS = 64 * 1024  # inputs that stay in a core's own cache while the weights pass by
_MIN_BLOCK, _MAX_BLOCK = 8 * MAX_ROWS, 16 * MAX_ROWS  # rows
_PART_LINES = 64 * 1024  # lines of weights times rows: less work is not worth cutting up for balance


@kernel
def _line_bytes(stored: int) -> int:
    return PANEL * (2 if stored in (_BF16, _F16, FIXED) else 4)


@kernel
def multiply(
    outputs: int,
    output_stride: int,
    inputs: int,
    input_stride: int,
    rows: int,
    weights: int,
    stored: int,
    panel_lines: int,
    panels: int,
    depth: int,
    following: int,
) -> None:
    """outputs [rows, panels * PANEL] = inputs [rows, depth] @ weights.

    `weights` is [panels, panel_lines, PANEL], and the first `depth` lines of each panel are used.
    `stored` is their Storage's code. If they are a small matrix, `following` is the distance in bytes to the
    one that is read next; else 0. With PAGED for `stored`, `following` is the list of blocks.
    """
    line_bytes = _line_bytes(stored)
    panel_bytes = panel_lines * line_bytes
    passes = (rows + most_rows(stored) - 1) // most_rows(stored)
    height, taller = rows // passes, rows % passes
    # A tile's panels lie far apart, since memory is fastest when it is read as several long streams.
    done, streams = 0, most_panels(stored, height + (taller > 0))
    while done < panels:
        gap = (panels - done) // streams
        # A tile of one panel makes its streams from the quarters of the next.
        quarters = streams == 1 and not following
        shares = passes * (STREAMS if quarters else 1)
        pace = (line_bytes + shares - 1) // shares
        weight_gap = gap * panel_bytes if streams > 1 else quarters * panel_bytes // STREAMS
        distance = following or (PREFETCH_BYTES if shares == 1 else panel_bytes)
        share = pace * BLOCK if stored == PAGED else depth * line_bytes // shares
        for panel in range(done, done + gap):
            current, row = weights + panel * panel_bytes, 0
            for index in range(passes):
                count = height + (index < taller)
                # Several passes over one panel each fetch a share of the next.
                ahead = current + index * share + (0 if stored == PAGED else distance)
                # fmt: off
                tile(
                    count, streams, stored,
                    at(outputs, row * output_stride + panel * PANEL), 4 * output_stride, 4 * gap * PANEL,
                    at(inputs, row * input_stride), 4 * input_stride,
                    current, weight_gap, depth, ahead, pace, following,
                )
                # fmt: on
                row += count
        done, streams = done + gap * streams, streams // 2


@kernel
def _block_rows(operation: Operation, step: KernelStep) -> int:
    most = min(max(_BLOCK_FLOATS // operation.depth, _MIN_BLOCK), _MAX_BLOCK)
    blocks = (step.rows + most - 1) // most
    return (step.rows + blocks * MAX_ROWS - 1) // (blocks * MAX_ROWS) * MAX_ROWS


@kernel
def project_parts(operation: Operation, step: KernelStep, threads: int) -> int:
    """Each part is a block of rows times a range of panels."""
    block = _block_rows(operation, step)
    blocks = (step.rows + block - 1) // block
    work = operation.width // PANEL * operation.depth * step.rows
    return blocks * threads * max(1, min(work // (threads * _PART_LINES), 8) // blocks)


@kernel
def range_edge(panels: int, index: int, ranges: int) -> int:
    """Where a range of panels begins: between the widest tiles, unless the ranges would be too unequal."""
    unit = 4 if panels >= 32 * ranges else 2 if panels >= 4 * ranges else 1
    return panels if index == ranges else panels // unit * index // ranges * unit


@kernel
def project(operation: Operation, step: KernelStep, part: int, parts: int, threads: int) -> None:
    block = _block_rows(operation, step)
    ranges = parts // ((step.rows + block - 1) // block)
    first_row, index = part // ranges * block, part % ranges
    # Threads claim in turns, so each tends to go on with the panel that it has just prefetched.
    index = index % threads * (ranges // threads) + index // threads
    rows = min(block, step.rows - first_row)
    panels = operation.width // PANEL
    begin, end = range_edge(panels, index, ranges), range_edge(panels, index + 1, ranges)
    depth, stored, stride = operation.depth, operation.stored, step.stride
    inputs = at(step.table, first_row * stride + operation.source)
    outputs = at(step.table, first_row * stride + operation.target + begin * PANEL)
    weights = operation.weights + begin * depth * _line_bytes(stored)
    multiply(outputs, stride, inputs, stride, rows, weights, stored, depth, end - begin, depth, 0)
    if operation.bias:
        for row in range(rows):
            accumulate(at(outputs, row * stride), at(operation.bias, begin * PANEL), (end - begin) * PANEL)
