"""Drives any engine through its interface, beside the plain reference."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pytest
from numpy.testing import assert_allclose

from exo_jupyter.conformance.models import LAYERS
from exo_jupyter.conformance.plain import Array, Plain
from exo_jupyter.conformance.recorder import POINTS, Point, Recorder
from exo_jupyter.engines.base import Segment, Shard, SupportsCacheAccess, TensorShare
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import engine_survey, make_engine
from exo_jupyter.plugins.registry import find_plugin
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.llm.held_rows import HeadMask
from exo_jupyter.protocol.model_spec import Ability, Dtype, EngineFacts, Structure, Survey

Job = tuple[int, int, Sequence[int], Recorder | None, bool]  # sequence, start, tokens, probe, reread
Result = TypeVar("Result")
Contents = Sequence[Mapping[str, Tensor]]  # what `read` gives for each layer

FLOAT_TYPES = ["float32", "float16", "bfloat16"]
# A number that lies between two that a cache can hold may round either way, and later layers feel that.
TOLERANCES = {None: 3e-4, 16: 0.02, 8: 0.3}
_numbers = count()


class Findings(NamedTuple):
    """What a survey returns."""

    structure: Structure
    facts: EngineFacts


def survey_of(name: str, folder: Path, dtype: Dtype = "float32", **options: Any) -> Findings:
    """Raises Unsupported if the engine declines. `options` are fields of a Survey."""
    if lack := find_plugin(name).lack():
        pytest.fail(f"The {name} engine cannot run here: {lack.reason}. {lack.install}", pytrace=False)
    request = Survey(str(folder), dtype=dtype, **options)
    checkpoint = Checkpoint(folder, Path(request.headers) if request.headers else None, request.bits)
    try:
        return Findings(*engine_survey(name)(checkpoint, request))
    except LoadError as refusal:
        raise Unsupported(str(refusal)) from refusal


def shard_of(
    name: str,
    folder: Path,
    layers: range,
    cache_bits: int | None = None,
    *,
    dtype: Dtype = "float32",
    bits: int | None = None,
    share: TensorShare | None = None,
) -> Any:
    """An engine, with whichever capabilities it has."""
    shard = Shard(layers, dtype, share=share, cache_bits=cache_bits)
    return make_engine(name, Checkpoint(folder, bits=bits), shard, lambda *progress: None)


def or_skip(call: Callable[..., Result], name: str, *arguments: Any, **options: Any) -> Result:
    """Call it for an engine. The test is skipped if that declines."""
    try:
        return call(name, *arguments, **options)
    except Unsupported as reason:
        pytest.skip(f"The {name} engine declines: {reason}")


def close(actual: Array, expected: Array, cache_bits: int | None = None) -> None:
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, atol=TOLERANCES[cache_bits], equal_nan=False)


def some_heads(count: int, seed: int = 0) -> HeadMask:
    """A mask for `count` positions, in which one head has them all, one has none, and the rest differ."""
    heads = np.random.default_rng(seed).random((4, 2, count)) < np.linspace(0.2, 0.8, 8).reshape(4, 2, 1)
    heads[1 + seed % 2, 0], heads[seed % 4, 1] = True, False
    return heads


class Pipeline:
    """A four-layer model in shards. Tests share it, each with sequences of its own."""

    survey: Findings  # if `load` has made it

    def __init__(
        self,
        name: str,
        folder: Path,
        cache_bits: int | None = None,
        *,
        cuts: Sequence[int] = (1,),
        **options: Any,
    ) -> None:
        """`options` are those of `shard_of`."""
        self.folder, self.cuts = folder, cuts
        parts = [range(*ends) for ends in pairwise([0, *cuts, 4])]
        self.shards = {layers: shard_of(name, folder, layers, cache_bits, **options) for layers in parts}
        self._facts = [self.owner(layer).describe(layer) for layer in LAYERS]

    @property
    def last(self) -> Any:
        return self.owner(LAYERS[-1])

    @property
    def nbytes(self) -> int:
        return sum(self.each("cache_bytes"))

    @property
    def points(self) -> list[Point]:
        """All that it serves, in the model's order."""
        return [(site, layer) for site, layer in POINTS if site not in self._facts[layer].unserved]

    def can(self, *abilities: Ability) -> bool:
        return not any(ability in facts.unable for facts in self._facts for ability in abilities)

    def require(self, *abilities: Ability, points: Iterable[Point] = ()) -> None:
        """Skip the test if `describe` rules any of them out, as rank 0 would refuse the request."""
        reasons = [facts.unable.get(ability) for facts in self._facts for ability in abilities]
        for reason in filter(None, reasons + [self._facts[n].unserved.get(site) for site, n in points]):
            pytest.skip(f"The {self.last.name} engine declines: {reason}")

    def owner(self, layer: int) -> Any:
        return next(engine for layers, engine in self.shards.items() if layer in layers)

    def each(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(engine, method)(*arguments) for engine in self.shards.values()]

    def require_cut(self, *, plain: bool = False) -> None:
        """Skip the test unless it is cut after the first layer, and if so asked, for any engine to go on."""
        if 1 not in (self.survey.structure.plain_cuts if plain else self.cuts):
            pytest.skip(f"The {self.last.name} engine has no {'plain ' * plain}cut after the first layer")

    def outcomes(self, segments: Sequence[Segment]) -> list[Any]:
        """Pass a batch through the shards. Each segment yields logits, an exception, or None at a depth."""
        for segment in segments:
            if segment.reread:
                self.require("reread")
            if segment.probe:
                self.require("probe", points=segment.probe.points)
        results: dict[int, Any] = dict.fromkeys(range(len(segments)))
        for layers, engine in self.shards.items():
            batch = {
                n: replace(each, hidden=results[n], probe=_within(each.probe, layers))
                for n, each in enumerate(segments)
                if not isinstance(results[n], Exception) and (each.depth or layers.stop) > layers.start
            }
            if batch:
                results.update(zip(batch, engine.forward(list(batch.values())), strict=True))
        return [
            result if isinstance(result, Exception) else None if each.depth else self.last.fetch(result)
            for each, result in zip(segments, results.values(), strict=True)
        ]

    def step(self, segments: Sequence[Segment]) -> list[Any]:
        """`outcomes`, but a segment's exception is raised."""
        results = self.outcomes(segments)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def forward(self, *jobs: Job) -> list[Any]:
        """All logits, or an exception, for each job."""
        return self.outcomes([_segment(*job) for job in jobs])

    def run(
        self,
        sequence: int,
        start: int,
        tokens: Sequence[int],
        probe: Recorder | None = None,
        reread: bool = False,
    ) -> Array:
        return self.step([_segment(sequence, start, tokens, probe, reread)])[0]

    def contents(self, sequence: int) -> Contents:
        """Nothing, without cache access."""
        if not self.last.supports(SupportsCacheAccess):
            return []
        return [self.owner(layer).read(sequence, layer) for layer in LAYERS]

    def restored(
        self, contents: Contents, length: int, positions: Sequence[int], heads: HeadMask | None = None
    ) -> int:
        self.require("save")
        sequence = new_sequence()
        self.each("create", sequence, length, positions, heads)
        for layer, tensors in enumerate(contents):
            self.owner(layer).write(sequence, layer, tensors)
        return sequence


def _segment(sequence: int, start: int, tokens: Sequence[int], probe: Any, reread: bool) -> Segment:
    return Segment(sequence, start, tokens, range(len(tokens)), probe=probe, reread=reread)


def _within(probe: Any, layers: range) -> Any:
    return probe.within(layers) if probe else None


_survey_once = cache(survey_of)


def load(name: str, folder: Path, *, cuts: Sequence[int] = (1,), **options: Any) -> Pipeline:
    """A new one, cut at those of `cuts` that its survey allows. Raises Unsupported if that declines."""
    survey = _survey_once(name, folder, **{key: value for key, value in options.items() if value})
    model = Pipeline(name, folder, cuts=[cut for cut in cuts if cut in survey.structure.cuts], **options)
    model.survey = survey
    return model


@cache
def pipeline(name: str, folder: Path, cache_bits: int | None) -> Pipeline:
    """The one that all tests share. The test is skipped if the engine declines it."""
    return or_skip(load, name, folder, cache_bits=cache_bits)


def new_sequence() -> int:
    return next(_numbers)


class Twin:
    """One sequence, in an engine and in the reference. Every step checks that they agree."""

    def __init__(self, model: Pipeline, plain: Plain, sequence: int | None = None) -> None:
        self.model, self.plain = model, plain
        self.sequence = new_sequence() if sequence is None else sequence

    @property
    def nbytes(self) -> int:
        return sum(self.model.each("cache_bytes", self.sequence))

    def close(self, actual: Array, expected: Array) -> None:
        close(actual, expected, self.plain.cache_bits)

    def extend(self, tokens: Sequence[int]) -> Self:
        self.close(self.model.run(self.sequence, self.plain.length, tokens), self.plain.extend(tokens))
        return self

    def reread(self, count: int) -> None:
        start = self.plain.length - count
        logits = self.model.run(self.sequence, start, self.plain.history[start:], reread=True)
        self.close(logits, self.plain.reread(count))

    def rewind(self, length: int) -> Self:
        self.model.require("rewind")
        self.model.each("rewind", self.sequence, length)
        self.plain.rewind(self.plain.length - length)
        return self

    def evict(self, positions: Sequence[int], heads: HeadMask | None = None) -> Self:
        self.model.require("evict" if heads is None else "evict_heads")
        self.model.each("evict", self.sequence, list(positions), heads)
        if heads is None:
            self.plain.evict(positions)
        else:
            for layer, head in np.ndindex(4, 2):
                self.plain.evict(np.array(positions)[heads[layer, head]], [layer], [head])
        return self

    def thin(self, positions: Sequence[int], heads: HeadMask | None = None) -> Self:
        """Evict, if the engine can. It serves tests of other things."""
        can = self.model.can("evict" if heads is None else "evict_heads")
        return self.evict(positions, heads) if can else self

    def write(self, layer: int, seed: int = 0) -> Self:
        """Replace a layer's rows by noise. The engine finds NaN in the padding."""
        shape, noise = self.plain.keys(layer).shape, np.random.default_rng(seed)
        rows = {name: noise.standard_normal(shape, np.float32) for name in ("keys", "values")}
        tensors = {name: Tensor.of(self._closed_up(layer, each, np.nan)) for name, each in rows.items()}
        self.model.owner(layer).write(self.sequence, layer, tensors)
        self.plain.write(layer, **rows)
        return self

    def swap(self, *keeps: int) -> Self:
        """Out with each `keep` in turn, and in again."""
        self.model.require("swap")
        before = self.model.contents(self.sequence)
        for keep in keeps:
            self.model.each("swap_out", self.sequence, keep)
        self.model.each("swap_in", self.sequence)
        assert self.model.contents(self.sequence) == before
        return self

    def fork(self, length: int) -> "Twin":
        if length < self.plain.length:
            self.model.require("rewind")
        other = Twin(self.model, self.plain.fork())
        self.model.each("fork", self.sequence, other.sequence, length)
        other.plain.rewind(self.plain.length - length)
        return other

    def restored(self, model: Pipeline) -> "Twin":
        plain, contents = self.plain, self.model.contents(self.sequence)
        heads = None if plain.heads.all() else plain.heads
        return Twin(model, plain.fork(), model.restored(contents, plain.length, plain.positions, heads))

    def check_rows(self) -> Self:
        for layer, tensors in enumerate(self.model.contents(self.sequence)):
            norms = self.model.owner(layer).norms(self.sequence, layer)
            for name, lengths in zip(["keys", "values"], norms, strict=True):
                rows, expected = tensors[name].floats(), getattr(self.plain, name)(layer)
                self.close(rows, self._closed_up(layer, expected, 0))
                assert not rows[np.isnan(self._closed_up(layer, expected, np.nan))].any()
                close(lengths, np.linalg.norm(rows, axis=-1))
        return self

    def _closed_up(self, layer: int, rows: Array, padding: float) -> Array:
        """From the reference's layout, which has gaps where a head lacks a row, to the engines'."""
        held = ~np.isnan(self.plain.keys(layer)[..., 0])
        result = np.full((len(rows), held.sum(axis=1).max(), rows.shape[2]), padding, rows.dtype)
        for head, chosen in enumerate(held):
            result[head, : chosen.sum()] = rows[head, chosen]
        return result
