"""What every engine promises, tested through the core of the interface alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose

from exo_jupyter.conformance.driver import FLOAT_TYPES, Pipeline, Twin, close, load, new_sequence, pipeline
from exo_jupyter.conformance.models import LAYERS, TOKENS, WINDOW, as_tensor
from exo_jupyter.conformance.parts.part import Part, at_fewer_bits, only_full
from exo_jupyter.conformance.plain import Array, Plain
from exo_jupyter.engines.base import Engine, Segment
from exo_jupyter.protocol.arrays import Boundary, Tensor


def _off_the_wire(boundary: Boundary | Exception | None) -> Boundary | None:
    """As a rank receives it: read-only, and at an odd address."""
    if isinstance(boundary, Exception):
        raise boundary
    if boundary is None:
        return None
    tensors = (Tensor(t.dtype, t.shape, memoryview(b"\0" + bytes(t.data))[1:]) for t in boundary.tensors)
    return Boundary(tuple(tensors), boundary.layout)


def _ragged_steps(folder: Path) -> Iterator[tuple[list[Segment], list[Array]]]:
    """Batches of three new sequences, with the logits that they should give."""
    plains = {new_sequence(): Plain(folder) for _ in range(3)}
    for counts in ([17, 1, 0], [1, 9, 29], [1, 1, 1], [1, 1, 1], [9, 9, 1], [0, 1, 1]):
        segments = [
            Segment(sequence, plain.length, TOKENS[50 * n + plain.length :][:count], range(count))
            for n, ((sequence, plain), count) in enumerate(zip(plains.items(), counts, strict=True))
            if count
        ]
        yield segments, [plains[each.sequence].extend(each.tokens) for each in segments]


def _check_in_turn(engines: Sequence[Engine], folder: Path) -> None:
    """Each shard runs every step before the next shard looks at the first one's results."""
    steps = list(_ragged_steps(folder))
    results: list[list[Any]] = [[None] * len(segments) for segments, _ in steps]
    for engine in engines:
        for n, (segments, _) in enumerate(steps):
            given = zip(segments, map(_off_the_wire, results[n]), strict=True)
            results[n] = engine.forward([replace(segment, hidden=hidden) for segment, hidden in given])
    for (_, expected), step in zip(steps, results, strict=True):
        for result, logits in zip(step, expected, strict=True):
            close(engines[-1].fetch(result), logits)


class Core(Part):
    def test_layers_describe_themselves(self, shards: Pipeline, attention_kind: str) -> None:
        facts = [shards.owner(layer).describe(layer) for layer in LAYERS]
        assert [each.window for each in facts] == [0, WINDOW * (attention_kind == "windowed")] * 2
        assert {(each.rows, each.hidden) for each in facts} == {("keys", 64)}
        assert {engine.name for engine in shards.shards.values()} == {self.engine}

    def test_logits_are_the_references_however_the_tokens_are_chunked(self, twin: Twin) -> None:
        for count in (1, WINDOW - 2, 1, 1, 30, 1, 260, 1):
            twin.extend(TOKENS[twin.plain.length :][:count])

    @at_fewer_bits
    def test_a_narrow_cache_gives_nearly_the_same_logits(self, twin: Twin) -> None:
        twin.extend(TOKENS[:30]).extend([1]).extend([2, 3]).fork(33).extend([4]).reread(1)

    @only_full
    @pytest.mark.parametrize("rows", [[], [0], [8], [1, 2, 7]], ids=str)
    def test_only_the_rows_that_are_asked_for_have_logits(self, twin: Twin, rows: list[int]) -> None:
        (logits,) = twin.model.step([Segment(twin.sequence, 0, TOKENS[:9], rows)])
        assert logits.dtype == np.float32
        close(logits, twin.plain.extend(TOKENS[:9])[rows])
        twin.extend([5])

    def test_a_ragged_batch_gives_each_sequence_its_own_logits(self, shards: Pipeline) -> None:
        for segments, expected in _ragged_steps(shards.folder):
            for logits, wanted in zip(shards.step(segments), expected, strict=True):
                close(logits, wanted)

    @only_full
    def test_results_stay_valid_through_later_steps(self, shards: Pipeline) -> None:
        _check_in_turn(list(shards.shards.values()), shards.folder)

    @only_full
    def test_it_runs_before_and_after_any_engine(self, shards: Pipeline, other: str) -> None:
        peer = pipeline(other, shards.folder, None)
        for model in (shards, peer):
            model.require_cut(plain=True)
        for first, second in dict.fromkeys([(shards, peer), (peer, shards)]):
            _check_in_turn([first.owner(0), second.last], shards.folder)

    @only_full
    def test_it_hands_on_the_residual_stream(self, twin: Twin) -> None:
        twin.model.require_cut(plain=True)
        (boundary,) = twin.model.owner(0).forward([Segment(twin.sequence, 0, TOKENS[:9])])
        assert boundary.layout is None
        (hidden,) = boundary.tensors
        close(hidden.floats(), twin.plain.activations(TOKENS[:9])["residual", 0][None])

    @only_full
    @pytest.mark.parametrize("dtype", FLOAT_TYPES)
    def test_it_goes_on_from_a_residual_stream_of_any_float_type(self, twin: Twin, dtype: str) -> None:
        twin.model.require_cut(plain=True)
        hidden, last = as_tensor(np.random.default_rng(0).normal(size=(1, 9, 64)), dtype), twin.model.last
        (logits,) = last.forward([Segment(twin.sequence, 0, TOKENS[:9], range(9), Boundary((hidden,)))])
        given = {("residual", 0): hidden.floats()[0]}
        expected = twin.plain.extend(TOKENS[:9], lambda site, layer, *_: given.get((site, layer)))
        close(last.fetch(logits), expected)

    def test_a_fork_is_independent(self, twin: Twin) -> None:
        twin.extend(TOKENS[:15])
        whole, part = twin.fork(15), twin.fork(7)
        twin.rewind(3).extend(TOKENS[20:60])
        part.extend(TOKENS[60:70])
        late, later = twin.fork(43), twin.fork(43)
        twin.extend([1])
        later.extend([2])
        twin.extend([3]).model.each("free", twin.sequence)
        whole.extend(TOKENS[70:75])
        late.extend(TOKENS[75:77])

    @only_full
    @pytest.mark.parametrize("length", [1, 33, 64, 69, 70])
    def test_a_rewound_sequence_goes_on_from_there(self, twin: Twin, length: int) -> None:
        twin.extend(TOKENS[:70]).rewind(length).extend([9]).extend(TOKENS[100:109])

    def test_the_last_token_can_be_reread(self, twin: Twin) -> None:
        for count in (1, WINDOW - 1, 1, 30):
            twin.extend(TOKENS[twin.plain.length :][:count]).reread(1)
        twin.extend([9])

    @only_full
    @pytest.mark.parametrize("count", [1, 9, 30])
    def test_other_tokens_that_are_reread_see_the_stored_rows_and_leave_them(
        self, twin: Twin, count: int
    ) -> None:
        """So an engine that rewinds a copy and runs the tokens again does not pass."""
        nbytes, other = twin.extend(TOKENS[:30]).nbytes, twin.plain.fork()
        other.history = [*TOKENS[: 30 - count], *TOKENS[-count:]]
        close(twin.model.run(twin.sequence, 30 - count, TOKENS[-count:], reread=True), other.reread(count))
        assert twin.nbytes == nbytes
        twin.extend([9, 8])

    @only_full
    def test_a_batch_may_mix_rereads_and_depths_with_other_segments(self, shards: Pipeline) -> None:
        whole, again = (Twin(shards, Plain(shards.folder)).extend(TOKENS[n : n + 9]) for n in (0, 9))
        depths = {new_sequence(): depth for depth in (1, 2, 4)}
        for start, count in [(0, 7), (7, 1), (8, 3)]:
            tokens = TOKENS[20 + start :][:count]
            shallow = [Segment(sequence, start, tokens, depth=depth) for sequence, depth in depths.items()]
            usual = Segment(whole.sequence, 9 + start, tokens, [0])
            reread = Segment(again.sequence, 8, TOKENS[17:18], [0], reread=True)
            *_, logits, repeated = shards.step([*shallow, usual, reread])
            close(logits, whole.plain.extend(tokens)[:1])
            close(repeated, again.plain.reread(1))

    @only_full
    def test_freeing_releases_only_that_sequence(self, shards: Pipeline) -> None:
        model = load(self.engine, shards.folder)  # which holds no other test's sequences
        freed, kept = (Twin(model, Plain(model.folder)) for _ in range(2))
        assert (model.nbytes, freed.nbytes) == (0, 0)
        model.each("free", new_sequence())
        assert freed.extend(TOKENS[:30]).nbytes + kept.extend(TOKENS[30:60]).nbytes == model.nbytes
        for _ in range(2):
            model.each("free", freed.sequence)
        assert model.nbytes == kept.nbytes >= 30 * len(LAYERS) * 2 * 2 * 16 * 4
        measured = model.last.measure([freed.sequence, kept.sequence])
        assert measured.tolist() == [[0, model.last.cache_bytes(kept.sequence)]]
        fork = kept.extend([1]).fork(31)
        model.each("free", kept.sequence)
        assert (freed.nbytes, kept.nbytes) == (0, 0)
        assert model.nbytes >= fork.nbytes > 0
        model.each("free", fork.sequence)
        assert model.nbytes == 0
        Twin(model, Plain(model.folder), freed.sequence).extend(TOKENS[60:69])

    @only_full
    def test_a_long_rewind_releases_memory(self, twin: Twin) -> None:
        whole = twin.extend(TOKENS).nbytes
        assert whole >= 700 * len(LAYERS) * 2 * 2 * 16 * 4
        assert 0 < twin.fork(10).extend([1]).nbytes < whole / 2
        assert twin.nbytes == whole
        assert 0 < twin.rewind(10).nbytes < whole / 2
        twin.extend(TOKENS[300:309])

    @pytest.mark.parametrize(("start", "count"), [(0, 9), (5, 30), (30, 1)])
    def test_a_failed_segment_harms_no_other_and_can_be_rewound(
        self, shards: Pipeline, start: int, count: int
    ) -> None:
        shards.require_cut()
        twins, tokens = [Twin(shards, Plain(shards.folder)) for _ in range(4)], TOKENS[100 : 100 + count]
        for n, twin in enumerate(twins if start else []):
            twin.extend(TOKENS[n : n + start])
        hidden = shards.owner(0).forward([Segment(twin.sequence, start, tokens) for twin in twins])
        hidden[1:3] = Boundary(()), Boundary((Tensor.of(np.ones((1, count, 48), np.float32)),))
        given = zip(twins, hidden, strict=True)
        results = shards.last.forward([Segment(twin.sequence, start, tokens, [0], h) for twin, h in given])
        assert [isinstance(each, Exception) for each in results] == [False, True, True, False]
        for n in (0, 3):
            close(shards.last.fetch(results[n]), twins[n].plain.extend(tokens)[:1])
        shards.each("free", twins.pop(1).sequence)
        if start:
            twins[1].rewind(start)
        else:
            shards.each("free", twins[1].sequence)
        for twin in twins:
            twin.extend([7])

    @only_full
    def test_the_logits_can_be_sampled_where_they_are(self, twin: Twin) -> None:
        expected, last, logits = twin.plain.extend(TOKENS[:9])[-1:], twin.model.last, None
        for engine in twin.model.shards.values():
            (logits,) = engine.forward([Segment(twin.sequence, 0, TOKENS[:9], [8], logits)])
        best, token = last.xp.max(logits, axis=-1), last.xp.argmax(logits, axis=-1)
        last.submit([best, token])
        assert_allclose(last.fetch(best), expected.max(axis=-1), atol=3e-4)
        assert last.fetch(token).tolist() == [expected.argmax()]
        if last.asynchronous:  # with all layers, it is given a token that has yet to be computed
            model, plain = load(self.engine, twin.model.folder, cuts=()), Plain(twin.model.folder)
            (logits,) = model.last.forward([Segment(0, 0, TOKENS[:9], [8])])
            (logits,) = model.last.forward([Segment(0, 9, last.xp.argmax(logits, axis=-1), [0])])
            close(model.last.fetch(logits), plain.extend([*TOKENS[:9], int(expected.argmax())])[-1:])
