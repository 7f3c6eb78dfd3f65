"""Runs a shard's operations on a table of tokens."""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cpu.adapter import CpuAdapter
from exo_jupyter.engines.cpu.experts import ExpertMlp, ExpertTable
from exo_jupyter.engines.cpu.kv_cache.block_pool import BlockPool
from exo_jupyter.engines.cpu.program import Program
from exo_jupyter.engines.cpu.records import (
    ADAPTED_OUTPUTS,
    ADAPTED_ROWS,
    BLOCK,
    LIST_FLOATS,
    PANEL,
    AdaptedSpan,
    KernelStep,
    KernelToken,
    Span,
    address,
    aligned_zeros,
    padded,
    words,
)
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.engines.cpu.thread_pool import AllReduces, Run, ThreadPool
from exo_jupyter.protocol.arrays import Floats

_SPAN_QUERIES = 24  # queries that share one pass over a head's keys and values
_SHARED_SLOTS = 256  # fewer are not worth the wait between the two stages of shared attention
_PIECE_COST = 1.1  # every piece repeats the softmax, and reads fewer streams
_KEPT_ROWS = 512  # a larger table is not kept for the next step


class Interpreter:
    """A program, the threads that run it, and their working memory and blocks."""

    def __init__(self, spec: Spec, program: Program, pool: ThreadPool) -> None:
        self.spec, self.program, self._pool = spec, program, pool
        self.blocks = BlockPool(*program.block_bytes)
        self._table = aligned_zeros(0, program.columns.stride)
        self._scratch = aligned_zeros(0)
        self._adapting = aligned_zeros(pool.size, ADAPTED_ROWS, 0)
        self._geometry = address(program.geometry)
        self._experts = next((mlp for mlp in spec.mlps if isinstance(mlp, ExpertMlp)), None)
        self._expert_table = self._experts and ExpertTable(self._experts, _KEPT_ROWS, pool.size)

    def table(self, rows: int) -> Floats:
        """Room for the activations of so many tokens. The next call may return the same memory."""
        if rows <= len(self._table):
            return self._table[:rows]
        table = aligned_zeros(rows, self._table.shape[1])
        if rows <= _KEPT_ROWS:
            self._table = table
        return table

    def bind(
        self,
        operations: NDArray[np.void],
        table: Floats,
        sequences: Sequence[Sequence[KernelToken]],
        longest: int,
        owners: object,
        sums: AllReduces | None = None,
        adapters: Sequence[CpuAdapter | None] = (),
    ) -> Run:
        """Prepare a run on `table`, which has a row for each token. No block may be taken until it ends.

        `longest` bounds the slots that any token attends to. `owners` holds all that the tokens point to.
        `adapters` has each row's, or is empty.
        """
        spec = self.spec
        group = spec.heads // spec.kv_heads
        length = max(1, _SPAN_QUERIES // group)
        tokens = [token for sequence in sequences for token in sequence]
        bounds = pairwise(accumulate(map(len, sequences), initial=0))
        spans = [
            Span(row, min(length, end - row)) for begin, end in bounds for row in range(begin, end, length)
        ]
        # Threads finish together if the longest parts are claimed first.
        spans.sort(key=lambda span: -tokens[span.first].position)
        token_records, span_records = words(tokens), words(spans)
        wholes, threads = len(spans) * spec.kv_heads, self._pool.size
        pieces = _pieces(wholes, threads, spec.head_dim) if longest >= _SHARED_SLOTS and threads > 1 else 1
        queries = max(span.length for span in spans) * group
        size = padded(spec.head_dim)
        floats = BLOCK * size + LIST_FLOATS + queries * (size + 2 * PANEL + padded(longest))
        scratch = self._scratch_of(threads + wholes * (pieces > 1), floats)
        experts = self._expert_table
        if self._experts and len(table) > _KEPT_ROWS:
            experts = ExpertTable(self._experts, len(table), threads)
        step, adapted = self._adapted_step(table, adapters)
        step = step._replace(
            tokens=address(token_records),
            keys=self.blocks.keys.address,
            values=self.blocks.values.address,
            spans=address(span_records),
            n_spans=len(spans),
            scratch=address(scratch),
            scratch_stride=floats,
            pieces=pieces,
            shared=address(scratch[threads:]) if pieces > 1 else 0,
            exchange=sums.exchange if sums else 0,
            mixture=experts.address if experts else 0,
        )
        owned = (self.program, self.blocks, owners, table, token_records, span_records, scratch, experts)
        return Run(self._pool, operations, step, (owned, adapted), sums)

    def run_experts(self, operations: NDArray[np.void], rows: Floats, shares: Floats) -> None:
        """Take rows of a table through a layer's experts, with `shares` [rows, experts] for the router's.

        Those with equally many experts run together, in no more memory than a usual step takes.
        """
        mlp, counts = self._experts, np.count_nonzero(shares, axis=1)
        assert mlp
        for count in np.unique(counts).tolist():
            alike, most = np.flatnonzero(counts == count), max(1, _KEPT_ROWS * mlp.chosen // max(1, count))
            for some in np.split(alike, range(most, len(alike), most)):
                table, experts = rows[some], ExpertTable.choosing(mlp, shares[some], self._pool.size)
                step = self._step(table)._replace(mixture=experts.address)
                Run(self._pool, operations, step, (self.program, table, experts)).finish()
                rows[some] = table

    def logits(
        self, residuals: Floats | Sequence[Floats], adapters: Sequence[CpuAdapter | None] = ()
    ) -> Floats:
        """On the last shard: [rows, vocab] from [rows, hidden]. `adapters` are as in `bind`."""
        program = self.program
        if program.head is None:
            raise ValueError("Only the last shard makes logits.")
        table = aligned_zeros(len(residuals), program.columns.head_stride)
        if len(table):
            table[:, : self.spec.hidden] = residuals
            step, adapted = self._adapted_step(table, adapters)
            Run(self._pool, program.head, step, (program, table, adapted)).finish()
        return table[:, program.columns.logits : program.columns.logits + self.spec.vocab]

    def _step(self, table: Floats) -> KernelStep:
        return KernelStep(address(table), table.shape[0], table.shape[1], self._geometry)

    def _adapted_step(
        self, table: Floats, adapters: Sequence[CpuAdapter | None]
    ) -> tuple[KernelStep, object]:
        """A step whose rows have these adapters, and the owners of what it points to for them."""
        if not any(adapters):
            return self._step(table), None
        spans, end, rank = [], 0, 0
        for adapter, rows in groupby(adapters):
            begin, end = end, end + len([*rows])
            if adapter:
                firsts, rank = range(begin, end, ADAPTED_ROWS), max(rank, adapter.rank)
                spans += [AdaptedSpan(row, min(ADAPTED_ROWS, end - row), adapter.address) for row in firsts]
        if (stride := (ADAPTED_OUTPUTS + padded(rank)) | PANEL) > self._adapting.shape[2]:
            self._adapting = aligned_zeros(self._pool.size, ADAPTED_ROWS, stride)
        records, scratch = words(spans), self._adapting
        step = self._step(table)._replace(
            adapted=address(records),
            n_adapted=len(spans),
            adapting=address(scratch),
            adapting_stride=scratch.shape[2],
        )
        return step, (adapters, records, scratch)

    def _scratch_of(self, rows: int, floats: int) -> Floats:
        if rows * floats > len(self._scratch):
            self._scratch = aligned_zeros(2 * rows * floats)
        return self._scratch[: rows * floats].reshape(rows, floats)


def _pieces(wholes: int, threads: int, head_dim: int) -> int:
    """Into how many pieces each of attention's parts is best cut, so that no thread is left idle."""

    def cost(pieces: int) -> float:
        return padded(wholes * pieces, threads) / pieces * _PIECE_COST ** (pieces - 1)

    return min((pieces for pieces in (1, 2, 4) if padded(head_dim) // PANEL % pieces == 0), key=cost)
