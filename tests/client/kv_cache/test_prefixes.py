import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import GREEDY, WINDOWED, assert_close, greedy, ids
from tests.support.engines import ENGINES, log_softmax

pytestmark = pytest.mark.ranks_in_threads


def ask(model, folder, prompt, **options):
    """Checks the reply against a cold run of the reference."""
    reply = model.generate(prompt, max_tokens=4, **GREEDY, **options)
    plain = Plain(folder)
    logits = plain.extend(prompt)[-1]
    assert reply.tokens == greedy(plain, 4, logits)
    assert_close(reply.logprobs[0], log_softmax(logits).max())
    assert reply.usage.prompt_tokens == len(prompt)
    return reply


def test_prompts_reuse_what_they_share(model, tiny_folder):
    def cached(prompt, **options):
        return ask(model, tiny_folder, prompt, **options).usage.cached_tokens

    first = ask(model, tiny_folder, ids(100))
    assert first.usage.cached_tokens == 0
    assert cached(ids(100) + first.tokens + [1, 2]) in (103, 104)  # the last token may not have run
    assert cached(ids(100)) == 99
    assert cached(ids(60) + [300] * 9) == 60
    assert cached(ids(100), reuse=False) == 0
    assert [(each.kind, each.tokens[:60]) for each in model.caches()] == [("prefix", ids(60))] * 2
    model.clear_prefixes()
    assert (model.caches(), cached(ids(100))) == ([], 0)


def test_a_steered_or_pruned_request_leaves_no_trace_in_a_plain_one(model, tiny_folder):
    model.generate(ids(50), max_tokens=4, edits=[exo.Ablate(0, site="attention_output")])
    steered = model.prefill(ids(50), edits=[exo.Steer(0, [1.0] * 64)])
    pruned = model.prefill(ids(50))
    pruned.evict([20, 21])
    pruned.generate(max_tokens=2)
    assert ask(model, tiny_folder, ids(50)).usage.cached_tokens == 20
    assert (len(steered), pruned.positions[19:21]) == (50, [19, 22])


def test_a_cancelled_request_gives_back_the_prefix_that_it_took(model, tiny_folder):
    prompt = ids(40) + ask(model, tiny_folder, ids(40)).tokens + [1]
    (before,) = model.caches()
    with model.stream(prompt, max_tokens=100_000, **GREEDY) as stream:
        next(stream)
    stream.result()
    assert [each.tokens for each in model.caches()] == [before.tokens]
    assert ask(model, tiny_folder, prompt).usage.cached_tokens == len(before.tokens)


def test_a_handle_lends_its_tokens_and_stays_as_it_is(model, tiny_folder):
    cache = model.prefill(ids(40))
    assert ask(model, tiny_folder, [*ids(40), 7]).usage.cached_tokens == 40
    plain = Plain(tiny_folder)
    assert_close(cache.extend([9]), plain.extend([*ids(40), 9])[-1])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_sliding_window_is_reused_through_snapshots(engine, tmp_path):
    folder = checkpoints.write_random(tmp_path / "windowed", **WINDOWED)
    with exo.load(folder, engine=engine, ranks=2) as model:

        def cached(prompt):
            return ask(model, folder, prompt).usage.cached_tokens

        first = ask(model, folder, ids(64) + [300] * 10)
        assert cached(ids(64) + [301] * 12) == 64
        assert cached(ids(64) + [300] * 10) == 73
        assert cached(ids(64) + [300] * 10 + first.tokens + [5]) == 77
        assert [cached(ids(30) + [token] * 5) for token in (302, 303)] == [0, 30]

        cache, plain = model.prefill(ids(40)), Plain(folder)
        plain.extend(ids(40))
        assert (cache.layers[0].window, cache.positions_in(0)) == (16, list(range(24, 40)))
        assert_close(cache.keys(2), plain.keys(2))
        assert (cache.key_norms() > 0).sum(axis=-1)[:, 0].tolist() == [16, 40, 16, 40]
        assert cache.attention_received().sum(axis=-1) == pytest.approx(40, abs=1e-3)
        with pytest.raises(exo.RequestError, match="cannot be rewound: layer 0 has a sliding window of 16"):
            cache.rewind(1)
        with pytest.raises(exo.RequestError, match="ZeroDivisionError"):
            cache.extend([1, 2], edits=[exo.Hook(-1, lambda x: 1 / 0)])
        cache.evict([3, 30])  # after it has been rebuilt
        plain.evict([3, 30])
        cache.save(tmp_path / "cache")
        assert model.restore(tmp_path / "cache").generate(max_tokens=20, **GREEDY).tokens == greedy(plain, 20)
