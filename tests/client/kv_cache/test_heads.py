"""Caches whose layers and heads hold different rows, and caches that are written to."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.rank.llm.command_stream import SequenceRun
from tests.support.caches import GREEDY, WINDOWED, assert_close, assert_holds_the_same, greedy, ids
from tests.support.engines import ENGINES, needs_cpu

pytestmark = pytest.mark.ranks_in_threads

FIXTURE = Path(__file__).parents[2] / "fixtures" / "cache-v2-by-head.safetensors"
HEADS = list(np.ndindex(4, 2))


def both(model, folder, count=80):
    """A cache, its reference, and the reference's attention [layers, heads, queries, keys]."""
    plain, maps = Plain(folder), []
    plain.extend(ids(count), lambda site, _, values, __: maps.append(values) if site == "attention" else None)
    return model.prefill(ids(count)), plain, np.stack(maps)


def make_uneven(*caches):
    """As the fixture was made, from 12 tokens."""
    for cache in caches:
        cache.evict([1, 2, 5], layers=[3], heads=[0])
        cache.evict([2, 7, 11], layers=[0, 1])
        cache.evict([4], heads=[1])
        cache.evict([8])
        cache.extend([5, 6])


def keep_only(plain, kept):
    for layer, head in HEADS:
        plain.evict(set(range(plain.length)) - set(kept(layer, head)), [layer], [head])


def test_each_head_keeps_its_own_rows(model, tiny_folder):
    cache, plain, _ = both(model, tiny_folder, 12)
    make_uneven(cache, plain)
    assert_holds_the_same(cache, plain)
    assert (len(cache), cache.positions_in(0)) == (13, [0, 1, 3, 4, 5, 6, 9, 10, 12, 13])
    assert_close(cache.key_norms(), [np.linalg.norm(plain.keys(n), axis=-1) for n in range(4)])
    assert np.isnan(cache.value_norms(3)[0, 0, [1, 2, 5]]).all()
    received = cache.attention_received(3, queries=-1)[0]
    assert not received[:2, [1, 2, 5]].any()
    assert received[2:, [1, 2, 5]].all()
    assert received.sum(axis=-1) == pytest.approx(1, abs=1e-4)
    assert cache.generate(max_tokens=6, **GREEDY).tokens == greedy(plain, 6)

    cache.evict([7], layers=[2, -1])
    assert 7 not in cache.positions  # its last holders have let it go


def test_evicting_from_one_head_frees_its_memory(model):
    cache = model.prefill(ids(1024))
    whole = cache.nbytes
    cache.evict(range(768), heads=0)
    assert cache.nbytes == whole * (1 + 1 / 4) / 2


def test_snapkv_keeps_for_each_head_what_its_last_queries_attend_to(model, tiny_folder):
    cache, plain, maps = both(model, tiny_folder)
    paid = np.pad(
        maps[:, :, 72:, :72].sum(axis=2).reshape(4, 2, 2, 72).mean(axis=2), [(0, 0), (0, 0), (2, 2)]
    )
    pooled, keep = sum(paid[..., shift : shift + 72] for shift in range(5)), [20, 30, 20, 12]
    cache.compress("snapkv", keep=keep, window=8)
    keep_only(
        plain, lambda layer, head: [*np.argsort(-pooled[layer, head])[: keep[layer] - 8], *range(72, 80)]
    )
    for layer, head in HEADS:
        assert cache.positions_in(layer, head) == plain.positions_in(layer, head)
    assert len(cache) > 30
    assert_close(cache.extend([1, 2]), plain.extend([1, 2])[-1])
    cache.compress("snapkv", keep=10)
    cache.compress("key_norm", keep=10)  # which finds nothing left to do
    assert {len(cache.positions_in(*head)) for head in HEADS} == {10}


def test_the_highest_of_ones_own_scores_stay(model, tiny_folder):
    cache, plain, _ = both(model, tiny_folder)
    scores = np.random.default_rng(0).random((4, 2, 80))
    cache.compress(scores, keep=12, sinks=2, recent=1)
    keep_only(plain, lambda *head: [0, 1, *2 + np.argsort(-scores[head][2:79])[:9], 79])
    assert_holds_the_same(cache, plain)

    cache.compress(-cache.key_norms(), keep=5)  # NaN wherever a head lacks a row
    norms = np.stack([np.linalg.norm(plain.keys(layer), axis=-1) for layer in range(4)])
    positions = np.array(plain.positions)
    keep_only(plain, lambda *head: positions[np.argsort(norms[head])[:5]])
    assert_holds_the_same(cache, plain)
    assert_close(cache.logits(), plain.next_logits())


def test_attention_after_scattered_evictions_takes_no_more_steps(model, tiny_folder, monkeypatch):
    cache, plain, _ = both(model, tiny_folder, 200)
    for each in (cache, plain):
        each.evict(range(1, 199, 2))
    tasks, feed, maps = [], SequenceRun.feed, []
    monkeypatch.setattr(SequenceRun, "feed", lambda run, task: tasks.append(task) or feed(run, task))
    received = cache.attention_received(2)[0]
    assert len(tasks) == 4
    plain.reread(200, lambda *at: maps.append(at[2]) if at[:2] == ("attention", 2) else None)
    assert_close(received, maps[0][:, plain.positions][..., plain.positions].sum(axis=1))


def test_later_tokens_read_what_was_written_and_forks_do_not(model, tiny_folder):
    cache, plain, _ = both(model, tiny_folder)
    fork, untouched = cache.fork(), plain.fork()
    for each in (cache, plain):
        each.evict([3, 4], layers=[1], heads=[1])
        each.write(1, keys=each.keys(1) * 2)
        each.write(3, keys=np.zeros((2, 80, 16)), values=each.values(3)[:, ::-1])
    assert_holds_the_same(cache, plain)
    assert_close(cache.logits(), plain.next_logits())
    assert_close(cache.extend([1, 2]), plain.extend([1, 2])[-1])
    assert_close(fork.extend([1, 2]), untouched.extend([1, 2])[-1])
    fork.free()
    assert model.generate([*ids(80), 1, 2, 3], max_tokens=1).usage.cached_tokens == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_windows_and_heads_go_together(engine, tmp_path):
    folder = checkpoints.write_random(tmp_path / "windowed", **WINDOWED)
    with exo.load(folder, engine=engine, ranks=2) as model:
        cache, plain, _ = both(model, folder, 40)
        for each in (cache, plain):
            each.evict([3, 30, 31], layers=[0, 3], heads=[1])
            each.write(0, values=each.values(0) / 2)
        assert_close(cache.keys(0), plain.keys(0))
        assert np.isnan(cache.key_norms(0)[0]).sum(axis=-1).tolist() == [24, 26]
        assert cache.generate(max_tokens=20, **GREEDY).tokens == greedy(plain, 20)
        cache.compress(np.ones((4, 2, 60)), keep=20)
        assert (cache.positions_in(0), cache.positions_in(1)) == (list(range(44, 60)), list(range(40, 60)))


@needs_cpu
@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
def test_such_a_cache_is_saved_restored_and_rebuilt(tiny_folder, tmp_path):
    with exo.load(tiny_folder, engine=["cpu", "mlx"]) as model:
        cache, plain, _ = both(model, tiny_folder, 12)
        make_uneven(cache, plain)
        cache.save(tmp_path / "cache")
        for file in (tmp_path / "cache", FIXTURE):
            restored = model.restore(file)
            assert_holds_the_same(restored, plain)
            assert_close(restored.extend([9]), plain.fork().extend([9])[0])

        for each in (cache, plain):
            each.write(1, values=-each.values(1))
            each.extend([7, 8])
            each.rewind(3)
        fork, budget = cache.fork(), exo.Budget("snapkv", keep=8, every=3)
        fork.generate(max_tokens=12, budget=budget, **GREEDY)
        keys, logits = fork.keys(3), fork.logits()
        os.kill(model.ranks[1].pid, signal.SIGKILL)
        assert_holds_the_same(cache, plain)
        assert_close(cache.logits(), plain.next_logits())
        assert_close(fork.keys(3), keys)
        assert_close(fork.logits(), logits)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cache: cache.evict([1], heads=[2]), "no key-value head 2: layer 0 has 2"),
        (lambda cache: cache.evict([1], layers=[4]), "no layer 4"),
        (lambda cache: cache.evict([1], layers=[]), "layers is empty"),
        (lambda cache: cache.positions_in(0, 2), "no key-value head 2"),
        (lambda cache: cache.compress("snapkv", keep=[4, 4]), "the model has 4 layers"),
        (lambda cache: cache.compress("snapkv", keep=4, window=5), "window must be"),
        (lambda cache: cache.compress("sinks", keep=4, window=2), 'Only the policy "snapkv"'),
        (lambda cache: cache.compress("sinks", keep=[]), "keep must be"),
        (lambda cache: cache.compress(np.ones((4, 4, 10)), keep=4), r"needs \(4, 2, 10\)"),
        (lambda cache: cache.compress(np.full((4, 2, 10), np.nan), keep=4), r"scores\[0, 0, 0\] is NaN"),
        (lambda cache: cache.compress(None, keep=4), "scores must be an array"),
        (lambda cache: cache.write(0), "nothing to write"),
        (lambda cache: cache.write(0, keys=np.ones((2, 9, 16))), r"cache.keys\(0\) has \(2, 10, 16\)"),
        (lambda cache: cache.write(0, values=np.full((2, 10, 16), np.inf)), "NaN or infinity"),
        (lambda cache: cache.write(0, keys="many"), "an array of numbers"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(layout, misuse, message):
    cache = layout.prefill(ids(10))
    keys = cache.keys(0)
    with pytest.raises(exo.RequestError, match=message):
        misuse(cache)
    np.testing.assert_array_equal(cache.keys(0), keys)
