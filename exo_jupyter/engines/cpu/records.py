"""The data that Python hands to the kernels. In memory each record is a C struct of 8-byte fields.

A step works on one float32 table with a row for each token. Every activation has its own columns in
that table, so an operation names its operands by column and serves any batch unchanged.
"""

import array
import math
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cache_format import row_bytes

LANES = 16  # floats in a vector; LLVM splits it on processors with narrower registers
PANEL = 16  # outputs whose weights are stored side by side: a matrix is [panels, lines, PANEL]
BLOCK = 32  # slots of one head in a block of the cache
LIST_FLOATS = 32  # in a thread's scratch, the room for a list of blocks or for one number of each slot
GROUP_ROWS = 72  # the most tokens that one pass over an expert's weights serves
ADAPTED_ROWS = 24  # the most tokens that one pass over an adapter's factors serves
ADAPTED_OUTPUTS = 512  # of each, that are made before they are added to the table
LINE_BYTES = 64
COUNTERS = LINE_BYTES // 8  # int64s that each operation has for its progress
# The int64s of a run's progress: how many operations thread 0 had done when it last returned; how many it
# has let all threads do; and the number of that stretch among those of its thread pool.
DONE, RELEASED, NUMBER = range(3)

Address = int
_Record = TypeVar("_Record", bound=tuple[Any, ...])


class Kind(IntEnum):
    NORM = 0  # target = rms_norm(source) * weights
    ADD = 1  # target += source
    SWIGLU = 2  # target = silu(target) * source
    PROJECT = 3  # target = source @ weights.T + bias
    STORE = 4  # normalise and rotate the queries and keys at source; cache the keys and values
    ATTEND = 5  # target = attention of the queries at source
    # weights [heads, rows, width] = what ATTEND would give to each head's slots from the position `first` on.
    # The last columns are for reread tokens' own rows, one for each.
    WEIGH = 6
    MEASURE = 7  # like READ, with a row's squared length in place of its numbers
    LAYER_NORM = 8  # target = rms_norm(source - its mean) * weights + bias
    GELU = 9  # target = gelu(target), in the form with tanh
    ROUND = 10  # target = source as integers, which a PROJECT of quantised weights reads
    SUM = 11  # source = its sum over the ranks of a tensor split, by thread 0
    # These and MEASURE work on the cache of the step's one token, whose position is the sequence's length.
    READ = 12  # weights, bias = a layer's keys, values: each [kv_heads, width, head_dim]
    WRITE = 13  # the inverse
    COMPACT = 14  # move a layer's rows from the slots that the HeadCaches at `weights` gave them
    EXACT_GELU = 15  # target = gelu(target), in the form with erf
    MULTIPLY = 16  # target *= source
    SCALE = 17  # target = source * factor
    CAP = 18  # target = factor * tanh(target / factor)
    MEAN_SQUARE = 19  # target[0] = factor * the mean of source's squares
    SLICE_NORM = 20  # target = rms_norm(target) * weights, given the whole row's mean square in source[0]
    # A mixture of experts, in this order. They work in the step's Mixture.
    ROUTE = 21  # choose each token's experts by the scores at source, which become their shares, or 0
    GROUP = 22  # give each choice a working row, with those of one expert together
    EXPERTS_UP = 23  # from source to the working rows' SwiGLU; weights are ExpertMatrices, [experts, 3]
    EXPERTS_DOWN = 24  # from there to their outputs
    MIX = 25  # target = the sum of those outputs, each times its share
    SCORE = 26  # like WEIGH, before the softmax. Masked places are not written
    # target += what each row's adapter makes of source, for `width` adjacent matrices from the `first` on
    ADAPT = 27


class Operation(NamedTuple):
    kind: int
    source: int  # a column
    target: int = 0  # a column
    # The columns written; for ROUND and MEAN_SQUARE, those read; for STORE, those of a head that turn.
    width: int = 0
    weights: Address = 0  # for STORE, the query and key norms [2, head_dim], or 0
    # PROJECT; LAYER_NORM has a bias too
    depth: int = 0  # lines in a panel
    stored: int = 0  # a Storage's code; ROUND has that of the matrix which follows
    bias: Address = 0  # float32 [width], or 0
    # Those that use the cache
    layer: int = 0  # counted from the shard's first
    window: int = 0  # the positions that a token sees, with its own; 0 for all
    first: int = 0
    rotation: int = 0  # the column of the cosines, which the sines follow
    scores: Address = 0  # for ATTEND and WEIGH: what replaces their own, laid out as SCORE writes them
    factor: float = 1.0


class Geometry(NamedTuple):
    """What all layers of a shard share."""

    heads: int
    kv_heads: int
    head_dim: int
    keys: int  # columns from the queries to the keys
    values: int  # and to the values
    interleaved: int  # whether RoPE pairs neighbours, rather than the two halves of a head
    epsilon: float
    query_scale: float
    score_cap: float  # 0 for none
    cache_bits: int  # 32, 16 or 8
    groups: int  # at 8 bits, the scales of one key or value
    key_bytes: int  # of a block
    value_bytes: int


class HeadCache(NamedTuple):
    """One sequence's rows in one layer and key-value head. They fill its slots in the order of positions."""

    blocks: Address  # int32: the pool's block for each BLOCK slots
    kept: Address  # int32 [n_kept]: the positions that it has below `unbroken`
    n_kept: int
    unbroken: int  # it has all from here on


class KernelToken(NamedTuple):
    position: int
    caches: Address  # its sequence's HeadCaches, [layers, kv_heads]
    aside: Address = 0  # if it is reread, a block for each head that takes its new row, in every layer


class Span(NamedTuple):
    """Ascending tokens of one sequence, which attend together."""

    first: int  # a row
    length: int


class Exchange(NamedTuple):
    """An all-reduce as the kernels see it: the addresses in an `engines.base.PreparedSum`."""

    start: Address
    test: Address
    requests: Address
    state: Address
    terms: Address
    n_requests: int
    rank: int
    size: int


class ExpertMatrix(NamedTuple):
    """An expert has three: its gate, the other half of its SwiGLU, and its way down."""

    panels: Address
    panel_bytes: int
    lines: int  # in a panel
    depth: int  # inputs
    stored: int  # a Storage's code
    rounds: int  # and whether it wants its inputs rounded


class ExpertGroup(NamedTuple):
    """Adjacent working rows of one expert: at most GROUP_ROWS."""

    expert: int
    first: int
    length: int


class Mixture(NamedTuple):
    """What a shard's layers of experts share, and the memory that they work in."""

    experts: int
    chosen: int  # for each token
    normalised: int
    stride: int  # of the working rows. Each begins with the gate, which becomes the SwiGLU
    outputs: int  # the column of the other half, and later of the outputs
    input_stride: int
    choices: Address  # int32 [rows, chosen]: experts, which GROUP replaces by working rows
    shares: Address  # float32 [rows, chosen]
    tokens: Address  # int32: each working row's row in the step's table
    counts: Address  # int32 [experts], for GROUP's own use
    order: Address  # likewise
    groups: Address  # ExpertGroups
    n_groups: Address  # int64
    table: Address  # float32 [rows * chosen, stride]
    inputs: Address  # float32 [threads, GROUP_ROWS, input_stride]: a group's, side by side


class LowRank(NamedTuple):
    """What an adapter adds to the outputs of one matrix: scale * inputs @ a.T @ b.T. Both are in panels."""

    width: int  # the matrix's columns in the table
    rank: int = 0  # 0 if it adds nothing
    depth: int = 0  # inputs
    a: Address = 0
    b: Address = 0
    output_bytes: int = 0  # of b, for each output
    stored: int = 0  # FIXED, or the code of float32
    scale: float = 1.0


class AdaptedSpan(NamedTuple):
    """Adjacent rows that have one adapter: at most ADAPTED_ROWS."""

    first: int
    length: int
    updates: Address  # a LowRank for each of the shard's matrices


class KernelStep(NamedTuple):
    table: Address  # float32 [rows, stride]
    rows: int
    stride: int
    geometry: Address
    tokens: Address = 0  # a KernelToken for each row
    keys: Address = 0  # those of the pool's block 0
    values: Address = 0
    spans: Address = 0
    n_spans: int = 0
    scratch: Address = 0  # float32 [threads, scratch_stride]
    scratch_stride: int = 0
    pieces: int = 1  # how many parts share one span's attention to one head
    shared: Address = 0  # if several, their scores: float32 [n_spans * kv_heads, scratch_stride]
    exchange: Address = 0
    mixture: Address = 0
    adapted: Address = 0  # AdaptedSpans
    n_adapted: int = 0
    adapting: Address = 0  # float32 [threads, ADAPTED_ROWS, adapting_stride]: ADAPTED_OUTPUTS, then the rank
    adapting_stride: int = 0
    progress: Address = 0  # int64s: DONE, RELEASED and NUMBER
    begun: Address = 0  # int64: the NUMBER of the last stretch that thread 0 began, having let go of the GIL


@cache
def dtype_of(record: type) -> np.dtype[np.void]:
    return np.dtype(
        [(name, "f8" if kind is float else "i8") for name, kind in record.__annotations__.items()]
    )


def packed(records: Sequence[_Record]) -> NDArray[np.void]:
    return np.array(list(records), dtype_of(type(records[0])))


def words(records: Sequence[tuple[int, ...]]) -> "array.array[int]":
    """Like `packed`, for what is made at every step.

    The weights have then pushed all code out of the processor's caches, and NumPy has far more of it.
    """
    return array.array("q", chain.from_iterable(records))


def address(memory: "NDArray[Any] | array.array[int]") -> Address:
    return memory.buffer_info()[0] if isinstance(memory, array.array) else memory.ctypes.data


def padded(count: int, multiple: int = PANEL) -> int:
    return -(-count // multiple) * multiple


def block_bytes(head_dim: int, cache_bits: int | None) -> tuple[int, int]:
    """Those of a block's keys and of its values. Both are matrices in panels, as weights are.

    The keys are [BLOCK / PANEL, head_dim, PANEL], and the values [padded head_dim / PANEL, BLOCK, PANEL].
    At 8 bits each is followed by its scales: bfloat16 [groups, BLOCK].
    """
    keys = BLOCK * row_bytes(head_dim, cache_bits, 4)
    return keys, keys + BLOCK * (padded(head_dim) - head_dim) * (cache_bits or 32) // 8


def aligned_zeros(*shape: int) -> NDArray[np.float32]:
    """Floats that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    spare = np.zeros(size + LINE_BYTES // 4, np.float32)
    skip = -address(spare) % LINE_BYTES // 4
    return spare[skip : skip + size].reshape(shape)
