"""DeepSeek V3.2's prompts, against mlx-lm's encoder where that is right."""

import json
import re

import pytest
from mlx_lm.chat_templates.deepseek_v32 import apply_chat_template

from exo_jupyter.config.chat_messages import conversation_of
from exo_jupyter.protocol.errors import RequestError
from tests.text.chat_formats import ARGUMENTS, QUESTION, TOOLS, read, round_of, turn_of, vocabulary_of

SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Wet.", "reasoning_content": "It said so."}
ROUND = [*round_of("Oslo", "Rome")[:2], *round_of("Oslo", "Rome")[:1:-1]]


@pytest.fixture(scope="module", params=[None, "a template that is not used"])
def vocabulary(request):
    return vocabulary_of(request.param, model_type="deepseek_v32")


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("history", [[QUESTION], ROUND, [*ROUND, ANSWER, QUESTION], [*ROUND, ANSWER, *ROUND]])
def test_it_differs_from_mlx_lm_only_by_opening_what_it_closes(vocabulary, history, thinking):
    messages = [SYSTEM, *history]
    theirs = apply_chat_template(messages, add_generation_prompt=True, tools=TOOLS, enable_thinking=thinking)
    ours = turn_of(vocabulary, messages, TOOLS, thinking).prompt
    assert ours.replace("<think>\n</think>", "</think>") == theirs
    assert re.fullmatch("(<think></think>)*(<think>)?", "".join(re.findall("</?think>", ours)))


def test_tools_need_no_system_message_and_thinking_is_the_default(vocabulary):
    turn = turn_of(vocabulary, tools=TOOLS)
    assert vocabulary.has_chat_template
    assert turn.prompt.count("Forecasts.") == 1
    assert (turn.prompt.endswith("<｜User｜>Hi<｜Assistant｜><think>"), turn.place) == (True, "reasoning")


def test_a_call_that_was_written_is_read_back(vocabulary):
    arguments = ARGUMENTS | {"text": ' "a"\n</think> '}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}
    prompt = turn_of(vocabulary, [QUESTION, call, QUESTION]).prompt
    written = prompt.partition("<｜Assistant｜><think>")[2].partition("<｜end")[0]
    text, _, (found,) = read(turn_of(vocabulary, tools=TOOLS).reply_format().reader(), written)
    assert (text, json.loads(found.arguments)) == ("", arguments)


def test_messages_that_are_only_read_may_end_with_an_answer(vocabulary):
    text = vocabulary.decode(vocabulary.encode(conversation_of([QUESTION, ANSWER])))
    assert text.endswith("Hi<｜Assistant｜><think>It said so.</think>Wet.<｜end▁of▁sentence｜>")


@pytest.mark.parametrize("last", [ANSWER, {"role": "narrator", "content": "x"}])
def test_what_it_cannot_encode_is_refused(vocabulary, last):
    with pytest.raises(RequestError, match=r"must be from a user|no role 'narrator'"):
        turn_of(vocabulary, [QUESTION, last])
