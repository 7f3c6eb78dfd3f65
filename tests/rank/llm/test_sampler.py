import mlx.core as mx
import numpy as np
import pytest

from exo_jupyter.protocol.llm.sampling_params import Filters, Sampling
from exo_jupyter.rank.llm.sampler import Sampler, alike, choose_together

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
LOGITS = np.log(PROBABILITIES).astype(np.float32) + 3


def choose(xp, logits, position=0, prompt=(), **settings):
    tokens, _ = Sampler(xp, Sampling(**{"seed": 0} | settings), prompt).sample(xp.array(logits), position)
    return tokens.tolist()[0]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1, "top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 1, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_follow_the_distribution(settings, weights, varied):
    draws = 3000
    counts = np.bincount([choose(np, LOGITS, **settings, **{varied: n}) for n in range(draws)], minlength=5)
    expected = np.array(weights) / np.sum(weights)
    assert np.all(np.abs(counts - draws * expected) <= 4 * np.sqrt(draws * expected * (1 - expected)))


def test_no_part_of_a_large_vocabulary_is_favoured():
    draws = [choose(np, np.zeros(4096, np.float32), position, temperature=1) for position in range(3200)]
    for bins in (np.array(draws) % 32, np.array(draws) // 128):
        chi_square = np.sum((np.bincount(bins, minlength=32) - 100) ** 2 / 100)
        assert chi_square < 61  # the 99.9th percentile at 31 degrees of freedom


def test_a_seed_gives_the_same_tokens_on_both_devices():
    logits = np.random.default_rng(0).normal(0, 2, (40, 1000)).astype(np.float32)
    settings = {"seed": 2**64 - 1, "temperature": 0.9, "top_k": 300, "top_p": 0.9, "min_p": 0.001}
    settings |= {"repetition_penalty": 1.3, "top_logprobs": 3}

    def run(xp):
        sampler = Sampler(xp, Sampling(**settings), prompt=tuple(range(0, 1000, 3)))
        steps = (sampler.sample(xp.array(row), position)[0].tolist() for position, row in enumerate(logits))
        return [(chosen, sorted(others)) for chosen, *others in steps]

    assert run(np) == run(mx)
    assert [chosen for chosen, _ in run(np)] != logits.argmax(axis=1).tolist()


def test_the_penalty_covers_the_prompt_and_the_reply():
    sampler = Sampler(np, Sampling(seed=0, repetition_penalty=10.0), prompt=[1])
    assert [sampler.sample(LOGITS, position)[0][0] for position in range(3)] == [3, 4, 2]


def test_logprobs_are_those_before_temperature_and_penalty():
    sampling = Sampling(seed=0, temperature=0.3, top_k=2, repetition_penalty=2.0, top_logprobs=99)
    tokens, logprobs = Sampler(np, sampling, prompt=[1]).sample(LOGITS, 0)
    assert sorted(tokens[1:]) == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(np.exp(logprobs), PROBABILITIES[tokens], rtol=1e-5)


@pytest.mark.parametrize("xp", [np, mx])
@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_k": 4, "top_p": 0.99, "min_p": 0.3}])
def test_a_mask_limits_the_choice_and_leaves_the_logprobs(xp, settings):
    sampler = Sampler(xp, Sampling(seed=0, top_logprobs=1, **settings))
    samples = [sampler.sample(xp.array(LOGITS), position, bytes([0b00101])) for position in range(40)]
    assert {tokens.tolist()[0] for tokens, _ in samples} == ({0, 2} if settings else {2})
    for tokens, logprobs in samples:
        assert tokens.tolist()[1] == 1
        np.testing.assert_allclose(np.exp(logprobs.tolist()), PROBABILITIES[tokens.tolist()], rtol=1e-5)


@pytest.mark.parametrize("xp", [np, mx])
@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        # The entropy is 1.415, and the tokens' surprises differ from it by 1.58, 0.50, 0.89, 0.03 and 0.19.
        (Filters(typical_p=0.3), {3, 4}),
        (Filters(typical_p=0.5), {1, 3, 4}),
        (Filters(epsilon_cutoff=0.15), {1, 3, 4}),
        (Filters(epsilon_cutoff=0.9), {1}),
        (Filters(eta_cutoff=0.15), {1, 2, 3, 4}),  # the root of 0.15, over e to the entropy, is 0.094
        (Filters(suppressed=(1, 99, -1), epsilon_cutoff=0.15), {2, 3, 4}),
    ],
)
def test_only_the_tokens_that_the_filters_leave_are_sampled(xp, filters, kept):
    sampler = Sampler(xp, Sampling(seed=0, temperature=1), filters=filters)
    assert {sampler.sample(xp.array(LOGITS), position)[0].tolist()[0] for position in range(60)} == kept


def test_a_schema_comes_before_a_ban_and_neither_changes_a_logprob():
    sampler = Sampler(np, Sampling(seed=0), filters=Filters(suppressed=(1, 2)))
    for allowed, token in [(0b00111, 0), (0b00100, 2)]:
        tokens, logprobs = sampler.sample(LOGITS, 0, bytes([allowed]))
        assert (tokens[0], logprobs[0]) == (token, pytest.approx(np.log(PROBABILITIES[token]), abs=1e-5))


@pytest.mark.parametrize(
    ("prompt", "penalty", "size", "chosen"),
    [
        ((5, 6, -1, -1, 7, 5), None, 2, 7),  # only "5 6" has occurred
        ((-1, 6, 5, -1), None, 2, 6),  # two unknown tokens are not the same one
        ((6, 7, 5, -1), 100, 0, 9),  # -1 is not the vocabulary's last token
    ],
)
def test_tokens_that_a_cache_file_left_out_count_for_nothing(prompt, penalty, size, chosen):
    logits = np.array([0, 0, 0, 0, 0, 7, 9, 8, 1, 2], np.float32)
    sampling = Sampling(seed=0, temperature=0, repetition_penalty=penalty)
    sampler = Sampler(np, sampling, prompt, Filters(no_repeat_ngram_size=size))
    assert sampler.sample(logits, len(prompt) - 1)[0].tolist() == [chosen]


@pytest.mark.parametrize(
    ("settings", "filters"),
    [
        ({}, {}),
        ({"temperature": 0.7, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "top_logprobs": 3}, {}),
        ({"temperature": 1, "repetition_penalty": 1.5}, {"no_repeat_ngram_size": 1, "typical_p": 0.8}),
        ({"temperature": 1}, {"epsilon_cutoff": 0.01, "eta_cutoff": 0.02}),
    ],
)
def test_a_batch_on_a_device_chooses_what_each_sequence_would_alone(settings, filters):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(3, 40, 1, 200)) * np.linspace(1, 4, 40)[:, None, None]).astype(np.float32)
    masks = [rng.bytes(25) * (n % 3 == 0) for n in range(40)]
    options = [Sampling(seed=n, **settings | ({"temperature": 2} if n == 5 else {})) for n in range(40)]
    batched, alone = (
        [Sampler(xp, each, [n], Filters(**filters)) for n, each in enumerate(options)] for xp in (mx, np)
    )
    for step, rows in enumerate(logits):
        draws = {n: each.draw(mx.array(rows[n]), step + n, masks[n]) for n, each in enumerate(batched)}
        groups = list(alike(draws))
        assert sorted(map(len, groups)) == [1, 7, 32]
        for group in groups:
            for n, (ids, values) in zip(group, choose_together(mx, list(group.values())), strict=True):
                tokens, logprobs = alone[n].sample(rows[n, 0], step + n, masks[n])
                assert batched[n].newest.tolist() == ids[:1].tolist() == tokens[:1].tolist()
                found = dict(zip(ids.tolist(), values.tolist(), strict=True))
                assert found == pytest.approx(dict(zip(tokens.tolist(), logprobs, strict=True)), abs=1e-5)
