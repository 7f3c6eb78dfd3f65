"""What requests and caches do when memory is short: they share it, take turns at it, or are refused."""

import gc
import tempfile
import tracemalloc

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import GREEDY, WINDOWED, assert_close, cramped, ids
from tests.support.delays import started_together
from tests.support.engines import needs_cpu
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

SEEDED = {"temperature": 1.0, "ignore_eos": True, "repetition_penalty": 1.2}


@needs_cpu
def test_caches_keep_within_the_memory_budget(tiny_folder):
    with cramped(tiny_folder, 1024, spare=10_000) as model:
        for seed in range(20):
            model.generate(ids(20, seed), max_tokens=1)
        assert [each.tokens for each in model.caches()] == [ids(20, seed) for seed in range(11, 20)]

        held = [model.prefill(ids(250, seed)) for seed in range(2)]
        reply = model.generate(ids(200, 9), **GREEDY)
        assert (reply.finish_reason, len(reply.tokens)) == ("length", 313)  # as far as memory goes
        for refused in (lambda: model.prefill(ids(600, 8)), lambda: model.generate([1] * 50, max_tokens=550)):
            with pytest.raises(
                exo.RequestError, match=r"cache of 600 tokens.* room for 512\. Free or compress"
            ):
                refused()
        held.clear()
        assert len(model.prefill(ids(600))) == 600


@needs_cpu
def test_forks_share_their_rows_until_they_change_them(tiny_folder):
    with cramped(tiny_folder, 2048) as model:
        cache = model.prefill(ids(1000))
        forks = [cache.fork() for _ in range(24)]
        for stream in [fork.stream(max_tokens=16, seed=seed, **SEEDED) for seed, fork in enumerate(forks)]:
            assert len(stream.result().tokens) == 16
        eventually(lambda: cache.nbytes < model.ranks[0].cache_bytes < 2 * cache.nbytes)
        with pytest.raises(exo.RequestError, match="Free its forks"):
            forks[0].evict([1])  # all its later rows would have to be its own
        forks[0].compress("recent", keep=100)
        plain = Plain(tiny_folder)
        assert_close(forks[1].extend([7]), plain.extend(forks[1].tokens)[-1])


@needs_cpu
def test_32_requests_without_max_tokens_all_start_where_one_context_fits(tiny_folder):
    with cramped(tiny_folder, 4096) as model:
        streams = [model.stream(ids(8, seed), **GREEDY) for seed in range(32)]
        for stream in streams:
            next(stream)
        for stream in streams:
            stream.cancel()
        assert {stream.result().finish_reason for stream in streams} == {"cancelled"}


@needs_cpu
def test_requests_that_have_not_run_yet_can_give_way(tiny_folder):
    with cramped(tiny_folder, 1024) as model:
        streams = [model.stream(ids(60, seed), max_tokens=20, **GREEDY) for seed in range(16)]
        model.score(ids(1000))
        assert [len(stream.result().tokens) for stream in streams] == [20] * 16


@needs_cpu
def test_edits_that_are_rewound_leave_nothing_with_the_manager_or_the_rank(tiny_folder):
    patches = [exo.Patch(number % 4, np.ones((64, 64))) for number in range(64)]  # 1 MB
    with exo.load(tiny_folder) as model:
        cache = model.prefill(ids(5))
        tracemalloc.start()  # both are threads of this process
        try:
            for _ in range(20):
                cache.extend(ids(64), edits=patches)
                cache.rewind(64)
            assert len(cache) == 5
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 5e6
        finally:
            tracemalloc.stop()


def noisy(x):
    return x + np.random.normal(0, 0.3, x.shape) + x.mean(axis=0)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        pytest.param({}, {"engine": "cpu"}, marks=needs_cpu),
        pytest.param(WINDOWED, {"engine": "cpu", "ranks": 2, "cache_bits": 8}, marks=needs_cpu),
        pytest.param(
            {}, {"engine": "cpu", "ranks": 2, "strategy": "tensor"}, marks=[needs_cpu, pytest.mark.exhaustive]
        ),
        pytest.param({}, {"engine": "mlx"}, marks=pytest.mark.slow),
    ],
    ids=["cpu", "pipeline", "tensor", "mlx"],
)
def test_replies_under_heavy_preemption_equal_undisturbed_ones(settings, options, tmp_path):
    folder = checkpoints.write_random(tmp_path / "tiny", **settings)
    # mlx takes memory 256 rows at a time, so its replies begin just short of that.
    context, length, new, count = (512, 250, 20, 3) if options["engine"] == "mlx" else (192, 50, 50, 5)
    budget = exo.Budget("key_norm", keep=70)
    extras = [{}, {"edits": [exo.Hook(1, noisy)]}, {}, {"budget": budget}, {}][:count]
    requests = [
        (ids(40) + ids(length - 40, seed), {"max_tokens": new, "seed": seed} | SEEDED | extra)
        for seed, extra in enumerate(extras)
    ]
    with cramped(folder, context, spare=2000, **options) as model:
        expected = [model.generate(prompt, reuse=False, **each) for prompt, each in requests]
        replies = [stream.result() for stream in started_together(model, requests)]
        assert sum(reply.stats.preemptions for reply in replies) > 0
        for reply, alone in zip(replies, expected, strict=True):
            assert (reply.tokens, alone.stats.preemptions) == (alone.tokens, 0)
            np.testing.assert_allclose(reply.logprobs, alone.logprobs, atol=1e-4 * (count == 3), rtol=0)
        model.clear_prefixes()
        eventually(lambda: not any(rank.cache_bytes for rank in model.ranks))


def preempted(model, **options):
    """A reply that is paused, pushed out by a request that needs all the memory, and resumed."""
    with model.stream(ids(30), **options) as stream:
        next(stream)
        stream.pause()
        model.score(ids(model.context, 1))
        stream.resume()
        for _ in range(20):
            next(stream)
        while not any(getattr(item, "preemptions", 0) for item in stream._inner.inbox.items):
            next(stream)
    return stream.result()


def test_at_16_bits_a_resumed_cache_is_the_same_to_the_bit(tiny_folder):
    options = {"seed": 3, "speculate": False, "reuse": False, "top_logprobs": 5} | SEEDED
    with cramped(tiny_folder, 512, engine="mlx", dtype="bfloat16") as model:
        reply = preempted(model, **options)
        alone = model.generate(ids(30), max_tokens=len(reply.tokens), **options)
        assert (reply.stats.preemptions, reply.top_logprobs) == (1, alone.top_logprobs)


@needs_cpu
def test_a_request_that_cannot_be_set_aside_fails_alone(tiny_folder, monkeypatch):
    def full(**_):
        raise OSError(28, "No space left on device")

    with cramped(tiny_folder, 4096) as model:
        monkeypatch.setattr(tempfile, "TemporaryFile", full)
        with pytest.raises(exo.RequestError, match=r"could not be set aside .*No space left"):
            preempted(model, **GREEDY)
        assert len(model.generate(ids(5), max_tokens=3, **GREEDY).tokens) == 3
        model.clear_prefixes()
        eventually(lambda: not model.ranks[0].cache_bytes)


@needs_cpu
def test_a_short_request_does_not_wait_behind_120_long_ones(tiny_folder):
    with exo.load(tiny_folder) as model:
        streams = [model.stream(ids(20, seed), **GREEDY) for seed in range(120)]
        assert len(model.generate(ids(5), max_tokens=2, **GREEDY).tokens) == 2
        for stream in streams:
            stream.cancel()
        assert {stream.result().finish_reason for stream in streams} == {"cancelled"}
