"""What SupportsGradients promises."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytest

from exo_jupyter.conformance.differences import Gatherer, Metric
from exo_jupyter.conformance.driver import Pipeline, Twin, close, new_sequence
from exo_jupyter.conformance.models import TOKENS
from exo_jupyter.conformance.parts.part import Part, at_fewer_bits, needs, only_full
from exo_jupyter.conformance.plain import Array, Plain
from exo_jupyter.conformance.recorder import Point, Recorder, stage
from exo_jupyter.engines.base import Pullback, Segment
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import PAIR_SITES, Site

PROMPT = TOKENS[:27]  # longer than a window
ROWS = [2, 20, 26]


def logits_metric() -> Metric:
    weights = np.zeros((len(PROMPT), 320))
    weights[ROWS] = np.random.default_rng(1).standard_normal((len(ROWS), 320))
    return Metric(("logits", 3), weights)


def _run(model: Pipeline, probe: Recorder | None = None, depth: int | None = None) -> int:
    """PROMPT in three chunks, as a new sequence."""
    sequence = new_sequence()
    model.each("check_gradient", len(PROMPT))
    for start, end in [(0, 17), (17, 18), (18, 27)]:
        model.step([Segment(sequence, start, PROMPT[start:end], probe=probe, depth=depth, for_gradient=True)])
    return sequence


def _go_back(model: Pipeline, sequence: int, probe: Gatherer, reached: Pullback) -> None:
    while reached.layer:
        layer = reached.layer - 1
        reached = model.owner(layer).backward(sequence, layer, probe, reached.gradients)
        assert reached.layer <= layer
    assert not reached.gradients


def _gather(model: Pipeline, sequence: int, metric: Metric, points: Sequence[Point]) -> Gatherer:
    probe = Gatherer(metric, points, (ROWS, slice(None)))
    _go_back(model, sequence, probe, model.last.backward_head(sequence, ROWS, probe))
    assert sorted(probe.gradients) == sorted(points)
    return probe


def _residuals(model: Pipeline, layers: int = 4) -> list[Point]:
    """The test is skipped unless they are served, since a gradient shows only at sites."""
    points: list[Point] = [("embedding", 0), *(("residual", layer) for layer in range(layers))]
    model.require(points=points)
    return points


@needs("gradients")
class Gradients(Part):
    def test_the_gradient_by_every_site_is_that_of_finite_differences(self, shards: Pipeline) -> None:
        _residuals(shards)
        metric = logits_metric()
        probe = _gather(shards, _run(shards), metric, shards.points)
        metric.check(shards.folder, PROMPT, probe.gradients)
        assert list(map(stage, probe.gradients)) == list(map(stage, reversed(shards.points)))
        plain = Plain(shards.folder)
        expected = plain.activations(PROMPT)
        close(probe.values.pop(("logits", 3)), plain.unembed(expected["residual", 3][ROWS]))
        for (site, layer), values in probe.values.items():
            close(values.swapaxes(0, 1) if site in PAIR_SITES else values, expected[site, layer])

    @only_full
    def test_it_passes_through_edits(self, shards: Pipeline) -> None:
        def scale(site: Site, layer: int, values: Array) -> Array:
            return values * scales[site, layer]

        wanted: dict[Point, float] = {("residual", 0): 2.0, ("keys", 1): -1.0, ("neurons", 2): 0.5}
        scales = {point: wanted[point] for point in shards.points if point in wanted}
        metric, sequence = replace(logits_metric(), scales=scales), _run(shards, Recorder(scales, edit=scale))
        points = sorted({*_residuals(shards), *scales})
        metric.check(shards.folder, PROMPT, _gather(shards, sequence, metric, points).gradients)

    @only_full
    def test_it_can_begin_at_a_layer_of_a_pass_that_stopped_there(self, shards: Pipeline) -> None:
        metric = Metric(("residual", 2), np.random.default_rng(1).standard_normal((len(PROMPT), 64)))
        probe = Gatherer(metric, _residuals(shards, 3))
        _go_back(shards, _run(shards, depth=3), probe, Pullback(3, ()))
        assert len(probe.gradients) == 4
        metric.check(shards.folder, PROMPT, probe.gradients)

    @only_full
    def test_the_head_can_be_gone_through_a_few_rows_at_a_time(self, shards: Pipeline) -> None:
        metric, sequence, points = logits_metric(), _run(shards), _residuals(shards)
        probes = [Gatherer(metric, points, (rows, slice(None))) for rows in (ROWS[:1], ROWS[1:])]
        first, second = (shards.last.backward_head(sequence, each.part[0], each) for each in probes)
        both = Pullback(first.layer, tuple(map(np.add, first.gradients, second.gradients)))
        _go_back(shards, sequence, probes[0], both)
        assert len(probes[0].gradients) == len(points)
        metric.check(shards.folder, PROMPT, probes[0].gradients)

    @only_full
    def test_it_can_be_taken_again_and_disturbs_no_sequence(self, twin: Twin) -> None:
        model, metric = twin.extend(TOKENS[50:59]).model, logits_metric()
        sequence, points = _run(model), _residuals(model)
        failing = Gatherer(Metric(("residual", 3), np.zeros((1, 5))), points)
        with pytest.raises(ValueError, match="broadcast"):  # the probe's own error
            _go_back(model, sequence, failing, Pullback(4, ()))
        for _ in range(2):
            metric.check(model.folder, PROMPT, _gather(model, sequence, metric, points).gradients)
            twin.extend([1])
        close(model.run(sequence, 26, PROMPT[26:], reread=True), Plain(model.folder).extend(PROMPT)[26:])

    @only_full
    def test_a_sequence_that_no_memory_holds_is_refused(self, shards: Pipeline) -> None:
        with pytest.raises(RequestError):
            shards.last.check_gradient(10**9)

    @only_full
    @at_fewer_bits
    def test_a_cache_that_rounds_is_refused(self, shards: Pipeline) -> None:
        """Its layers would run again on other keys and values than they had."""
        with pytest.raises(RequestError):
            shards.last.check_gradient(len(PROMPT))
