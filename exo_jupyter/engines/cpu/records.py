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

LANES = 16  # floats in a vector; LLVM splits it on processors with narrower registers
PANEL = 16  # outputs whose weights are stored side by side: a matrix is [panels, lines, PANEL]
LINE_BYTES = 64
COUNTERS = LINE_BYTES // 8  # int64s that each operation has for its progress

FORMAT_MASK, BITS_MASK, GROUP_SHIFT = 3, 12, 4  # the parts of a Storage's code

Address = int
_Record = TypeVar("_Record", bound=tuple[Any, ...])


class FloatFormat(IntEnum):
    """How floats are stored, by safetensors' names."""

    F32 = 0
    BF16 = 1
    F16 = 2


class Storage(NamedTuple):
    """How a matrix is stored. A line of a panel has one weight for each output, unless they are quantised.

    Then it has a 32-bit word for each output. A group begins with its scales and biases: one line of pairs
    of 16-bit floats, or two lines of float32. Its weights follow in the words that MLX packs them into.
    """

    format: FloatFormat  # of the weights, or of their scales and biases
    bits: int = 0  # 4 or 8 if they are quantised
    group: int = 0  # inputs that share a scale and a bias

    @property
    def code(self) -> int:
        return self.format | self.bits | self.group << GROUP_SHIFT

    @property
    def header(self) -> int:
        """The lines that begin a group."""
        return 2 if self.format is FloatFormat.F32 else 1

    def lines(self, depth: int) -> int:
        return depth // self.group * self.header + depth * self.bits // 32 if self.bits else depth


class Kind(IntEnum):
    NORM = 0  # target = rms_norm(source) * weights
    ADD = 1  # target += source
    SWIGLU = 2  # target = silu(target) * source
    PROJECT = 3  # target = source @ weights.T + bias
    STORE = 4  # normalise and rotate the queries and keys at source; cache the keys and values
    ATTEND = 5  # target = attention of the queries at source
    WEIGH = 6  # weights [heads, rows, width] = what ATTEND would give to the slots from `first` on
    MEASURE = 7  # weights [2, kv_heads, width] = the squared lengths of a LayerCache's keys and values
    LAYER_NORM = 8  # target = rms_norm(source - its mean) * weights + bias
    GELU = 9  # target = gelu(target), in the form with tanh
    ROUND = 10  # target = source as integers, which a PROJECT of quantised weights reads
    SUM = 11  # source = its sum over the ranks of a tensor split, by thread 0


class Operation(NamedTuple):
    kind: int
    source: int  # a column
    target: int = 0  # a column
    width: int = 0  # columns written; for ROUND, those read
    weights: Address = 0  # for STORE, the query and key norms [2, head_dim], or 0
    # PROJECT; LAYER_NORM has a bias too
    depth: int = 0  # lines in a panel
    stored: int = 0  # a Storage's code; ROUND has that of the matrix which follows
    bias: Address = 0  # float32 [width], or 0
    # Those that use the cache
    layer: int = 0  # counted from the shard's first
    slides: int = 0  # whether a token sees only the slots from its `oldest` on
    first: int = 0
    rotation: int = -1  # the column of the cosines, which the sines follow; -1 for no rotation


class Geometry(NamedTuple):
    """What all layers of a shard share."""

    heads: int
    kv_heads: int
    head_dim: int
    keys: int  # columns from the queries to the keys
    values: int  # and to the values
    interleaved: int  # whether RoPE pairs neighbours, rather than the two halves of a head
    epsilon: float


class LayerCache(NamedTuple):
    """One layer's cache for one sequence. Both halves are matrices in panels, as weights are."""

    keys: Address  # float32 [kv_heads, capacity / PANEL, head_dim, PANEL]
    values: Address  # float32 [kv_heads, padded head_dim / PANEL, capacity, PANEL]
    capacity: int
    first: int  # the slot that it begins with; in a sequence's cache, a multiple of PANEL


class KernelToken(NamedTuple):
    """Where one token's row lies in its cache. Slots differ from positions once rows have been evicted."""

    slot: int
    oldest: int  # the first slot in its window
    caches: Address  # its sequence's LayerCache for each layer
    aside: Address  # if it is reread, one LayerCache that stands in for every layer's last slots; else 0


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


class KernelStep(NamedTuple):
    table: Address  # float32 [rows, stride]
    rows: int
    stride: int
    geometry: Address
    tokens: Address = 0  # a KernelToken for each row
    spans: Address = 0
    n_spans: int = 0
    scratch: Address = 0  # float32 [threads, scratch_stride]
    scratch_stride: int = 0
    pieces: int = 1  # how many parts share one span's attention to one head
    shared: Address = 0  # if several, their scores: float32 [n_spans * kv_heads, scratch_stride]
    exchange: Address = 0
    number: int = 0  # of this run among its thread pool's
    begun: Address = 0  # int64: the number of the last that thread 0 has begun, having let go of the GIL


@cache
def dtype_of(record: type) -> np.dtype[np.void]:
    return np.dtype(
        [(name, "f8" if kind is float else "i8") for name, kind in record.__annotations__.items()]
    )


def packed(records: Sequence[_Record]) -> NDArray[np.void]:
    return np.array(records, dtype_of(type(records[0])))


def words(records: Sequence[tuple[int, ...]]) -> "array.array[int]":
    """Like `packed`, for what is made at every step.

    The weights have then pushed all code out of the processor's caches, and NumPy has far more of it.
    """
    return array.array("q", chain.from_iterable(records))


def address(memory: "NDArray[Any] | array.array[int]") -> Address:
    return memory.buffer_info()[0] if isinstance(memory, array.array) else memory.ctypes.data


def padded(count: int, multiple: int = PANEL) -> int:
    return -(-count // multiple) * multiple


def aligned_zeros(*shape: int) -> NDArray[np.float32]:
    """Floats that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    spare = np.zeros(size + LINE_BYTES // 4, np.float32)
    skip = -address(spare) % LINE_BYTES // 4
    return spare[skip : skip + size].reshape(shape)
