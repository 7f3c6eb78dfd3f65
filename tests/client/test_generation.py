"""Requests to a tiny random model on real ranks, in each kind of layout."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance.checkpoints import START
from tests.support.engines import log_softmax, needs_cpu, stock_logits
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

PROMPT = [START, *b"The quick brown fox jumps over the lazy dog, again and again."]
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(
    scope="module",
    params=[
        "mlx",
        pytest.param("cpu", marks=needs_cpu),
        pytest.param("cpu mlx cpu", marks=needs_cpu),
        pytest.param("mlx mlx", marks=pytest.mark.exhaustive),
    ],
)
def model(request, tiny_folder):
    with exo.load(tiny_folder, engine=request.param.split(), name="generation") as model:
        yield model


def wait_until_idle(model):
    assert model.generate(PROMPT, max_tokens=1, ignore_eos=True).finish_reason == "length"
    model.clear_prefixes()
    eventually(lambda: all(rank.cache_bytes == 0 for rank in model.ranks))


def test_logits_and_scores_equal_stock_mlx_lm(model, tiny_folder):
    prompt = PROMPT * 5  # several chunks
    expected = stock_logits(tiny_folder, prompt)
    logits = model.logits(prompt)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected, atol=1e-3)

    positions = [-1, 3, 200, 3, 0]
    np.testing.assert_allclose(model.logits(prompt, positions=positions), expected[positions], atol=1e-3)
    assert model.logits(prompt, positions=[]).shape == (0, 320)

    scores = log_softmax(expected)[np.arange(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(model.score(np.array(prompt)), scores, atol=1e-3)
    assert model.score([5]).shape == (0,)


def test_greedy_decoding_follows_stock_mlx_lm(model, tiny_folder):
    reply = model.generate(PROMPT, max_tokens=20, ignore_eos=True, top_logprobs=3)
    expected = log_softmax(stock_logits(tiny_folder, PROMPT + reply.tokens))[len(PROMPT) - 1 : -1]

    assert reply.tokens == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(reply.logprobs, expected.max(axis=1), atol=1e-3)
    for alternatives, row in zip(reply.top_logprobs, expected, strict=True):
        assert [each.token for each in alternatives] == np.argsort(-row)[:3].tolist()
    assert (reply.finish_reason, reply.usage) == ("length", exo.Usage(len(PROMPT), 0, 20))
    assert min(reply.stats.prompt_tps, reply.stats.generation_tps, reply.stats.time_to_first_token) > 0


def test_a_reply_can_be_repeated_from_its_seed(model):
    options = {"max_tokens": 12, "ignore_eos": True, "temperature": 1.0}
    first, second = (model.generate(PROMPT, **options) for _ in range(2))
    assert first.tokens != second.tokens
    assert model.generate(PROMPT, seed=first.seed, **options).tokens == first.tokens


def test_concurrent_requests_give_what_they_give_alone(model):
    def ask(n):
        options = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1 + n % 2 / 5, "seed": n}
        return model.generate(
            PROMPT[: 1 + n] * (1 + n % 3), max_tokens=3 + n % 7, ignore_eos=True, **options
        ).tokens

    alone = [ask(n) for n in range(40)]
    with model.stream(PROMPT, **ENDLESS) as background, ThreadPoolExecutor(40) as threads:
        assert list(threads.map(ask, range(40))) == alone
    assert background.result().finish_reason == "cancelled"  # so the others did not wait for its end


def test_chunks_add_up_to_the_reply(model):
    async def read(stream):
        return [chunk async for chunk in stream]

    for collect in (list, lambda stream: asyncio.run(read(stream))):
        stream = model.stream(PROMPT, max_tokens=40, ignore_eos=True, temperature=1.0, seed=3)
        chunks, reply = collect(stream), stream.result()
        assert [token for chunk in chunks for token in chunk.tokens] == reply.tokens
        assert "".join(chunk.text for chunk in chunks) == reply.text == model.detokenize(reply.tokens)


def test_cancelling_keeps_the_text_and_frees_the_cache(model):
    stream = model.stream(PROMPT, **ENDLESS)
    seen = [next(stream) for _ in range(5)]
    eventually(lambda: all(rank.cache_bytes for rank in model.ranks))
    stream.cancel()
    seen += list(stream)

    reply = stream.result()
    assert (reply.finish_reason, reply.text) == ("cancelled", "".join(chunk.text for chunk in seen))
    assert 5 <= len(reply.tokens) < ENDLESS["max_tokens"]
    wait_until_idle(model)


def test_a_long_prompt_can_be_cancelled_while_it_is_read(model):
    stream = model.stream(PROMPT * 3000, max_tokens=1)
    eventually(lambda: model.ranks[-1].cache_bytes)
    stream.cancel()
    assert (stream.result().finish_reason, stream.result().tokens) == ("cancelled", [])
    wait_until_idle(model)


def test_dropping_a_stream_cancels_it(model):
    for _ in model.stream(PROMPT, **ENDLESS):
        eventually(lambda: model.ranks[0].cache_bytes)
        break
    wait_until_idle(model)


@pytest.mark.parametrize("call", ["generate", "score"])
def test_an_interrupt_cancels(model, call):
    def interrupt():
        eventually(lambda: model.ranks[0].cache_bytes)
        os.kill(os.getpid(), signal.SIGINT)

    wait_until_idle(model)
    eventually(lambda: not model.ranks[0].cache_bytes)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        model.generate(PROMPT, **ENDLESS) if call == "generate" else model.score(PROMPT * 3000)
    if call == "generate":
        partial = caught.value.partial
        assert partial.finish_reason == "cancelled"
        assert (
            partial.tokens[:5]
            == model.generate(PROMPT, max_tokens=5, ignore_eos=True).tokens[: len(partial.tokens)]
        )
    wait_until_idle(model)
