"""Adapters as models on the OpenAI routes, and as flags of the magics."""

import numpy as np
import openai
import pytest

from exo_jupyter.conformance.plain import Plain
from tests.notebook.cells import shown_error, succeed
from tests.support import loras

PROMPT = list(range(40, 60))

pytestmark = [pytest.mark.slow, pytest.mark.ranks_in_threads, pytest.mark.filterwarnings("ignore:deprecated")]


@pytest.fixture(scope="module")
def logprobs(server, tiny_folder):
    """Loads two models, which both have a "twin". Gives the likeliest token's logprob by adapter's seed."""
    one, two = (
        str(loras.write_peft(server.root / name, tiny_folder, n)) for n, name in [(1, "one"), (2, "two")]
    )
    for body in (
        {"source": str(tiny_folder), "adapters": {"pirate": one, "twin": two}},
        {"source": two, "adapters": {"twin": one}},
    ):
        server.request("POST", "exo/api/models", json=body).raise_for_status()
    folders = [tiny_folder, *(loras.merged(server.root / f"merged {n}", tiny_folder, n) for n in (1, 2))]
    logits = [Plain(folder).extend(PROMPT)[-1] for folder in folders]
    return [pytest.approx(each.max() - np.log(np.exp(each).sum()), abs=1e-3) for each in logits]


def test_adapters_are_listed_and_chosen_as_models(client, logprobs):
    seeds = {"tiny": 0, "pirate": 1, "tiny:twin": 2, "two": 2, "two:twin": 1, "two:base": 0}
    assert [each.id for each in client.models.list()] == list(seeds)
    assert client.models.retrieve("pirate").parent == "tiny"
    for name, seed in (seeds | {"tiny:pirate": 1}).items():
        answer = client.completions.create(model=name, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0)
        assert (answer.model, answer.choices[0].logprobs.token_logprobs) == (name, [logprobs[seed]])


def test_an_echo_has_the_logprobs_of_its_adapter(logprobs, server, tiny_folder):
    for name, folder in [("tiny", tiny_folder), ("pirate", server.root / "merged 1")]:
        logits = Plain(folder).extend(PROMPT[:-1])
        expected = logits[range(len(logits)), PROMPT[1:]] - np.log(np.exp(logits).sum(1))
        body = {"model": name, "prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
        (choice,) = server.request("POST", "exo/v1/completions", json=body).json()["choices"]
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], expected, atol=1e-3)


def test_a_name_that_two_models_have_is_refused_with_the_full_ones(client, logprobs):
    with pytest.raises(openai.NotFoundError, match=r"tiny:twin.*two:twin"):
        client.completions.create(model="twin", prompt=PROMPT)


@pytest.mark.exhaustive
def test_a_cell_chooses_its_adapter(server, logprobs, tiny_folder):
    with server.kernel() as kernel:
        succeed(kernel, "%load_ext exo_jupyter\n%exo load two --adapters twin=one")
        for flag, seed in [("", 2), ("--adapter twin", 1), ("--no-adapter", 0)]:
            succeed(kernel, f"%%exo --raw --to reply --max-tokens 1 --temperature 0 {flag}\nHi")
            folder = server.root / f"merged {seed}" if seed else tiny_folder
            assert kernel.value("reply.tokens") == [Plain(folder).extend([256, *b"Hi"])[-1].argmax()]
        assert "contradict" in shown_error(kernel.run("%%exo --adapter twin --no-adapter\nHi"))
