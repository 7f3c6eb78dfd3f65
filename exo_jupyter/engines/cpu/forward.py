"""Takes a ragged batch through a shard's layers, and pauses for probes and for all-reduces."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import attrgetter

from exo_jupyter.engines.base import Peers
from exo_jupyter.engines.cpu.interpreter import Interpreter
from exo_jupyter.engines.cpu.probing import Visit, visits_of
from exo_jupyter.engines.cpu.records import padded
from exo_jupyter.engines.cpu.segment_state import SegmentState
from exo_jupyter.engines.cpu.thread_pool import AllReduces
from exo_jupyter.protocol.errors import RequestError


def run_layers(interpreter: Interpreter, batch: Sequence[SegmentState], peers: Peers | None) -> None:
    """Run a batch, leaving a state or an error in each. Caches get the new rows, but not the new length."""
    spec, program = interpreter.spec, interpreter.program
    # The deepest come first, so that those which go on are always the top of the table. Rows that have one
    # adapter then lie together, so that it is read once.
    batch = sorted(batch, key=lambda work: (-work.depth, work.segment.adapter or ""))
    table = interpreter.table(sum(len(work.tokens) for work in batch))
    # A slice makes only one term of the embedding, and so begins with a sum, as for each update.
    first = program.columns.update if peers else 0
    if peers:
        table[:, : spec.hidden] = 0
    visits: list[Visit] = []
    edges = accumulate((len(work.tokens) for work in batch), initial=0)
    for work, (begin, end) in zip(batch, pairwise(edges), strict=True):
        rows = table[begin:end]
        rows[:, first : first + spec.hidden] = work.state
        work.state = rows[:, : spec.hidden]
        for rope, column in program.columns.rotations.items():
            rows[:, column : column + rope.dims] = rope.span(work.segment.start, end - begin)
        visits += visits_of(interpreter, work, rows)
    ahead = deque(sorted(visits, key=attrgetter("order")))

    done = 0
    while batch:
        depth, table = batch[-1].depth, table[: sum(len(work.tokens) for work in batch)]
        stop, longest = program.points["residual", depth - 1].operations, max(work.longest for work in batch)
        sums = AllReduces(peers, table[:, first : first + padded(spec.hidden)]) if peers else None
        tokens = [work.tokens for work in batch]
        adapters = [work.adapter for work in batch for _ in work.tokens]
        run = interpreter.bind(program.layers[done:stop], table, tokens, longest, batch, sums, adapters)
        while ahead and ahead[0].operations <= stop:
            _, operations, work, show, layer = ahead.popleft()
            if work.error is not None:
                continue
            run.until(operations - done)
            try:
                show(layer)
            except Exception as error:
                work.error = error
                if peers and not isinstance(error, RequestError):
                    raise
                if all(each.error is not None for each in batch):
                    return
        run.finish()
        done, batch = stop, [work for work in batch if work.depth > depth]
