"""Edits, evictions and branches on a real model, where a wrong result reads as a fact."""

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.chat.chat import branch

pytestmark = [pytest.mark.ranks_in_threads, pytest.mark.slow]

FRANCE = "The capital of France is"


@pytest.fixture(scope="module")
def smol():
    with exo.load("HuggingFaceTB/SmolLM2-135M-Instruct", ranks=2) as model:
        yield model


def predicted(model, cache):
    return model.detokenize([int(cache.logits().argmax())])


def test_a_patch_that_turns_paris_into_tokyo_stays(smol):
    donor = smol.trace("The capital of Japan is", capture="residual", layers=26).residual[26][-1]
    assert predicted(smol, smol.prefill(FRANCE)) == " Paris"
    cache = smol.prefill(FRANCE, edits=[exo.Patch(26, donor, positions=-1)])
    before = cache.logits()
    assert cache.generate(max_tokens=1, edits=[exo.Steer(3, 0 * donor)]).text == " Tokyo"
    cache.extend([7])
    cache.rewind(2)
    np.testing.assert_allclose(cache.logits(), before, atol=1e-3)
    cache.evict([1])
    assert predicted(smol, cache) == " Tokyo"


def test_rewinding_to_an_evicted_paris_predicts_it_again(smol):
    cache, paris = smol.prefill(f"{FRANCE} Paris. The capital of Japan is"), len(smol.tokenize(FRANCE))
    cache.evict([paris])
    cache.rewind_to(paris)
    assert predicted(smol, cache) == " Paris"


def test_a_line_break_that_is_chosen_after_another_stays_a_token_of_its_own(smol):
    question = [{"role": "user", "content": "List three fruits, numbered."}]
    chat, (line_break,) = smol.chat(max_tokens=16), smol.tokenize("\n")
    first = chat.send(question[0]["content"]).tokens
    stem = [*first[: first.index(line_break) + 1], line_break]
    choice = exo.Alternative(line_break, "\n", smol.prefill(question).score(stem)[-1])
    reply = branch(chat, 1, len(stem) - 1, choice).result()
    assert reply.tokens[: len(stem)] == stem
    np.testing.assert_allclose(reply.logprobs, smol.prefill(question).score(reply.tokens), atol=1e-3)
