import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.rank.llm.scheduling.speculative import NgramDrafter
from tests.support.caches import GREEDY, assert_close, greedy, ids
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

ENDLESS = {"max_tokens": 100_000, **GREEDY}


@pytest.fixture
def pair(model, tiny_folder):
    """A cache of 80 tokens, its reference, and the reference's attention [layers, heads, queries, keys]."""
    plain, maps = Plain(tiny_folder), []
    plain.extend(ids(80), lambda site, _, values, __: maps.append(values) if site == "attention" else None)
    return model.prefill(ids(80)), plain, np.stack(maps)


def test_summaries_equal_those_of_the_reference(model, pair):
    cache, plain, maps = pair
    assert_close(cache.key_norms(), [np.linalg.norm(plain.keys(n), axis=-1) for n in range(4)])
    assert_close(cache.value_norms([-1, 0]), [np.linalg.norm(plain.values(n), axis=-1) for n in (3, 0)])
    assert_close(cache.attention_received(), maps.sum(axis=2))
    assert_close(cache.attention_received(2, queries=[5, -1]), maps[[2]][:, :, [5, -1]].sum(axis=2))
    assert len(cache.rank_bytes) == len(model.ranks)
    assert cache.nbytes == sum(cache.rank_bytes) >= 4 * 2 * plain.keys(0).size * 4
    assert_close(cache.extend([7]), plain.extend([7])[0])  # looking has changed nothing


@pytest.mark.parametrize("policy", ["recent", "sinks", "key_norm", "attention"])
def test_compress_keeps_the_rows_that_its_policy_names(pair, policy):
    cache, plain, maps = pair
    norms = np.mean([np.linalg.norm(plain.keys(n), axis=-1) for n in range(4)], axis=(0, 1))
    kept = {
        "recent": range(60, 80),
        "sinks": [*range(4), *range(64, 80)],
        "key_norm": [*np.argsort(norms[:70])[:10], *range(70, 80)],
        "attention": [*np.argsort(-maps.sum(axis=2).mean(axis=(0, 1))[:70])[:10], *range(70, 80)],
    }[policy]
    cache.compress(policy, keep=20)
    assert cache.positions == sorted(kept)
    plain.evict(set(range(80)) - set(kept))
    assert_close(cache.extend([1, 2]), plain.extend([1, 2])[-1])
    assert cache.attention_received().sum(axis=-1) == pytest.approx(np.full((4, 4), 22), abs=1e-3)
    cache.compress(policy, keep=1000)
    assert (len(cache), cache.next_position) == (22, 82)


def test_memory_is_released(model):
    cache = model.prefill(ids(2000))
    before = cache.rank_bytes
    cache.compress("sinks", keep=100)
    assert all(0 < now < then / 6 for now, then in zip(cache.rank_bytes, before, strict=True))
    eventually(lambda: [rank.cache_bytes for rank in model.ranks] == cache.rank_bytes)
    fork = cache.fork()
    assert [(each.kind, each.tokens) for each in model.caches()] == [("handle", cache.tokens)] * 2
    cache.free()
    del fork
    gc.collect()
    assert model.caches() == []
    eventually(lambda: not any(rank.cache_bytes for rank in model.ranks))
    cache.free()
    assert "freed" in repr(cache)
    with pytest.raises(exo.RequestError, match="has been freed") as caught:
        cache.extend([1])
    assert caught.value.code == "cache_freed"


def test_text_is_appended_without_a_start_token(model):
    cache = model.prefill("Hello")
    cache.extend(" there")
    assert cache.tokens == model.tokenize("Hello there")
    assert cache.text == "".join(cache.pieces) == "<s>Hello there"


def test_generating_from_a_cache_equals_generating_from_its_prompt(model):
    options = {"max_tokens": 30, "temperature": 1.0, "seed": 5, "repetition_penalty": 1.3, "ignore_eos": True}
    expected = model.generate(ids(20), **options)
    cache = model.prefill(ids(20))
    reply = cache.generate(**options)
    assert (reply.tokens, reply.text, reply.finish_reason) == (expected.tokens, expected.text, "length")
    assert_close(reply.logprobs, expected.logprobs)
    assert (cache.tokens, reply.usage.cached_tokens) == (ids(20) + reply.tokens, 20)
    assert model.prefill(ids(20)).stream(**options).result().tokens == reply.tokens  # the stream keeps it


def test_a_reply_that_is_cancelled_or_stopped_stays_in_the_cache(pair):
    cache, plain, _ = pair
    stream = cache.stream(**ENDLESS)
    for _ in range(5):
        next(stream)
    assert cache.key_norms().shape[-1] >= 84  # it can be read meanwhile
    stream.cancel()
    reply = stream.result()
    assert (reply.finish_reason, cache.tokens) == ("cancelled", ids(80) + reply.tokens)
    assert_close(cache.logits(), plain.extend(reply.tokens)[-1])

    coming = greedy(plain.fork(), 40)
    stop = next(chr(token) for token in coming[2:] if 32 < token < 127)
    reply = cache.generate(stop=stop, **ENDLESS)
    assert (reply.finish_reason, reply.tokens[-1]) == ("stop", ord(stop))
    assert_close(cache.extend([9]), plain.extend([*reply.tokens, 9])[-1])


def test_a_cache_whose_reply_is_paused_can_be_read_but_says_why_not_changed(pair):
    cache, plain, _ = pair
    with cache.stream(**ENDLESS) as stream:
        stream.pause()
        assert_close(cache.keys(3)[:, :80], plain.keys(3))
        for call in (cache.fork, cache.logits, cache.attention_received, lambda: cache.evict([1])):
            with pytest.raises(exo.RequestError, match="A paused reply is being added"):
                call()
    assert cache.fork().tokens == ids(80) + stream.result().tokens


def test_a_held_cache_speculates_and_still_ends_with_its_reply(model, tiny_folder, monkeypatch):
    plain = Plain(tiny_folder)
    coming = greedy(plain, 30, plain.extend(ids(20))[-1])
    guesses = []

    def guess(drafter, cost, most, assumed):
        guesses.append(coming[drafter._count + len(assumed) - 20 :][: min(most, 6)])
        return [*guesses[-1][:-1], 0][:most]

    monkeypatch.setattr(NgramDrafter, "draft", guess)
    end = next(at for at in range(8, 25) if 32 < coming[at] < 127 and coming.index(coming[at]) == at) + 1
    for options, count in [({"max_tokens": 25}, 25), ({"stop": chr(coming[end - 1])}, end)]:
        cache, plain = model.prefill(ids(20)), Plain(tiny_folder)
        assert cache.generate(**options, **GREEDY).tokens == coming[:count] == cache.tokens[20:]
        assert_close(cache.logits(), plain.extend(ids(20) + coming[:count])[-1])
        assert_close(cache.keys(3), plain.keys(3))
    assert guesses


def test_freeing_cancels_what_runs_on_it(model):
    cache = model.prefill(ids(5))
    stream = cache.stream(**ENDLESS)
    next(stream)
    cache.free()
    assert (stream.result().finish_reason, model.caches()) == ("cancelled", [])


def test_threads_take_turns(pair):
    cache, plain, _ = pair
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda token: cache.extend([token] * 20), range(8)))
    added = cache.tokens[80:]
    assert sorted(added[::20]) == list(range(8))
    assert added == np.repeat(added[::20], 20).tolist()
    assert_close(cache.logits(), plain.extend(added)[-1])


def test_a_change_that_fails_half_way_is_undone(pair):
    cache, plain, _ = pair

    def fail_late(x, positions):
        assert positions[-1] < 83
        return x

    for layer in (0, -1):
        with pytest.raises(exo.RequestError, match="AssertionError"):
            cache.extend(ids(600), edits=[exo.Hook(layer, fail_late)])
        with pytest.raises(exo.RequestError, match="AssertionError"):
            cache.generate(edits=[exo.Hook(layer, fail_late)], **ENDLESS)
    assert cache.tokens == ids(80)
    assert_close(cache.extend([3]), plain.extend([3])[0])


def test_edits_reach_a_reply_from_its_first_token(pair):
    cache, plain, _ = pair
    vector = np.random.default_rng(0).normal(0, 3, 64)
    expected = greedy(plain, 6, edit=lambda *at: at[2] + vector if at[:2] == ("residual", 1) else None)
    assert expected[0] != cache.logits().argmax()
    assert cache.generate(max_tokens=6, edits=[exo.Steer(1, vector)], **GREEDY).tokens == expected
    assert_close(cache.keys(3), plain.keys(3))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cache: cache.keys(4), "no layer 4: the model has 4"),
        (lambda cache: cache.keys("1"), "layer must be a whole number"),
        (lambda cache: cache.key_norms([]), "layers is empty"),
        (lambda cache: cache.rewind(10), "holds 9 tokens, so it cannot drop 10"),
        (lambda cache: cache.rewind_to(11), "only reached position 10"),
        (lambda cache: cache.rewind(-1), "n must be a whole number"),
        (lambda cache: cache.evict([10]), "no row at position 10: it ends at 9"),
        (lambda cache: cache.evict([2, 3]), "no row at position 3: it was evicted"),
        (lambda cache: cache.evict(cache.positions), "every row"),
        (lambda cache: cache.evict(None), "positions must be"),
        (lambda cache: cache.extend([]), "nothing to add"),
        (lambda cache: cache.extend([320]), "outside the model's vocabulary"),
        (lambda cache: cache.extend([1] * 200_000), "would pass the context of"),
        (lambda cache: cache.extend([1], edits=[exo.Ablate(0, positions=2)]), "would never be run"),
        (lambda cache: cache.compress("best", keep=4), "policy must be one of"),
        (lambda cache: cache.compress("sinks", keep=4, sinks=5), "sinks must be"),
        (lambda cache: cache.generate(thinking=False), "a cache only continues its tokens"),
        (lambda cache: cache.generate(max_token=3), "Did you mean 'max_tokens'"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(layout, misuse, message):
    cache = layout.prefill(ids(10))
    cache.evict({3})
    with pytest.raises(exo.RequestError, match=message):
        misuse(cache)
    assert cache.positions == [0, 1, 2, 4, 5, 6, 7, 8, 9]


def test_a_handle_cannot_be_copied_by_accident(model):
    with pytest.raises(TypeError, match="fork"):
        copy.copy(model.prefill("Hi"))
