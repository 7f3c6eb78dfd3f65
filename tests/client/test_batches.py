"""Many prompts at once, and several tokens in a step."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.batch import Batch
from exo_jupyter.client.facade import inner
from exo_jupyter.cluster.deployment import quotas
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import GREEDY, WINDOWED, ids
from tests.support.engines import log_softmax, needs_cpu
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

OPTIONS = {"max_tokens": 6, "temperature": 1.0, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, ranks=2, name="batches") as model:
        yield model


def test_map_gives_each_prompt_the_answer_that_it_gets_alone(model):
    prompts = [ids(100) + ids(1 + n % 7, n) + [n] for n in range(100)]
    replies = model.map(iter(prompts), **OPTIONS)
    alone = [model.generate(prompt, reuse=False, **OPTIONS) for prompt in prompts]
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in alone]
    assert [reply.usage.cached_tokens >= 100 for reply in replies] == [False] + [True] * 99
    assert model.map([]) == []


@pytest.mark.parametrize("seeds", [[5, 6, 7], range(5, 8), np.arange(5, 8)])
def test_map_takes_a_seed_for_each_prompt(model, seeds):
    replies = model.map([[1, 2]] * 3, **OPTIONS | {"seed": seeds})
    alone = [model.generate([1, 2], **OPTIONS | {"seed": seed}) for seed in (5, 6, 7)]
    assert [(each.seed, each.tokens) for each in replies] == [(each.seed, each.tokens) for each in alone]
    with pytest.raises(exo.RequestError, match="seed has a value for each of 3 prompts, but prompts has 2"):
        model.map([[1, 2]] * 2, seed=seeds)


def test_map_submits_fewer_at_once_when_the_queue_is_full(model, monkeypatch):
    monkeypatch.setattr(quotas, "MAX_REQUESTS", 2)
    prompts = [[n] for n in range(6)]
    alone = [model.generate(prompt, **OPTIONS).tokens for prompt in prompts]
    assert [reply.tokens for reply in model.map(prompts, **OPTIONS)] == alone


def test_a_prompt_that_waits_for_a_cancelled_one_reads_the_text_itself(model):
    first, second = (model.stream([*ids(3000, 5), n], **OPTIONS) for n in (1, 2))
    first.cancel()
    assert second.result().tokens == model.generate([*ids(3000, 5), 2], reuse=False, **OPTIONS).tokens


def test_an_interrupted_map_keeps_what_was_finished(model, monkeypatch):
    def interrupt(batch, tokens):
        raise KeyboardInterrupt

    monkeypatch.setattr(Batch, "count", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        model.map([[n] for n in range(300)], **OPTIONS)
    partial = caught.value.partial
    assert (len(partial), partial[-1]) == (300, None)
    ((number, reply),) = [pair for pair in enumerate(partial) if pair[1]]
    assert reply.tokens == model.generate([number], **OPTIONS).tokens
    eventually(lambda: inner(model).info().requests == 0)


def test_map_names_the_prompt_that_it_cannot_answer(model):
    with pytest.raises(exo.RequestError, match=r"prompts\[2\] is refused"):
        model.map(["a", "b", None])
    with pytest.raises(exo.RequestError, match="For one, use generate"):
        model.map("Hello")
    with pytest.raises(exo.RequestError, match=r"(?s)no layer 9.*prompts\[100\]") as caught:
        model.map([[1]] * 101, edits=[[]] * 100 + [[exo.Ablate(9)]], **OPTIONS)
    assert caught.value.partial[0].finish_reason == "length"


def test_requests_at_the_same_instant_get_the_answers_that_they_get_alone(model):
    prompts = [ids(20, seed) for seed in range(2)]
    alone = [model.generate(prompt, **OPTIONS).tokens for prompt in prompts]
    with ThreadPoolExecutor(2) as threads:
        for _ in range(50):
            assert [
                reply.tokens for reply in threads.map(lambda p: model.generate(p, **OPTIONS), prompts)
            ] == alone


@pytest.mark.parametrize(
    ("engines", "strategy"),
    [
        pytest.param("mlx", "pipeline", marks=pytest.mark.exhaustive),
        pytest.param("cpu mlx", "pipeline", marks=[needs_cpu, pytest.mark.slow]),
        pytest.param("cpu cpu", "tensor", marks=[needs_cpu, pytest.mark.exhaustive]),
    ],
)
def test_speculation_changes_only_the_number_of_steps(engines, strategy, tmp_path):
    """Its layers add little, so it repeats itself, with slips. The window fills half-way."""
    config, weights = checkpoints.llama(**WINDOWED | {"sliding_window": 150})
    for name in weights:
        weights[name] *= 0.003 if "o_proj" in name or "down_proj" in name else 1
    folder = checkpoints.write(tmp_path / "repetitive", config, weights)
    nudges = np.random.default_rng(0).normal(0, 0.001, (310, 64))  # another at each position

    def edit(site, layer, x, positions):
        return x + nudges[positions] if (site, layer) == ("residual", 1) else None

    plain, logits = Plain(folder), []
    for _ in range(300):
        logits.append(plain.extend([logits[-1].argmax()] if logits else ids(10), edit)[-1])
    with exo.load(folder, engine=engines.split(), strategy=strategy) as model:
        steer = exo.Steer(1, nudges[:-1], positions=range(309))
        reply = model.generate(ids(10), max_tokens=300, edits=[steer], **GREEDY)
        assert reply.tokens == np.argmax(logits, axis=-1).tolist()
        np.testing.assert_allclose(reply.logprobs, log_softmax(logits).max(axis=-1), atol=1e-4)
        # It leaves no cache, so a heartbeat with none is from after the reply.
        eventually(lambda: (rank := inner(model).info().ranks[0]).steps > 150 and not rank.cache_bytes)
        assert inner(model).info().ranks[0].steps < 295
        for temperature, penalty in itertools.product((0, 0.3), (1, 1.05)):
            options = {
                "temperature": temperature,
                "repetition_penalty": penalty,
                "top_logprobs": 2,
                "seed": 1,
            }
            fast, slow = (
                model.generate(ids(10), max_tokens=100, speculate=each, ignore_eos=True, **options)
                for each in (True, False)
            )
            assert (fast.tokens, fast.text) == (slow.tokens, slow.text)
            np.testing.assert_allclose(fast.logprobs, slow.logprobs, atol=1e-4)
