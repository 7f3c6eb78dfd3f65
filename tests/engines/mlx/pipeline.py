"""Running shards one after another in this process, and the whole model beside them."""

from bisect import bisect
from itertools import pairwise

import mlx.core as mx
import msgspec
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.mlx.engine import MlxEngine
from exo_jupyter.engines.mlx.loading.weights import LazyModel
from exo_jupyter.protocol.arrays import Boundary
from exo_jupyter.protocol.wire import encode

# Tokens and wanted rows: two prefill chunks, decoding, a later turn's chunk, and decoding again.
STEPS = [
    ([3, 14, 15, 9, 26, 5, 35], []),
    ([8, 9, 7], [0, 2]),
    ([32], [0]),
    ([38], [0]),
    ([46], [0]),
    ([26, 43], [0, 1]),
    ([27], [0]),
]


def load_shard(folder, layers, bits=None, **options):
    return MlxEngine(Checkpoint(folder, bits=bits), Shard(layers, **options), lambda *_: None)


def load_shards(folder, edges, **options):
    return [load_shard(folder, range(start, stop), **options) for start, stop in pairwise(edges)]


def step(engines, start, tokens, rows, sequence=0, *, reread=False, probe=None):
    hidden = None
    for engine in engines:
        share = probe and probe.within(engine._facts)
        (result,) = engine.forward([Segment(sequence, start, tokens, rows, hidden, share, reread)])
        if isinstance(result, Exception):
            raise result
        if isinstance(result, Boundary):
            result = hidden = msgspec.msgpack.decode(encode(result), type=Boundary)
    return result


class Pipeline:
    """Shards that are asked what rank 0 would ask them."""

    def __init__(self, folder, edges, **options):
        self.engines = load_shards(folder, edges, **options)
        self._edges = edges
        self.facts = [self.owner(layer).describe(layer) for layer in range(edges[-1])]

    def owner(self, layer):
        return self.engines[bisect(self._edges, layer) - 1]

    def each(self, method, *arguments):
        for engine in self.engines:
            getattr(engine, method)(*arguments)

    def run(self, start, tokens, **options):
        return self.engines[-1].fetch(step(self.engines, start, tokens, range(len(tokens)), **options))

    def run_all(self, start, tokens, **options):
        """One token, a chunk, and one token again: caches and models have separate code for these."""
        spans = pairwise([0, 1, len(tokens) - 1, len(tokens)])
        return np.concatenate([self.run(start + a, tokens[a:b], **options) for a, b in spans])

    def save(self, sequence):
        return [self.owner(layer).read(sequence, layer) for layer in range(len(self.facts))]

    def restore(self, sequence, length, positions, saved, heads=None):
        self.each("create", sequence, length, positions, heads)
        for layer, tensors in enumerate(saved):
            self.owner(layer).write(sequence, layer, tensors)


def split_logits(engines, steps=STEPS):
    start, logits = 0, []
    for tokens, rows in steps:
        logits.append(engines[-1].fetch(step(engines, start, tokens, rows)))
        start += len(tokens)
    return np.concatenate(logits)


def batched_logits(engines, sequences):
    """Each of `sequences` is a list of steps. Those with the same index make one batch."""
    starts, logits = [0] * len(sequences), [[] for _ in sequences]
    for batch in zip(*sequences, strict=True):
        results = [None] * len(batch)
        for engine in engines:
            results = engine.forward(
                [Segment(n, starts[n], *batch[n], results[n]) for n in range(len(batch))]
            )
            for error in (result for result in results if isinstance(result, Exception)):
                raise error
        for n, (tokens, _) in enumerate(batch):
            logits[n].append(engines[-1].fetch(results[n]))
            starts[n] += len(tokens)
    return list(map(np.concatenate, logits))


def decode(engines, steps, **options):
    """The lazy logits of one batch, with a sequence, a start and a token in each of `steps`."""
    results = [None] * len(steps)
    for engine in engines:
        pairs = zip(steps, results, strict=True)
        results = engine.forward([Segment(*each, [0], hidden, **options) for each, hidden in pairs])
        for error in (result for result in results if isinstance(result, Exception)):
            raise error
    return results


def whole_model(folder):
    """With no hook of the engine's. tests/engines/reference checks its numbers against transformers."""
    return LazyModel(Checkpoint(folder), "auto", trust_remote_code=True).model


def whole_logits(folder, steps=STEPS, dtype=None):
    model = whole_model(folder)
    if dtype:
        model.set_dtype(dtype)
    return model_logits(model, steps)


def model_logits(model, steps=STEPS):
    cache = make_prompt_cache(model)
    logits = [
        np.array(model(mx.array([tokens]), cache=cache)[0].astype(mx.float32))[rows] for tokens, rows in steps
    ]
    return np.concatenate(logits)


def assert_same(actual, expected, spread=None):
    """`spread` has more rows of the same run, if `expected` has only one."""
    assert np.isfinite(expected).all()
    variation = (expected if spread is None else spread).std(axis=0).mean()
    assert variation > 1e-3, "logits that do not depend on the tokens would prove nothing"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max(), strict=True)
