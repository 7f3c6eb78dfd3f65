import os

import pytest

import exo_jupyter as exo

pytestmark = [pytest.mark.ranks_in_threads, pytest.mark.slow]


def test_a_next_turn_runs_only_its_new_tokens():
    with exo.load("HuggingFaceTB/SmolLM2-135M-Instruct", ranks=2) as model:
        chat = model.chat(temperature=0, max_tokens=24)
        first = chat.send("What is the capital of France?")
        known = first.usage.prompt_tokens + len(first.tokens)
        assert chat.cache.text.endswith(f"assistant\n{first.text}")
        second = chat.send("And of Italy?")
        assert first.usage.cached_tokens == 0
        assert (
            known - 1 <= second.usage.cached_tokens <= known + 1
        )  # its last token or end token may have run
        assert chat.regenerate(reuse=False).tokens == second.tokens
        assert chat.replies[-1].usage.cached_tokens == 0


@pytest.mark.skipif(
    not os.environ.get("EXO_JUPYTER_TEST_LARGE"), reason="It fetches 3.4 GB. Set EXO_JUPYTER_TEST_LARGE=1."
)
@pytest.mark.timeout(1800)
def test_a_real_model_on_two_ranks_calls_a_function_and_uses_its_result():
    asked = []

    def stock(item: str) -> int:
        """Count what the warehouse holds.

        Args:
            item: The name of a product.
        """
        asked.append(item)
        return {"bolts": 4817}.get(item, 0)

    with exo.load("HuggingFaceTB/SmolLM2-1.7B-Instruct", ranks=2, context=2048) as model:
        chat = model.chat(tools=[stock], temperature=0, max_tokens=80)
        reply = chat.send("How many bolts are in stock?")
    assert asked == ["bolts"], chat.messages
    assert "4817" in reply.text.replace(",", ""), chat.messages
    assert reply.finish_reason == "stop"
