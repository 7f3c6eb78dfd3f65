"""What SupportsTensorParallel promises."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from exo_jupyter.conformance.differences import Gatherer
from exo_jupyter.conformance.driver import close, new_sequence, some_heads
from exo_jupyter.conformance.models import TOKENS, model_folder, stored_matrix
from exo_jupyter.conformance.parts.gradients import PROMPT, ROWS, logits_metric
from exo_jupyter.conformance.parts.part import Part, needs
from exo_jupyter.conformance.parts.weights import MATRICES
from exo_jupyter.conformance.plain import Array, Plain
from exo_jupyter.conformance.recorder import POINTS, Point, Recorder
from exo_jupyter.conformance.slices import Slices
from exo_jupyter.engines.base import Segment
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import PAIR_SITES, Site


def _extend(slices: Slices, sequence: int, plain: Plain, tokens: Sequence[int]) -> None:
    (logits,) = slices.forward([Segment(sequence, plain.length, tokens, range(len(tokens)))])
    close(logits, plain.extend(tokens))


@needs("tensor_parallel")
class TensorParallel(Part):
    @pytest.fixture(scope="class")
    @classmethod
    def slices(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Slices]:
        slices = Slices(cls.engine, model_folder(tmp_path_factory.mktemp("slices"), "full"))
        yield slices
        slices.close()

    def test_each_rank_has_its_columns_of_the_logits(self, slices: Slices) -> None:
        plains = {new_sequence(): Plain(slices.folder) for _ in range(2)}
        for counts in ([17, 1], [1, 1], [1, 30]):
            segments = [
                Segment(sequence, plain.length, TOKENS[count + plain.length :][:count], range(count))
                for (sequence, plain), count in zip(plains.items(), counts, strict=True)
            ]
            for segment, logits in zip(segments, slices.forward(segments), strict=True):
                close(logits, plains[segment.sequence].extend(segment.tokens))

    def test_each_rank_describes_the_whole_model_and_holds_a_part(self, slices: Slices) -> None:
        for facts in slices.each(lambda _, engine: engine.describe(2)):
            assert (facts.hidden, facts.heads, facts.kv_heads) == (64, 4, 2)
        stored = (slices.folder / "model.safetensors").stat().st_size
        assert max(slices.each(lambda _, engine: engine.weight_bytes)) < 0.9 * stored

    @needs("cache_access")
    def test_each_rank_reads_evicts_and_writes_its_own_heads(self, slices: Slices) -> None:
        sequence, plain, heads = new_sequence(), Plain(slices.folder), some_heads(9)
        _extend(slices, sequence, plain, TOKENS[:20])

        def negate_values(rank: int, engine: Any) -> tuple[Any, dict[str, Array]]:
            tensors = engine.read(sequence, 2)
            engine.write(sequence, 2, tensors | {"values": Tensor.of(-tensors["values"].floats())})
            return dict(engine.cache_slices(2)), {name: each.floats() for name, each in tensors.items()}

        for rank, (where, rows) in enumerate(slices.each(negate_values)):
            for name, expected in [("keys", plain.keys(2)), ("values", plain.values(2))]:
                assert (where[name].axis, where[name].size, list(where[name].indices)) == (0, 2, [rank])
                close(rows[name], expected[[rank]])
        plain.write(2, values=-plain.values(2))
        _extend(slices, sequence, plain, [1])
        if not any(slices.each(lambda _, engine: "evict_heads" in engine.describe(2).unable)):
            slices.each(lambda _, engine: engine.evict(sequence, range(9), heads))
            for layer, head in np.ndindex(4, 2):
                plain.evict(np.flatnonzero(heads[layer, head]).tolist(), [layer], [head])
            _extend(slices, sequence, plain, [2, 3])

    @needs("probes")
    def test_a_probe_sees_a_ranks_own_heads_and_neurons_and_the_whole_of_the_rest(
        self, slices: Slices
    ) -> None:
        (unserved, _) = slices.each(lambda _, engine: engine.describe(2).unserved)
        points = {(site, layer) for site, layer in POINTS if layer == 2 and site not in unserved}
        sequence, expected = new_sequence(), Plain(slices.folder).activations(TOKENS[:9])

        def record(rank: int, engine: Any) -> list[Any]:
            probe = Recorder(points, range(9))
            engine.fetch(*engine.forward([Segment(sequence, 0, TOKENS[:9], [8], probe=probe)]))
            return probe.seen

        seen = slices.each(record)
        assert {each[:2] for each in seen[0]} == points
        for (site, layer, first), (*_, second) in zip(*seen, strict=True):
            if site in PAIR_SITES:
                close(np.concatenate([first[0], second[0]]), expected[site, layer])
            elif site in ("queries", "keys", "values", "heads", "neurons"):
                close(np.concatenate([first, second], axis=1), expected[site, layer])
            else:
                close(first, expected[site, layer])
                assert_array_equal(first, second)

    @needs("probes")
    def test_a_refusal_that_all_ranks_meet_leaves_them_in_step(self, slices: Slices) -> None:
        def refuse(site: Site, layer: int, values: Array) -> None:
            raise RequestError("No.")

        failing, other = new_sequence(), new_sequence()
        errors, logits = slices.forward(
            [
                Segment(failing, 0, TOKENS[:5], [4], probe=Recorder({("residual", 1)}, edit=refuse)),
                Segment(other, 0, TOKENS[:9], range(9)),
            ]
        )
        assert [type(each) for each in errors] == [RequestError] * 2
        close(logits, (plain := Plain(slices.folder)).extend(TOKENS[:9]))
        _extend(slices, other, plain, [1])

    @needs("weights")
    def test_the_ranks_rows_make_up_each_matrix(self, slices: Slices) -> None:
        def read(_: int, engine: Any) -> list[Any]:
            return [(engine.matrix_slice(*each), engine.matrix(*each)) for each in MATRICES]

        for (role, layer), *parts in zip(MATRICES, *slices.each(read), strict=True):
            expected = stored_matrix(slices.folder, role, layer)
            assert {index for where, _ in parts for index in where.indices} == set(range(len(expected)))
            for where, values in parts:
                assert (where.axis, where.size) == (0, len(expected))
                assert_array_equal(values, expected[list(where.indices)])

    @needs("gradients", "probes")
    def test_a_gradient_is_the_sum_of_the_ranks(self, slices: Slices) -> None:
        metric, sequence, portions = logits_metric(), new_sequence(), slices.portions
        points: list[Point] = [("embedding", 0), ("residual", 1), ("residual", 3)]

        def go_back(rank: int, engine: Any) -> dict[Point, Array]:
            probe = Gatherer(metric, points, (ROWS, slice(*portions[rank].vocabulary)))
            engine.forward([Segment(sequence, 0, PROMPT, for_gradient=True)])
            reached = engine.backward_head(sequence, ROWS, probe)
            while reached.layer:
                reached = engine.backward(sequence, reached.layer - 1, probe, reached.gradients)
            return probe.gradients

        first, second = slices.each(go_back)
        metric.check(slices.folder, PROMPT, {point: first[point] + second[point] for point in points})
