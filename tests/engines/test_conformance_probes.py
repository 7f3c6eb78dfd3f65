"""What the interface promises of probes, for both engines, against the plain reference."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.engines.conformance import POINTS, TOKENS, Recorder, Twin, close, new_sequence, some_heads
from tests.support.plain import Plain

EDITABLE = [point for point in POINTS if point[0] != "attention" and point[1] in (0, 3)]


def check_captures(probe, run_plain, length, held):
    """`run_plain(edit)` runs the same tokens, after which `held` lists the keys that it used."""
    expected = []
    run_plain(lambda site, layer, values, positions: expected.append((site, layer, values)))
    assert [each[:2] for each in probe.seen] == POINTS
    for (site, _, seen), (_, _, values) in zip(probe.seen, expected, strict=True):
        if site != "attention":
            assert seen.dtype == np.float32
            close(seen, values)
            continue
        weights, positions = seen
        assert (np.diff(positions) > 0).all()
        ours, theirs = np.zeros((2, 4, len(probe.queries), length))
        ours[..., positions], theirs[..., held] = weights, values[:, list(probe.queries)]
        close(ours, theirs)
        assert not ours[theirs == 0].any()


@pytest.mark.parametrize(
    ("start", "count", "queries"),
    [(0, 1, [0]), (0, 45, range(45)), (40, 1, [0]), (40, 37, [2, 3, 30]), (40, 37, [36])],
    ids=str,
)
def test_every_site_is_visited_once_and_in_order(twin, start, count, queries):
    if start:
        twin.extend(TOKENS[:start]).evict([1, 30, 39])
    probe, tokens = Recorder(queries=queries), TOKENS[start : start + count]
    twin.model.run(twin.sequence, start, tokens, probe)
    held = [*twin.plain.positions, *range(start, start + count)]
    check_captures(probe, lambda edit: twin.plain.extend(tokens, edit), start + count, held)
    twin.extend([3])


@pytest.mark.parametrize(("count", "queries"), [(1, [0]), (37, [0, 3, 36])], ids=str)
def test_a_head_gives_no_attention_to_the_rows_that_it_lacks(twin, count, queries):
    twin.extend(TOKENS[:50]).evict(range(50), some_heads(50)).evict([7, 45])
    probe, tokens = Recorder(queries=queries), TOKENS[50 : 50 + count]
    twin.model.run(twin.sequence, 50, tokens, probe)
    held = [*twin.plain.positions, *range(50, 50 + count)]
    check_captures(probe, lambda edit: twin.plain.extend(tokens, edit), 50 + count, held)


@pytest.mark.parametrize("heads", [None, some_heads(4)], ids=["even", "uneven"])
def test_reread_tokens_can_be_probed(twin, attention_kind, heads):
    twin.extend(TOKENS[:50]).evict([2, 35, 36, 49], heads)
    count = 25 if attention_kind == "full" else 1
    probe = Recorder(queries=range(0, count, 3))
    twin.model.run(twin.sequence, 50 - count, TOKENS[50 - count : 50], probe, reread=True)
    held = sorted({*twin.plain.positions, *range(50 - count, 50)})
    check_captures(probe, lambda edit: twin.plain.reread(count, edit), 50, held)


@pytest.mark.parametrize("edit", [None, lambda site, layer, values: values.copy()], ids=["read", "patched"])
def test_capturing_changes_no_bit(shards, edit):
    probed, plain = new_sequence(), new_sequence()
    for start, end in [(0, 33), (33, 34)]:
        logits = shards.run(probed, start, TOKENS[start:end], Recorder(queries=range(end - start), edit=edit))
        assert_array_equal(logits, shards.run(plain, start, TOKENS[start:end]))


@pytest.mark.parametrize("point", EDITABLE, ids=str)
def test_an_edit_reaches_the_logits_and_the_cache(twin, point):
    def edit(site, layer, values, positions=None):
        return np.roll(values, 1, axis=1) / 2 if (site, layer) == point else None

    unedited = twin.plain.fork().extend(TOKENS[:9])
    logits = twin.model.run(twin.sequence, 0, TOKENS[:9], Recorder({point}, edit=edit))
    close(logits, twin.plain.extend(TOKENS[:9], edit))
    assert np.abs(logits - unedited).max() > 0.1
    twin.check_rows().extend([4])


@pytest.mark.parametrize("site", ["embedding", "attention", "heads", "mlp_output"])
def test_in_a_batch_a_probe_touches_and_fails_only_its_own_segment(shards, site):
    def negate(site, layer, values, positions=None):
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


def test_any_residual_can_be_unembedded(twin):
    probe = Recorder({("residual", 0), ("residual", 3)})
    logits, last = twin.model.run(twin.sequence, 0, TOKENS[:9], probe), twin.model.last
    (_, _, early), (_, _, final) = probe.seen
    close(last.fetch(last.unembed(early)), twin.plain.unembed(early))
    close(last.fetch(last.unembed(final)), logits)
