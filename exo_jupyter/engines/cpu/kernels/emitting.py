"""What the tiles' loops are written with."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

from exo_jupyter.engines.cpu.kernels.language import F32, I32, I64, emit_prefetch, pointer
from exo_jupyter.engines.cpu.kernels.vector import emit_splat
from exo_jupyter.engines.cpu.records import PANEL
from exo_jupyter.engines.cpu.target import CompileTarget

STREAMS = 4  # memory is fastest when it is read at so many distant places at once
Sums = dict[tuple[int, int], Any]  # an IR vector for each row, and each vector of outputs in it
_Case = TypeVar("_Case", bound=int)


class Operands(NamedTuple):
    """IR values. Strides and gaps are in bytes."""

    stored: Any  # a Storage's code
    outputs: Any
    output_stride: Any  # between rows
    output_gap: Any  # between the panels of the tile
    inputs: Any
    input_stride: Any
    weights: Any
    weight_gap: Any
    depth: Any  # lines; at least 1
    ahead: Any  # where to start prefetching
    pace: Any  # how far the prefetch advances for each line
    blocks: Any  # see `float_tile.PAGED`


@dataclass
class Loop:
    index: Any
    sums: Sums  # the body replaces them


def switch(builder: Any, value: Any, cases: Iterable[_Case]) -> Iterator[_Case]:
    """Moves the builder to the block of each case in turn. No other value may occur."""
    choice = builder.switch(value, otherwise := builder.append_basic_block())
    builder.position_at_end(otherwise)
    builder.unreachable()
    for case in cases:
        builder.position_at_end(builder.append_basic_block())
        choice.add_case(I64(int(case)), builder.block)
        yield case


class Tile:
    """The function for one shape, while it is being written."""

    def __init__(self, builder: Any, target: CompileTarget, rows: int, panels: int) -> None:
        self.builder, self.target, self.rows, self.panels = builder, target, rows, panels
        self.given = Operands(*builder.function.args)
        self.floats, self.integers = ir.VectorType(F32, target.lanes), ir.VectorType(I32, target.lanes)
        self.per_panel = PANEL // target.lanes  # vectors
        self.vectors = range(panels * self.per_panel)
        self.places = [(row, vector) for row in range(rows) for vector in self.vectors]

    def offset(self, base: Any, index: Any, stride: Any) -> Any:
        index, stride = (I64(each) if isinstance(each, int) else each for each in (index, stride))
        return self.builder.add(base, self.builder.mul(index, stride))

    def load(self, address: Any, kind: Any) -> Any:
        return self.builder.load(pointer(self.builder, address, kind), align=4)

    def broadcast(self, row: int, address: Any, kind: Any) -> Any:
        """In every lane, what a row of inputs has where the first has `address`."""
        number = self.load(self.offset(address, row, self.given.input_stride), kind)
        return emit_splat(self.builder, number, self.target.lanes)

    def output(self, row: int, vector: int) -> Any:
        first = self.offset(self.given.outputs, row, self.given.output_stride)
        return pointer(self.builder, self.across(first, vector, self.given.output_gap), self.floats)

    def across(self, first: Any, vector: int, gap: Any) -> Any:
        """The address of a vector of 32-bit words, in panels that lie `gap` apart."""
        panel, part = divmod(vector, self.per_panel)
        return self.offset(self.offset(first, panel, gap), part, 4 * self.target.lanes)

    def prefetch(self, given: Operands, line: Any, gap: Any = None) -> None:
        """From each panel. A tile of one takes turns among STREAMS places that lie `weight_gap` apart."""
        ahead = self.offset(given.ahead, line, given.pace)
        if self.panels == 1 and gap is None:
            ahead = self.offset(ahead, self.builder.and_(line, I64(STREAMS - 1)), given.weight_gap)
        for panel in range(self.panels):
            emit_prefetch(self.builder, self.offset(ahead, panel, given.weight_gap if gap is None else gap))

    @contextmanager
    def loop(self, count: Any, initial: Sums) -> Iterator[Loop]:
        """Runs its body `count` times, at least once, with the sums in registers."""
        builder = self.builder
        entry, body, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index, before = builder.phi(I64), {place: builder.phi(first.type) for place, first in initial.items()}
        loop = Loop(index, dict(before))
        yield loop
        following = builder.add(index, I64(1))
        index.add_incoming(I64(0), entry)
        index.add_incoming(following, builder.block)
        for place, phi in before.items():
            phi.add_incoming(initial[place], entry)
            phi.add_incoming(loop.sums[place], builder.block)
        builder.cbranch(builder.icmp_signed("<", following, count), body, end)
        builder.position_at_end(end)
