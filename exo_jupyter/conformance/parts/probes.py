"""What SupportsProbes promises."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from exo_jupyter.conformance.driver import (
    Pipeline,
    Twin,
    close,
    new_sequence,
    some_heads,
)
from exo_jupyter.conformance.models import LAYERS, TOKENS
from exo_jupyter.conformance.parts.part import Part, at_fewer_bits, needs
from exo_jupyter.conformance.plain import Array, Edit, Plain
from exo_jupyter.conformance.recorder import POINTS, Point, ProbeEdit, Recorder, stage
from exo_jupyter.engines.base import (
    Segment,
)
from exo_jupyter.protocol.llm.held_rows import HeadMask
from exo_jupyter.protocol.model_spec import PAIR_SITES, Site

EDITABLE = [point for point in POINTS if point[0] not in PAIR_SITES and point[1] in (0, 3)]


def check_captures(
    probe: Recorder,
    run_plain: Callable[[Edit], Array],
    length: int,
    held: Sequence[int],
    cache_bits: int | None = None,
) -> Array:
    """`run_plain(edit)` runs the same tokens, with the keys in `held`. Returns its logits.

    It is given the probe's edits, which for scores reach only the probe's queries.
    """
    expected, queries = {}, list(probe.queries)

    def follow(site: Site, layer: int, values: Array, positions: Array) -> Array | None:
        expected[site, layer] = values.copy()
        if probe.edit and site == "scores":
            values[:, queries] = probe.edit(site, layer, values[:, queries], np.array(held))
            return values
        return probe.edit(site, layer, values) if probe.edit and site != "attention" else None

    logits = run_plain(follow)
    visited = [each[:2] for each in probe.seen]
    assert sorted(visited) == sorted(probe.points)
    assert list(map(stage, visited)) == [stage(point) for point in POINTS if point in probe.points]
    for site, layer, seen in probe.seen:
        values = expected[site, layer]
        if site not in PAIR_SITES:
            assert seen.dtype == np.float32
            close(seen, values, cache_bits)
            continue
        (pairs, positions), masked = seen, -np.inf if site == "scores" else 0
        assert pairs.dtype == np.float32
        assert (np.diff(positions) > 0).all()
        ours, theirs = np.full((2, 4, len(queries), length), masked, np.float64)
        ours[..., positions], theirs[..., held] = pairs, values[:, queries]
        close(ours, theirs, cache_bits)
        assert (ours[theirs == masked] == masked).all()
    return logits


def rescore(site: Site, layer: int, values: Array, keys: Any = None) -> Array | None:
    """Change scores by their head and their key's position. It hides the key 5, and tries to unmask all."""
    if site != "scores":
        return None
    changed = np.maximum(values, -9) / 2 + np.sin(keys * np.arange(1, 5)[:, None, None])
    return np.where(keys == 5, -np.inf, changed).astype(values.dtype)


def rescore_and_roll(site: Site, layer: int, values: Array, keys: Any = None) -> Array | None:
    if site in ("queries", "keys", "values"):
        return np.roll(values, 1 + layer, axis=2)
    return rescore(site, layer, values, keys)


@needs("probes")
class Probes(Part):
    @pytest.mark.parametrize(
        ("start", "count", "queries"),
        [(0, 1, [0]), (0, 45, range(45)), (40, 1, [0]), (40, 37, [2, 3, 30]), (40, 37, [36])],
        ids=str,
    )
    def test_every_site_is_visited_once_and_in_order(
        self, twin: Twin, start: int, count: int, queries: Sequence[int]
    ) -> None:
        if start:
            twin.extend(TOKENS[:start]).thin([1, 30, 39])
        probe, tokens = Recorder(twin.model.points, queries=queries), TOKENS[start : start + count]
        twin.model.run(twin.sequence, start, tokens, probe)
        held = [*twin.plain.positions, *range(start, start + count)]
        check_captures(probe, lambda edit: twin.plain.extend(tokens, edit), start + count, held)
        twin.extend([3])

    @pytest.mark.parametrize(("count", "queries"), [(1, [0]), (37, [0, 3, 36])], ids=str)
    @needs("cache_access")
    def test_a_head_gives_no_attention_to_the_rows_that_it_lacks(
        self, twin: Twin, count: int, queries: Sequence[int]
    ) -> None:
        twin.extend(TOKENS[:50]).thin(range(50), some_heads(50)).thin([7, 45])
        probe, tokens = Recorder(twin.model.points, queries=queries), TOKENS[50 : 50 + count]
        twin.model.run(twin.sequence, 50, tokens, probe)
        held = [*twin.plain.positions, *range(50, 50 + count)]
        check_captures(probe, lambda edit: twin.plain.extend(tokens, edit), 50 + count, held)

    @pytest.mark.parametrize("heads", [None, some_heads(4)], ids=["even", "uneven"])
    def test_reread_tokens_can_be_probed(
        self, twin: Twin, attention_kind: str, heads: HeadMask | None
    ) -> None:
        twin.extend(TOKENS[:50]).thin([2, 35, 36, 49], heads)
        count = 25 if attention_kind == "full" else 1
        probe = Recorder(twin.model.points, queries=range(0, count, 3))
        twin.model.run(twin.sequence, 50 - count, TOKENS[50 - count : 50], probe, reread=True)
        held = sorted({*twin.plain.positions, *range(50 - count, 50)})
        check_captures(probe, lambda edit: twin.plain.reread(count, edit), 50, held)

    @pytest.mark.parametrize(
        "edit", [None, lambda _, __, values, *___: values.copy()], ids=["read", "patched"]
    )
    def test_capturing_changes_no_bit(self, shards: Pipeline, edit: ProbeEdit | None) -> None:
        probed, plain = new_sequence(), new_sequence()
        for start, end in [(0, 33), (33, 34)]:
            logits = shards.run(
                probed,
                start,
                TOKENS[start:end],
                Recorder(shards.points, queries=range(end - start), edit=edit),
            )
            assert_array_equal(logits, shards.run(plain, start, TOKENS[start:end]))

    @pytest.mark.parametrize("point", EDITABLE, ids=str)
    def test_an_edit_reaches_the_logits_and_the_cache(self, twin: Twin, point: Point) -> None:
        def edit(site: Site, layer: int, values: Array, *_: Array) -> Array | None:
            return np.roll(values, 1, axis=1) / 2 if (site, layer) == point else None

        unedited = twin.plain.fork().extend(TOKENS[:9])
        logits = twin.model.run(twin.sequence, 0, TOKENS[:9], Recorder({point}, edit=edit))
        close(logits, twin.plain.extend(TOKENS[:9], edit))
        assert np.abs(logits - unedited).max() > 0.1
        twin.check_rows().extend([4])

    @pytest.mark.parametrize(
        ("cache_bits", "count", "queries"),
        [(None, 1, [0]), (None, 37, [2, 3, 36]), *((bits, 3, [0, 2]) for bits in (16, 8))],
        ids=str,
    )
    @pytest.mark.parametrize("heads", [None, some_heads(50)], ids=["even", "uneven"])
    def test_attention_follows_from_edited_scores(
        self, twin: Twin, cache_bits: int | None, heads: HeadMask | None, count: int, queries: Sequence[int]
    ) -> None:
        twin.model.require(points=[("scores", layer) for layer in LAYERS])
        twin.extend(TOKENS[:50]).thin(range(50) if heads is not None else [7, 45], heads)
        tokens, held = TOKENS[50 : 50 + count], [*twin.plain.positions, *range(50, 50 + count)]
        probe, unedited = (
            Recorder(twin.model.points, queries=queries, edit=rescore),
            twin.plain.fork().extend(tokens),
        )
        logits = twin.model.run(twin.sequence, 50, tokens, probe)
        twin.close(
            logits,
            check_captures(probe, lambda edit: twin.plain.extend(tokens, edit), 50 + count, held, cache_bits),
        )
        assert np.abs(logits - unedited).max() > 0.6
        twin.check_rows()

    def test_an_edit_of_scores_changes_no_bit_of_other_heads_and_queries(self, shards: Pipeline) -> None:
        def hide(site: Site, layer: int, values: Array, keys: Any = None) -> Array | None:
            if site != "scores":
                return None
            edited = values.copy()
            edited[1, 1, keys == 20] = -np.inf
            return edited

        probes = [
            Recorder({("scores", 2), ("attention", 2), ("heads", 2)}, [9, 30], edit) for edit in (None, hide)
        ]
        for probe in probes:
            shards.run(new_sequence(), 0, TOKENS[:33], probe)
        (_, (usual_weights, _), usual), (_, (weights, _), heads) = (
            [each[2] for each in p.seen] for p in probes
        )
        assert np.argwhere((weights != usual_weights).any(axis=-1)).tolist() == [[1, 1]]
        assert np.argwhere((heads != usual).any(axis=-1)).tolist() == [[30, 1]]

    @pytest.mark.parametrize("heads", [None, some_heads(4)], ids=["even", "uneven"])
    def test_edits_of_reread_tokens_leave_the_cache_as_it_was(
        self, twin: Twin, attention_kind: str, heads: HeadMask | None
    ) -> None:
        twin.extend(TOKENS[:50]).thin([2, 35, 36, 49], heads)
        count, before = 25 if attention_kind == "full" else 1, twin.model.contents(twin.sequence)
        probe = Recorder(twin.model.points, queries=range(0, count, 3), edit=rescore_and_roll)
        logits = twin.model.run(twin.sequence, 50 - count, TOKENS[50 - count : 50], probe, reread=True)
        held = sorted({*twin.plain.positions, *range(50 - count, 50)})
        close(logits, check_captures(probe, lambda edit: twin.plain.reread(count, edit), 50, held))
        assert twin.model.contents(twin.sequence) == before

    @at_fewer_bits
    def test_a_narrow_cache_rounds_keys_and_values_after_their_edit(
        self, twin: Twin, cache_bits: int | None
    ) -> None:
        def negate(site: Site, layer: int, values: Array, *_: Array) -> Array | None:
            return -values if layer == 0 and site in ("keys", "values") else None

        probe = Recorder({("keys", 0), ("values", 0)}, edit=negate)
        exact = twin.plain.fork().activations(TOKENS[:9])
        twin.close(twin.model.run(twin.sequence, 0, TOKENS[:9], probe), twin.plain.extend(TOKENS[:9], negate))
        for site, layer, values in probe.seen:
            assert_allclose(values, exact[site, layer], atol=1e-5)
        twin.check_rows()

    def test_in_a_batch_each_segment_has_its_own_edits_of_attention(self, shards: Pipeline) -> None:
        twins = [Twin(shards, Plain(shards.folder)).extend(TOKENS[: 9 + n]) for n in range(4)]
        tokens = [TOKENS[50:51], TOKENS[60:67], TOKENS[70:71], TOKENS[80:99]]
        probes = {
            1: Recorder(shards.points, [1, 6], rescore_and_roll),
            2: Recorder(shards.points, [0], rescore),
        }
        results = shards.forward(
            *((twins[n].sequence, 9 + n, tokens[n], probes.get(n), False) for n in range(4))
        )
        for n, twin in enumerate(twins):
            run, length = partial(twin.plain.extend, tokens[n]), 9 + n + len(tokens[n])
            close(results[n], check_captures(probes[n], run, length, range(length)) if n in probes else run())
            twin.check_rows()

    def test_a_batch_may_mix_depths(self, shards: Pipeline) -> None:
        depths = [2, None, 1, 4, 3]
        sequences, plains = [new_sequence() for _ in depths], [Plain(shards.folder) for _ in depths]
        for start, count in [(0, 7), (7, 1), (8, 3)]:
            probes = [Recorder({("residual", (depth or 4) - 1)}) for depth in depths]
            tokens = [TOKENS[20 * n + start :][:count] for n in range(5)]
            results = shards.step(
                [
                    Segment(
                        sequences[n], start, tokens[n], () if depth else [0], probe=probes[n], depth=depth
                    )
                    for n, depth in enumerate(depths)
                ]
            )
            for n, plain in enumerate(plains):
                ((site, layer, residual),), expected = probes[n].seen, plain.activations(tokens[n])
                close(residual, expected[site, layer])
                if depths[n] is None:
                    close(results[n], plain.unembed(expected["residual", 3][:1]))

    def test_a_layer_describes_the_shapes_of_its_sites(self, shards: Pipeline) -> None:
        probe = Recorder({point for point in shards.points if point[0] not in PAIR_SITES})
        shards.run(new_sequence(), 0, TOKENS[:3], probe)
        for site, layer, values in probe.seen:
            facts = shards.owner(layer).describe(layer)
            assert values.shape == (3, *facts.shape(site))
            assert "router" in facts.unserved

    @pytest.mark.parametrize("site", ["embedding", "keys", "scores", "attention", "heads", "mlp_output"])
    def test_in_a_batch_a_probe_touches_and_fails_only_its_own_segment(
        self, shards: Pipeline, site: Site
    ) -> None:
        def negate(site: Site, layer: int, values: Array, *_: Array) -> Array | None:
            return -values if (site, layer) == ("residual", 1) else None

        twins = [Twin(shards, Plain(shards.folder)).extend(TOKENS[: 3 + n]) for n in range(5)]
        point = (site, 0 if site == "embedding" else 2)
        failing = Recorder({point, ("residual", 3)}, [0], lambda *_: 1 / 0)
        probes = [None, failing, Recorder({("residual", 1)}, edit=negate), None]
        tokens = [TOKENS[50:51], TOKENS[60:67], TOKENS[70:71], TOKENS[80:99]]
        jobs = [(twins[n].sequence, 3 + n, tokens[n], probes[n], False) for n in range(4)]
        results = shards.forward(*jobs, (twins[4].sequence, 6, TOKENS[6:7], None, True))
        assert isinstance(results[1], ZeroDivisionError)
        assert [each[:2] for each in failing.seen] == [point]
        for n, edit in [(0, None), (2, negate), (3, None)]:
            close(results[n], twins[n].plain.extend(tokens[n], edit))
        close(results[4], twins[4].plain.reread(1))
        twins[1].rewind(4)
        for twin in twins:
            twin.extend([5])

    def test_any_residual_can_be_unembedded(self, twin: Twin) -> None:
        probe = Recorder({("residual", 0), ("residual", 3)})
        logits, last = twin.model.run(twin.sequence, 0, TOKENS[:9], probe), twin.model.last
        (_, _, early), (_, _, final) = probe.seen
        close(last.fetch(last.unembed(early)), twin.plain.unembed(early))
        close(last.fetch(last.unembed(final)), logits)
