"""Driving any engine through its interface, beside the plain reference."""

from dataclasses import dataclass, field
from functools import cache
from itertools import count, pairwise

import numpy as np
from numpy.testing import assert_allclose

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.model_spec import SITES

TOKENS = np.random.default_rng(3).integers(0, 320, 700).tolist()
WINDOW = 20
LAYERS = range(4)
POINTS = [(site, layer) for layer in LAYERS for site in SITES if site != "embedding" or layer == 0]
_numbers = count()


def shard_of(name, folder, layers):
    return make_engine(name, Checkpoint(folder), Shard(layers, "float32"), lambda *progress: None)


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, atol=3e-4, equal_nan=False)


@dataclass
class Recorder:
    """A probe that keeps what it sees. `edit(site, layer, values)` returns a replacement, or None."""

    points: frozenset = frozenset(POINTS)
    queries: tuple = ()
    edit: object = None
    seen: list = field(default_factory=list)  # (site, layer, values); attention's are (weights, positions)

    def visit(self, site, layer, values):
        self.seen.append((site, layer, values.copy()))
        return self.edit(site, layer, values) if self.edit else None

    def attend(self, layer, weights, positions):
        self.seen.append(("attention", layer, (np.array(weights), np.array(positions))))
        if self.edit:
            self.edit("attention", layer, weights)

    def within(self, layers):
        points = frozenset(point for point in self.points if point[1] in layers)
        return Recorder(points, self.queries, self.edit, self.seen)


class Pipeline:
    """A four-layer model in two shards. Tests share it, each with sequences of its own."""

    def __init__(self, name, folder):
        self.folder = folder
        self.shards = {range(*ends): shard_of(name, folder, range(*ends)) for ends in pairwise([0, 1, 4])}
        self.last = self.shards[range(1, 4)]

    def owner(self, layer):
        return next(engine for layers, engine in self.shards.items() if layer in layers)

    def each(self, method, *arguments):
        return [getattr(engine, method)(*arguments) for engine in self.shards.values()]

    def forward(self, *jobs):
        """All logits, or an exception, for each (sequence, start, tokens, probe, reread)."""
        results = dict.fromkeys(range(len(jobs)))
        for layers, engine in self.shards.items():
            segments = {
                n: Segment(
                    number,
                    start,
                    tokens,
                    range(len(tokens)),
                    results[n],
                    probe and probe.within(layers),
                    again,
                )
                for n, (number, start, tokens, probe, again) in enumerate(jobs)
                if not isinstance(results[n], Exception)
            }
            if segments:
                results.update(zip(segments, engine.forward(list(segments.values())), strict=True))
        return [each if isinstance(each, Exception) else self.last.fetch(each) for each in results.values()]

    def run(self, sequence, start, tokens, probe=None, reread=False):
        (result,) = self.forward((sequence, start, tokens, probe, reread))
        if isinstance(result, Exception):
            raise result
        return result

    def contents(self, sequence):
        return [self.owner(layer).read(sequence, layer) for layer in LAYERS]

    def restored(self, contents, length, positions):
        sequence = new_sequence()
        self.each("create", sequence, length, positions)
        for layer, tensors in enumerate(contents):
            self.owner(layer).write(sequence, layer, tensors)
        return sequence


pipeline = cache(Pipeline)


def new_sequence():
    return next(_numbers)


class Twin:
    """One sequence, in an engine and in the reference. Every step checks that they agree."""

    def __init__(self, model, plain, sequence=None):
        self.model, self.plain = model, plain
        self.sequence = new_sequence() if sequence is None else sequence

    @property
    def nbytes(self):
        return sum(self.model.each("cache_bytes", self.sequence))

    def extend(self, tokens):
        close(self.model.run(self.sequence, self.plain.length, tokens), self.plain.extend(tokens))
        return self

    def reread(self, count):
        start = self.plain.length - count
        logits = self.model.run(self.sequence, start, self.plain.history[start:], reread=True)
        close(logits, self.plain.reread(count))

    def rewind(self, length):
        self.model.each("rewind", self.sequence, length)
        self.plain.rewind(self.plain.length - length)
        return self

    def evict(self, positions):
        self.model.each("evict", self.sequence, list(positions))
        self.plain.evict(positions)
        return self

    def fork(self, length):
        other = Twin(self.model, self.plain.fork())
        self.model.each("fork", self.sequence, other.sequence, length)
        other.plain.rewind(self.plain.length - length)
        return other

    def restored(self, model):
        sequence = model.restored(self.model.contents(self.sequence), self.plain.length, self.plain.positions)
        return Twin(model, self.plain.fork(), sequence)

    def check_rows(self):
        for layer, tensors in enumerate(self.model.contents(self.sequence)):
            norms = self.model.owner(layer).norms(self.sequence, layer)
            for name, lengths in zip(["keys", "values"], norms, strict=True):
                expected = getattr(self.plain, name)(layer)
                close(tensors[name].floats(), expected)
                close(lengths, np.linalg.norm(expected, axis=-1))
        return self
