"""Replies end where the template closes a turn, though no config lists that marker."""

import numpy as np
import pytest

from exo_jupyter.config.chat_messages import conversation_of
from exo_jupyter.conformance.checkpoints import END
from exo_jupyter.protocol.llm.requests import Emitted, Finished, Generate, Text
from exo_jupyter.protocol.llm.sampling_params import Sampling
from exo_jupyter.protocol.messages.step import Sampled
from exo_jupyter.text.generation_config import Defaults
from tests.support.text_worker import Inputs
from tests.text.chat_formats import QUESTION, SAMPLES, TOOLS, template, vocabulary_of, writing

MARKERS = ["<|eot|>", "<|user|>", "<|said|>", "<|wait|>"]
CLOSED = template().replace("[end]", "<|eot|>\n")
CALLING = template(writing("Hermes"))
CALL = SAMPLES["Hermes"].raw
ASKED = conversation_of([QUESTION])


def admitted(source, prompt=ASKED, **options):
    vocabulary = vocabulary_of(source, MARKERS)
    inputs = Inputs(vocabulary, Defaults(frozenset([END]), {}), 4096)
    return vocabulary, inputs, inputs.generate(Generate(prompt, Sampling(0), **options), ())


def shown(output, *arguments, **options):
    """The text and the number of calls that a client gets of a model's output."""
    (vocabulary, inputs, answer), outputs = admitted(*arguments, **options), []
    for token in vocabulary.encode_continuation(output):
        outputs += inputs.advance(answer, Sampled(token, 0.0))
        if isinstance(outputs[-1], Finished):
            break
    emitted = [each for each in outputs if isinstance(each, Emitted)]
    return "".join(each.text for each in emitted), sum(len(each.calls) for each in emitted)


@pytest.mark.parametrize(
    ("source", "closer"),
    [
        (CLOSED, "<|eot|>"),
        (
            template().replace("[end]", "").replace("[{{ message.role }}]", "<|{{ message.role }}|>"),
            "<|user|>",
        ),
        (template().replace("[end]", "<|no_token|>"), "<|no_token|>"),
    ],
    ids=["a token", "the next header", "spelt out"],
)
def test_a_reply_ends_at_the_marker_that_follows_an_answer(source, closer):
    assert shown(f"Four.{closer}more", source) == ("Four.", 0)
    assert shown(f"Four.{closer}more", source, ignore_eos=True) == (f"Four.{closer}more", 0)


def test_a_marker_that_calls_may_follow_does_not_end_the_reply():
    source = CALLING.replace("{{ message.content }}", "{{ message.content }}<|said|>").replace(
        "[end]", "<|eot|>"
    )
    assert shown(f"Wait.<|said|>{CALL}<|eot|>{CALL}", source, conversation_of([QUESTION], TOOLS))[1] == 1


def test_a_turn_with_calls_ends_at_its_own_marker():
    source = CALLING.replace("[end]", "{{ '<|wait|>' if message.tool_calls else '<|eot|>' }}")
    assert shown(f"{CALL}{CALL}<|wait|>more", source, conversation_of([QUESTION], TOOLS)) == ("", 2)


def test_a_raw_prompt_ends_there_only_if_it_is_a_conversation():
    assert shown("Four.<|eot|>more", CLOSED, Text("[user]Hi<|eot|>\n[assistant]")) == ("Four.", 0)
    assert shown("Four.<|eot|>more", CLOSED, Text("Hi")) == ("Four.<|eot|>more", 0)


def test_a_schema_lets_a_number_end_with_the_marker():
    vocabulary, inputs, answer = admitted(CLOSED, schema='{"type": "integer"}')
    inputs.advance(answer, Sampled(ord("4"), 0.0))
    allowed = np.unpackbits(np.frombuffer(answer.allowed, np.uint8), bitorder="little")
    assert allowed[vocabulary.added["<|eot|>"]]
    assert inputs.advance(answer, Sampled(vocabulary.added["<|eot|>"], 0.0))[-1] == Finished("stop")
