"""What SupportsCacheAccess promises."""

from collections.abc import Sequence

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from exo_jupyter.conformance.driver import (
    FLOAT_TYPES,
    Pipeline,
    Twin,
    close,
    new_sequence,
    pipeline,
    some_heads,
)
from exo_jupyter.conformance.models import LAYERS, TOKENS, WINDOW, as_tensor
from exo_jupyter.conformance.parts.part import Part, at_any_bits, at_fewer_bits, needs, only_full
from exo_jupyter.conformance.plain import rounded
from exo_jupyter.conformance.recorder import Recorder
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.held_rows import HeadMask


def zeros(*shape: int, dtype: type = np.float32) -> Tensor:
    return Tensor.of(np.zeros(shape, dtype))


@needs("cache_access")
class CacheAccess(Part):
    def test_layers_describe_their_heads(self, shards: Pipeline) -> None:
        facts = [shards.owner(layer).describe(layer) for layer in LAYERS]
        assert {(each.heads, each.head_dim, each.kv_heads) for each in facts} == {(4, 16, 2)}

    def test_rows_are_read_without_padding_at_any_length(self, twin: Twin) -> None:
        for count in (1, WINDOW - 2, 1, 1, 30, 1, 260, 1):
            twin.extend(TOKENS[twin.plain.length :][:count]).check_rows()

    def test_what_was_read_is_a_copy(self, twin: Twin) -> None:
        contents = twin.extend(TOKENS[:16]).model.contents(twin.sequence)
        expected = twin.plain.values(3)
        twin.rewind(3).extend(TOKENS[50:60])
        close(contents[3]["values"].floats(), expected)

    @pytest.mark.parametrize(
        "evicted", [[0], [59], range(4, 50), range(0, 60, 2), range(35, 60), range(60)], ids=str
    )
    def test_evicted_rows_are_masked_and_the_rest_keep_their_positions(
        self, twin: Twin, evicted: Sequence[int]
    ) -> None:
        twin.extend(TOKENS[:60]).evict(evicted).check_rows()
        twin.reread(1)
        for count in (1, 1, 30, 1):
            twin.extend(TOKENS[100 : 100 + count]).check_rows()

    @pytest.mark.parametrize("evicted", [range(90), range(0, 90, 3), range(75, 90)], ids=str)
    def test_each_head_can_hold_rows_of_its_own(self, twin: Twin, evicted: Sequence[int]) -> None:
        twin.extend(TOKENS[:90]).evict(evicted, some_heads(len(evicted))).check_rows().reread(1)
        for count in (1, 1, 30, 1):
            twin.extend(TOKENS[100 : 100 + count]).check_rows()
        twin.evict(range(60, 120), some_heads(60, seed=1)).check_rows().extend([4])
        twin.evict([0, 70, 110, 123]).check_rows().extend([5, 6])

    def test_a_whole_layer_can_be_empty(self, twin: Twin) -> None:
        heads = np.zeros((4, 2, 40), bool)
        heads[[0, 3]] = True
        twin.extend(TOKENS[:40]).evict(range(40), heads).check_rows().reread(1)
        twin.restored(twin.model).check_rows().extend([1]).extend([2, 3]).check_rows()

    @only_full
    @pytest.mark.parametrize("length", [1, 33, 64, 89, 95])
    def test_uneven_heads_are_rewound_and_forked(self, twin: Twin, length: int) -> None:
        twin.extend(TOKENS[:90]).evict(range(90), some_heads(90)).extend(TOKENS[90:100])
        fork = twin.fork(length).check_rows().extend(TOKENS[200:240])
        fork.evict(range(length), some_heads(length, seed=1)).check_rows()
        twin.check_rows().rewind(length).check_rows().reread(length)
        twin.extend([3]).check_rows()

    @only_full
    def test_eviction_from_some_heads_releases_memory(self, twin: Twin) -> None:
        whole, heads = twin.extend(TOKENS).nbytes, np.zeros((4, 2, 690), bool)
        heads[1:] = True
        assert twin.evict(range(690), heads).nbytes < whole * 0.6

    @only_full
    def test_eviction_releases_memory(self, twin: Twin) -> None:
        whole = twin.extend(TOKENS).nbytes
        assert 0 < twin.fork(700).evict(range(4, 690)).extend([5]).nbytes < whole / 2
        assert twin.nbytes == whole
        twin.rewind(10).check_rows()

    @only_full
    @pytest.mark.parametrize("count", [1, 2, 17, 45, 70])
    @pytest.mark.parametrize("evicted", [[], [3, 40, 41, 68, 69], range(2, 70)], ids=str)
    def test_rereading_leaves_the_cache_as_it_was(
        self, twin: Twin, count: int, evicted: Sequence[int]
    ) -> None:
        twin.extend(TOKENS[:70])
        if evicted:
            twin.evict(evicted)
        before, nbytes = twin.model.contents(twin.sequence), twin.nbytes
        twin.reread(count)
        twin.model.run(twin.sequence, 70 - count, TOKENS[-count:], reread=True)
        if ("residual", 2) in twin.model.points:
            failing = Recorder({("residual", 2)}, edit=lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                twin.model.run(twin.sequence, 70 - count, TOKENS[-count:], failing, reread=True)
        assert (twin.model.contents(twin.sequence), twin.nbytes) == (before, nbytes)
        twin.extend([9, 8])

    @only_full
    def test_reread_tokens_see_the_stored_rows_and_not_each_others_new_ones(self, twin: Twin) -> None:
        before = twin.extend(TOKENS[:40]).plain.reread(30)
        assert np.abs(twin.write(2).plain.reread(30) - before).max() > 0.1
        twin.reread(30)
        twin.evict(range(5, 40), some_heads(35)).reread(40)

    @at_any_bits
    def test_writing_leaves_forks_as_they_are(self, twin: Twin) -> None:
        fork = twin.extend(TOKENS[:70]).fork(70)
        before = twin.model.contents(fork.sequence)
        twin.write(0).write(3).check_rows().extend([1])
        assert twin.model.contents(fork.sequence) == before
        later = fork.evict(range(40, 70), some_heads(30)).fork(70)
        fork.write(1).write(2).check_rows().extend([2, 3])
        later.check_rows().extend([2])

    @only_full
    @at_fewer_bits
    def test_written_rows_are_rounded_as_the_format_says(self, shards: Pipeline, cache_bits: int) -> None:
        noise = np.random.default_rng(0)
        rows = (noise.standard_normal((2, 50, 16)) * 10 ** noise.uniform(-7, 3, (2, 50, 1))).astype(
            np.float32
        )
        rows[0, 0], rows[0, 1] = 0, [127, *np.arange(-7.5, 7)]  # no scale at all; ties
        tensors = {"keys": Tensor.of(rows), "values": Tensor.of(-rows)}
        read = shards.contents(shards.restored([tensors] * 4, 50, range(50)))[2]
        assert read["keys"].dtype == {16: "float16", 8: "float32"}[cache_bits]
        assert_array_equal(read["keys"].floats(), rounded(rows, cache_bits))
        assert_array_equal(read["values"].floats(), rounded(-rows, cache_bits))

    @only_full
    @at_fewer_bits
    def test_attention_reads_the_rounded_rows(self, twin: Twin) -> None:
        """Most tokens have no number that could round either way, and those are as exact as ever."""
        twin.extend(TOKENS[:70])
        for layer in range(4):
            twin.write(layer, seed=layer)
        errors = []
        for token in TOKENS[:9]:
            fork = twin.fork(70)
            errors.append(
                np.abs(twin.model.run(fork.sequence, 70, [token]) - fork.plain.extend([token])).max()
            )
        assert np.median(errors) < 1e-4

    @at_fewer_bits
    def test_rounded_rows_keep_every_bit_from_engine_to_engine(
        self, twin: Twin, other: str, cache_bits: int | None
    ) -> None:
        twin.extend(TOKENS[:50]).extend([1]).evict(range(50), some_heads(50)).check_rows()
        restored = twin.restored(pipeline(other, twin.model.folder, cache_bits))
        assert restored.model.contents(restored.sequence) == twin.model.contents(twin.sequence)
        restored.extend([7]).extend(TOKENS[60:90]).check_rows()

    @needs("probes")
    @at_any_bits
    @pytest.mark.parametrize("poison", [np.nan, np.inf])
    def test_rows_that_were_rewound_leave_no_trace(self, twin: Twin, poison: float) -> None:
        twin.extend(TOKENS[:5])
        edit = Recorder({("embedding", 0)}, edit=lambda site, layer, values: np.full_like(values, poison))
        assert np.isnan(twin.model.run(twin.sequence, 5, TOKENS[5:18], edit)).all()
        other = twin.fork(5)
        twin.rewind(5)
        for each in (twin, other):
            each.check_rows().reread(2)
            each.extend([1]).extend([2, 3, 4]).check_rows()

    @needs("probes")
    @pytest.mark.parametrize("start", [5, 50])
    @pytest.mark.parametrize("layer", [0, 2])
    def test_a_failed_segment_can_be_rewound(self, twin: Twin, start: int, layer: int) -> None:
        twin.extend(TOKENS[:start])
        with pytest.raises(ZeroDivisionError):
            twin.model.run(
                twin.sequence, start, TOKENS[:300], Recorder({("heads", layer)}, edit=lambda *_: 1 / 0)
            )
        twin.rewind(start).check_rows().reread(1)
        twin.extend(TOKENS[80:90]).check_rows()

    @pytest.mark.parametrize(
        ("evicted", "heads"),
        [([], None), ([0, 1, 30, 48], None), (range(20, 50), None), (range(50), some_heads(50))],
        ids=["whole", "gaps", "tail", "uneven"],
    )
    def test_any_engine_restores_what_any_engine_read(
        self, twin: Twin, other: str, evicted: Sequence[int], heads: HeadMask | None
    ) -> None:
        twin.extend(TOKENS[:50])
        if evicted:
            twin.evict(evicted, heads)
        restored = twin.restored(pipeline(other, twin.model.folder, None))
        assert restored.model.contents(restored.sequence) == twin.model.contents(twin.sequence)
        restored.check_rows().reread(1)
        restored.extend([7]).extend(TOKENS[60:90]).check_rows()

    @only_full
    @pytest.mark.parametrize("dtype", FLOAT_TYPES)
    def test_rows_of_any_float_type_are_written(self, shards: Pipeline, dtype: str) -> None:
        rows = (np.random.default_rng(0).integers(-64, 64, (2, 5, 16)) / 32).astype(np.float32)
        tensor = as_tensor(rows, dtype)
        sequence = shards.restored([{"keys": tensor, "values": tensor}] * 4, 5, range(5))
        assert_array_equal(shards.contents(sequence)[2]["values"].floats(), rows)

    @only_full
    @pytest.mark.parametrize(
        "tensors",
        [
            {},
            {"keys": zeros(2, 5, 16)},
            {"keys": zeros(2, 5, 16), "values": zeros(2, 5, 16), "state": zeros(1)},
            {"keys": zeros(2, 5, 16), "values": zeros(2, 6, 16)},
            *(
                {"keys": zeros(*shape), "values": zeros(*shape)}
                for shape in [(2, 4, 16), (4, 5, 16), (2, 5, 8), (160,)]
            ),
            {"keys": zeros(2, 5, 16, dtype=np.int32), "values": zeros(2, 5, 16)},
        ],
    )
    def test_rows_that_do_not_fit_are_refused(self, shards: Pipeline, tensors: dict[str, Tensor]) -> None:
        shards.require("save")
        engine, sequence = shards.owner(0), new_sequence()
        engine.create(sequence, 5, range(5))
        with pytest.raises(RequestError):
            engine.write(sequence, 0, tensors)
        engine.free(sequence)
