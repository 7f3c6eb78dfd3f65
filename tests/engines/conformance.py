"""Driving any engine through its interface, beside the plain reference."""

from dataclasses import dataclass, field
from functools import cache
from itertools import count, pairwise

import numpy as np
from numpy.testing import assert_allclose

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.model_spec import ENGINE_SITES

TOKENS = np.random.default_rng(3).integers(0, 320, 700).tolist()
WINDOW = 20
LAYERS = range(4)
DENSE_SITES = [site for site in ENGINE_SITES if site != "router"]
POINTS = [(site, layer) for layer in LAYERS for site in DENSE_SITES if site != "embedding" or layer == 0]
# A number that lies between two that a cache can hold may round either way, and later layers feel that.
TOLERANCES = {None: 3e-4, 16: 0.02, 8: 0.3}
_numbers = count()


def shard_of(name, folder, layers, cache_bits=None):
    shard = Shard(layers, "float32", cache_bits=cache_bits)
    return make_engine(name, Checkpoint(folder), shard, lambda *progress: None)


def close(actual, expected, cache_bits=None):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, atol=TOLERANCES[cache_bits], equal_nan=False)


def some_heads(count, seed=0):
    """A mask for `count` positions, in which one head has them all, one has none, and the rest differ."""
    heads = np.random.default_rng(seed).random((4, 2, count)) < np.linspace(0.2, 0.8, 8).reshape(4, 2, 1)
    heads[1 + seed % 2, 0], heads[seed % 4, 1] = True, False
    return heads


@dataclass
class Recorder:
    """A probe that keeps what it sees. `edit(site, layer, values)` returns a replacement, or None.

    For scores and attention it has a fourth argument, the keys' positions, and `seen` has them too.
    """

    points: frozenset = frozenset(POINTS)
    queries: tuple = ()
    edit: object = None
    seen: list = field(default_factory=list)  # (site, layer, values or (values, positions))

    def visit(self, site, layer, values):
        self.seen.append((site, layer, values.copy()))
        return self.edit(site, layer, values) if self.edit else None

    def score(self, layer, scores, positions):
        return self._visit_pairs("scores", layer, scores, positions)

    def attend(self, layer, weights, positions):
        self._visit_pairs("attention", layer, weights, positions)

    def _visit_pairs(self, site, layer, values, positions):
        self.seen.append((site, layer, (np.array(values), np.array(positions))))
        return self.edit(site, layer, values, positions) if self.edit else None

    def within(self, layers):
        points = frozenset(point for point in self.points if point[1] in layers)
        return Recorder(points, self.queries, self.edit, self.seen)


class Pipeline:
    """A four-layer model in two shards. Tests share it, each with sequences of its own."""

    def __init__(self, name, folder, cache_bits=None):
        self.folder = folder
        parts = [range(*ends) for ends in pairwise([0, 1, 4])]
        self.shards = {layers: shard_of(name, folder, layers, cache_bits) for layers in parts}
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

    def restored(self, contents, length, positions, heads=None):
        sequence = new_sequence()
        self.each("create", sequence, length, positions, heads)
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

    def close(self, actual, expected):
        close(actual, expected, self.plain.cache_bits)

    def extend(self, tokens):
        self.close(self.model.run(self.sequence, self.plain.length, tokens), self.plain.extend(tokens))
        return self

    def reread(self, count):
        start = self.plain.length - count
        logits = self.model.run(self.sequence, start, self.plain.history[start:], reread=True)
        self.close(logits, self.plain.reread(count))

    def rewind(self, length):
        self.model.each("rewind", self.sequence, length)
        self.plain.rewind(self.plain.length - length)
        return self

    def evict(self, positions, heads=None):
        self.model.each("evict", self.sequence, list(positions), heads)
        if heads is None:
            self.plain.evict(positions)
        for layer, head in np.ndindex(4, 2) if heads is not None else ():
            self.plain.evict(np.array(positions)[heads[layer, head]], [layer], [head])
        return self

    def write(self, layer, seed=0):
        """Replace a layer's rows by noise. The engine finds NaN in the padding."""
        shape, noise = self.plain.keys(layer).shape, np.random.default_rng(seed)
        rows = {name: noise.standard_normal(shape, np.float32) for name in ("keys", "values")}
        tensors = {name: Tensor.of(self._closed_up(layer, each, np.nan)) for name, each in rows.items()}
        self.model.owner(layer).write(self.sequence, layer, tensors)
        self.plain.write(layer, **rows)
        return self

    def swap(self, *keeps):
        """Out with each `keep` in turn, and in again."""
        before = self.model.contents(self.sequence)
        for keep in keeps:
            self.model.each("swap_out", self.sequence, keep)
        self.model.each("swap_in", self.sequence)
        assert self.model.contents(self.sequence) == before
        return self

    def fork(self, length):
        other = Twin(self.model, self.plain.fork())
        self.model.each("fork", self.sequence, other.sequence, length)
        other.plain.rewind(self.plain.length - length)
        return other

    def restored(self, model):
        plain, contents = self.plain, self.model.contents(self.sequence)
        heads = None if plain.heads.all() else plain.heads
        return Twin(model, plain.fork(), model.restored(contents, plain.length, plain.positions, heads))

    def check_rows(self):
        for layer, tensors in enumerate(self.model.contents(self.sequence)):
            norms = self.model.owner(layer).norms(self.sequence, layer)
            for name, lengths in zip(["keys", "values"], norms, strict=True):
                rows, expected = tensors[name].floats(), getattr(self.plain, name)(layer)
                self.close(rows, self._closed_up(layer, expected, 0))
                assert not rows[np.isnan(self._closed_up(layer, expected, np.nan))].any()
                close(lengths, np.linalg.norm(rows, axis=-1))
        return self

    def _closed_up(self, layer, rows, padding):
        """From the reference's layout, which has gaps where a head lacks a row, to the engines'."""
        held = ~np.isnan(self.plain.keys(layer)[..., 0])
        result = np.full((len(rows), held.sum(axis=1).max(), rows.shape[2]), padding, rows.dtype)
        for head, chosen in enumerate(held):
            result[head, : chosen.sum()] = rows[head, chosen]
        return result
