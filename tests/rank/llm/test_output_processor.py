"""A reply that is taken up by new ranks, after any of its tokens."""

import json

import pytest
from msgspec.structs import replace

from exo_jupyter.config.chat_messages import conversation_of
from exo_jupyter.conformance.checkpoints import END
from exo_jupyter.protocol.llm.requests import Emitted, Finished, Generate
from exo_jupyter.protocol.llm.sampling_params import Sampling
from exo_jupyter.protocol.messages.step import Sampled
from exo_jupyter.text.generation_config import Defaults
from tests.support.text_worker import Inputs
from tests.text.chat_formats import QUESTION, SAMPLES, TOOLS, template, vocabulary_of, writing

CALL = SAMPLES["Hermes"].raw
THOUGHT = "<think>\nÉh\n</think>\n\n"


@pytest.fixture(scope="module")
def inputs():
    vocabulary = vocabulary_of(template(writing("Hermes"), opening="{# <think> #}"))
    return Inputs(vocabulary, Defaults(frozenset([END]), {}), 4096)


def run(inputs, work, tokens, resumed):
    """For each further token: the tokens that were allowed, and the outputs without their timing."""
    answer, steps = inputs.generate(work, tokens[:resumed]), []
    for token in tokens[resumed:]:
        allowed, outputs = answer.allowed, inputs.advance(answer, Sampled(token, 0.0))
        steps.append((allowed, [replace(o, seconds=0) if isinstance(o, Emitted) else o for o in outputs]))
    return steps


@pytest.mark.parametrize(
    ("output", "schema", "reason", "calls"),
    [
        (f"{THOUGHT}Oh €<\n{CALL}\n{CALL}ST", "", "tool_calls", 2),
        (f'{THOUGHT}["€", 1]', json.dumps({"type": "array"}), "stop", 0),
        (THOUGHT + CALL, json.dumps({"type": "array"}), "tool_calls", 1),
    ],
    ids=["free", "schema", "call in spite of a schema"],
)
def test_nothing_is_lost_or_doubled_and_the_ids_are_the_same(inputs, output, schema, reason, calls):
    work = Generate(
        conversation_of([QUESTION], TOOLS), Sampling(7), stop=() if schema else ("STOP",), schema=schema
    )
    tokens = [*output.encode(), *([END] if calls else [])]
    whole = run(inputs, work, tokens, 0)
    *emitted, ending = [each for _, outputs in whole for each in outputs]
    assert (ending, "".join(each.reasoning for each in emitted)) == (Finished(reason), "Éh")
    assert len({call.id for each in emitted for call in each.calls}) == calls
    for resumed in range(1, len(tokens)):
        assert run(inputs, work, tokens, resumed) == whole[resumed:]


def test_a_held_line_break_that_turns_out_to_be_a_stop_string_is_withdrawn(inputs):
    work = Generate(conversation_of([QUESTION], TOOLS), Sampling(7), max_tokens=2, stop=("\n",))
    *emitted, ending = [each for _, outputs in run(inputs, work, list(b"a\n"), 0) for each in outputs]
    assert ("".join(each.text for each in emitted), emitted[-1].held, ending) == ("a", "", Finished("stop"))
