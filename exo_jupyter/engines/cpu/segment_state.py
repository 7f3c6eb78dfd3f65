"""A segment during one pass through a shard."""

from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.cpu.adapter import CpuAdapter
from exo_jupyter.engines.cpu.interpreter import Interpreter
from exo_jupyter.engines.cpu.kv_cache.sequence_cache import SequenceCache
from exo_jupyter.engines.cpu.records import BLOCK, KernelToken, address, aligned_zeros
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError


class SegmentState:
    """A segment that has been checked, and that its cache has room for.

    Attributes:
        state: Its residual stream, [tokens, hidden]. After the pass, a view that the next one overwrites.
        depth: It stops after this many of the model's layers: at the shard's end, or earlier.
        error: What its probe raised.
        longest: The most slots that a head has up to its last token.
    """

    def __init__(
        self,
        interpreter: Interpreter,
        segment: Segment,
        cache: SequenceCache,
        state: Floats,
        depth: int,
        adapter: CpuAdapter | None,
    ) -> None:
        self.segment, self.cache, self.state, self.depth = segment, cache, state, depth
        self.adapter = adapter
        self.error: Exception | None = None
        self.points = segment.probe.points if segment.probe else frozenset()
        if unknown := [
            point for point in self.points if point not in interpreter.program.points or point[1] >= depth
        ]:
            raise RequestError("This rank has no site {} in layer {}.".format(*unknown[0]))
        positions = range(segment.start, segment.start + len(state))
        self.longest = cache.slots.held.before(positions[-1]) + 1
        if not segment.reread:
            cache.reserve(len(state))
            self.tokens = [KernelToken(position, cache.records_address) for position in positions]
            return
        cache.require(segment.start + 1)
        # Each layer is done with these blocks before the next one stores its own rows.
        first, size = segment.start // BLOCK, interpreter.spec.kv_heads * interpreter.blocks.block_bytes
        self._aside = aligned_zeros(positions[-1] // BLOCK + 1 - first, size // 4)
        aside = address(self._aside) - first * size
        self.tokens = [KernelToken(p, cache.records_address, aside + p // BLOCK * size) for p in positions]
