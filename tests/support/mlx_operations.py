"""Counts the operations that the `mlx` engine builds for a step, as Metal would."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import mlx.core as mx

from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.mlx import boundary
from exo_jupyter.engines.mlx.engine import MlxEngine
from exo_jupyter.protocol.llm.sampling_params import Sampling
from exo_jupyter.rank.llm.sampler import Sampler, choose_together


def pending_operations(*arrays: mx.array) -> int:
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    return dot.getvalue().count("[label")


def step_operations(
    engines: Sequence[MlxEngine], lengths: Sequence[int], sampling: Sampling | None = None
) -> list[int]:
    """For each shard, those of a steady decode step of sequences with these lengths."""
    counts, pack = [], boundary.pack

    def counted_pack(value: Any, unread: Any) -> Any:
        counts.append(pending_operations(next(boundary.leaves(value))[1]))
        return pack(value, unread)

    def run(starts: Sequence[int], tokens: Sequence[Any]) -> list[Any]:
        results: list[Any] = [None] * len(lengths)
        for engine in engines:
            work = enumerate(zip(starts, tokens, results, strict=True))
            results = engine.forward([Segment(n, at, x, [len(x) - 1], hidden) for n, (at, x, hidden) in work])
        return results

    with _fused_kernels():
        mx.eval(run([0] * len(lengths), [[1] * length for length in lengths]))
        logits = run(lengths, [[1]] * len(lengths))
        mx.eval(tokens := [each.argmax(axis=-1) for each in logits])
        with mock.patch.object(boundary, "pack", counted_pack):
            logits = run([length + 1 for length in lengths], tokens)
    if sampling:
        chosen = choose_together(mx, [Sampler(mx, sampling).draw(each, 0, b"") for each in logits])
        logits = [array for each in chosen for array in each]
    counts.append(pending_operations(*logits))
    for engine in engines:
        for sequence in range(len(lengths)):
            engine.free(sequence)
    return counts


@contextmanager
def _fused_kernels() -> Iterator[None]:
    """A CPU build spells these out, and Metal has one kernel for each."""

    def fused(x: mx.array, *args: Any, **options: Any) -> mx.array:
        return mx.depends(x, [each for each in (*args, *options.values()) if isinstance(each, mx.array)])

    def attend(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        if q.shape[-1] == v.shape[-1]:
            return fused(q, k, v, **options)
        return fused(mx.zeros((*q.shape[:-1], v.shape[-1]), q.dtype), q, k, v, **options)

    with mock.patch.multiple(mx.fast, rms_norm=fused, rope=fused, scaled_dot_product_attention=attend):
        yield
