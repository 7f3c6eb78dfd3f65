"""Running tiny models on the engine."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from tests.engines.cpu import tiny

pytest.importorskip("llvmlite", reason="the cpu engine is installed only on Linux")

from exo_jupyter.engines.cpu.engine import CpuEngine

REFERENCE = dict(np.load(Path(__file__).with_name("reference.npz")))
TOLERANCE = 1e-4  # on logits of about 1


def load(
    folder, layers=range(4), threads=1, report=lambda *_: None, dtype="float32", bits=None, cache_bits=None
):
    return CpuEngine(
        Checkpoint(folder, bits=bits), Shard(layers, dtype, threads, cache_bits=cache_bits), report
    )


def pipeline(folder, cuts=(), threads=1, **options):
    return [load(folder, range(*ends), threads, **options) for ends in pairwise([0, *cuts, 4])]


def step(engines, batch):
    """The logits of every token in `batch`, a list of (sequence, start, tokens)."""
    results = [None] * len(batch)
    for engine in engines:
        pairs = zip(batch, results, strict=True)
        results = engine.forward([Segment(*item, range(len(item[2])), hidden) for item, hidden in pairs])
        for result in results:
            if isinstance(result, Exception):
                raise result
    return results


def logits(engines, tokens=tiny.TOKENS, starts=(), sequence=0):
    """Run `tokens` in chunks that begin at 0 and at `starts`."""
    chunks = pairwise([0, *starts, len(tokens)])
    return np.concatenate([step(engines, [(sequence, a, tokens[a:b])])[0] for a, b in chunks])


def error_from_reference(variant, all_logits):
    return np.abs(all_logits[tiny.ROWS] - REFERENCE[variant]).max()
