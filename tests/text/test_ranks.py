"""Conversations through real ranks, on models that say what they are told to."""

import json
import os
import signal

import jsonschema
import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.conformance.checkpoints import write_scripted, write_tokenizer
from tests.engines.mlx.architectures import write_checkpoint
from tests.support.engines import log_softmax
from tests.text.chat_formats import QUESTION, TOOLS, round_of, template
from tests.text.test_structured_output import SCHEMA

pytestmark = pytest.mark.ranks_in_threads

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
SCRIPTS = {
    "1": ["less ", "than <"],
    "2": [CALL],
    "3": [CALL[:5], CALL[5:30], CALL[30:-3], CALL[-3:]],
    "4": ['<tool_call>{"name": weather}', "</tool_call>"],
    ">": ["a</th", "ink>b"],
    "5": ["<think>Hm", "m.</think>", CALL[:40], CALL[40:], "\nOne moment."],
    "6": [CALL[:-17]],
    "7": [CALL[:11], CALL[11:]],
}
# It drops tools, and ends with the last message, which is thereby the script's cue.
TEMPLATE = template(lists_tools=False, opening="{# <think> #}{{ messages[-1].content }}")


def ask(cue):
    return [{"role": "user", "content": cue}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("conversations") / "scripted", SCRIPTS, context=200_000)
    pieces = [piece for script in SCRIPTS.values() for piece in script if isinstance(piece, str)]
    write_tokenizer(folder, pieces, TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with exo.load(folder, ranks=2) as model:
        yield model


def test_a_possible_tag_is_released_before_the_one_ending(model):
    stream = model.stream(ask("1"), tools=TOOLS)
    assert [chunk.text for chunk in stream] == ["less ", "than ", "<"]
    assert (stream.result().text, stream.result().finish_reason) == ("less than <", "stop")


@pytest.mark.parametrize(
    ("cue", "limit", "reason"), [("2", None, "tool_calls"), ("3", None, "tool_calls"), ("3", 4, "length")]
)
def test_a_call_is_the_same_in_one_token_or_several(model, cue, limit, reason):
    reply = model.generate(ask(cue), tools=TOOLS, max_tokens=limit)
    (call,) = reply.tool_calls
    assert (call.name, call.arguments, call.raw, call.error) == ("weather", {"city": "Oslo"}, CALL, None)
    assert (reply.text, reply.finish_reason) == ("", reason)


@pytest.mark.parametrize(
    ("cue", "city", "error"),
    [
        ("2", {"maxLength": 4}, None),
        ("5", {"maxLength": 3}, "too long"),
        ("2", {"pattern": "^B"}, "not match"),
    ],
)
def test_a_strict_tools_call_is_checked_and_keeps_its_place_in_the_reply(model, cue, city, error):
    tools = [{"name": "weather", "parameters": {"properties": {"city": city}}, "strict": True}]
    reply = model.generate(ask(cue), tools=tools)
    (call,) = reply.tool_calls
    assert (call.arguments, reply.pieces) == ({} if error else {"city": "Oslo"}, SCRIPTS[cue])
    assert error in call.error if error else call.error is None


def test_a_call_that_is_cut_off_or_malformed_runs_nothing_and_the_chat_goes_on(model):
    runs = []

    def weather(city: str):
        runs.append(city)

    chat = model.chat(tools=[weather])
    cut = chat.send("3", max_tokens=3)
    assert (cut.text, cut.tool_calls, cut.finish_reason) == (CALL[:-3], [], "length")
    (broken,) = model.generate(ask("4"), tools=[weather]).tool_calls
    assert (broken.raw, broken.error[:23]) == ("".join(SCRIPTS["4"]), "The call cannot be read")
    chat.send("4")
    assert (chat.send("1").text, runs) == ("less than <", [])


def test_a_template_may_open_the_reasoning_and_a_reply_may_end_in_it(model):
    whole, cut = (model.generate(ask("<think>"), max_tokens=limit) for limit in (None, 1))
    assert (whole.reasoning, whole.text, whole.finish_reason) == ("a", "b", "stop")
    assert (cut.reasoning, cut.text, cut.finish_reason) == ("a</th", "", "length")


def test_only_conversations_are_parsed_and_calls_only_with_tools(model):
    assert model.generate("5").text == "".join(SCRIPTS["5"])
    plain, called = (
        model.generate(ask("5"), stop="Hmm"),
        model.generate(ask("5"), tools=TOOLS, stop=" moment"),
    )
    assert (plain.reasoning, plain.text, plain.tool_calls) == ("Hmm.", f"{CALL}\nOne moment.", [])
    assert (called.text, len(called.tool_calls), called.finish_reason) == ("One", 1, "tool_calls")


def test_tools_reach_a_model_whose_template_drops_them(model):
    prompt = model.detokenize(model.tokenize(round_of("Oslo"), tools=TOOLS))
    assert all(text in prompt for text in ("Forecasts.", '{"city": "Oslo"}', "Oslo is wet"))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"schema": {"type": "nonsense"}}, "Invalid type: nonsense"),
        ({"schema": {}, "stop": "}"}, "cannot go with stop"),
        ({"schema": {}, "ignore_eos": True}, "cannot go with ignore_eos"),
    ],
)
def test_a_schema_is_refused_before_anything_runs(model, options, error):
    with pytest.raises(exo.RequestError, match=error):
        model.generate(ask("1"), **options)


def test_with_tools_and_a_schema_the_model_answers_or_calls(model):
    answered, called = (model.generate(ask(cue), tools=TOOLS, schema={"const": "yes"}) for cue in "17")
    assert (answered.parsed, answered.finish_reason) == ("yes", "stop")
    assert (called.tool_calls[0].arguments, called.finish_reason) == ({"city": "Oslo"}, "tool_calls")


@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
def test_an_open_call_belongs_to_the_reply_when_the_ranks_are_lost(folder):
    with exo.load(folder, name="doomed", restarts=0) as model:
        stream = model.stream(ask("6"), tools=TOOLS, ignore_eos=True)
        assert [next(stream).text for _ in range(20)] == [""] * 20
        os.kill(model.ranks[0].pid, signal.SIGKILL)
        with pytest.raises(exo.RankError) as lost:
            stream.result()
    assert (lost.value.partial.text, lost.value.partial.tool_calls) == (
        "".join(lost.value.partial.pieces),
        [],
    )


@pytest.mark.parametrize(
    ("engine", "ranks"), [("mlx", 1), ("auto", 3), pytest.param("mlx", 2, marks=pytest.mark.exhaustive)]
)
def test_a_random_model_keeps_to_a_schema(tiny_folder, engine, ranks):
    options = {"schema": SCHEMA, "temperature": 1.0, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1}
    with exo.load(tiny_folder, ranks=ranks, engine=engine) as model:
        free = model.stream("Hi", ignore_eos=True, max_tokens=50)  # shares the steps, and runs ahead
        replies = [
            stream.result() for stream in [model.stream([QUESTION], seed=n, **options) for n in range(6)]
        ]
        prompt = model.tokenize([QUESTION])
        replies.append(model.prefill(prompt).generate(seed=0, **options))
        logits = model.logits(prompt + replies[0].tokens[:-1])[len(prompt) - 1 :]
        assert free.result().tokens == model.generate("Hi", ignore_eos=True, max_tokens=50).tokens
    for reply in replies:
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert len({reply.text for reply in replies}) > 3
    unconstrained = log_softmax(logits)[np.arange(len(logits)), replies[0].tokens]
    np.testing.assert_allclose(replies[0].logprobs, unconstrained, atol=1e-3)


def test_deepseek_v32_chats_through_dsml_under_any_name_and_without_a_template(tmp_path):
    folder = write_checkpoint("deepseek_v32", tmp_path / "my-model", 320, max_position_embeddings=4096)
    write_tokenizer(folder, template=None)
    with exo.load(folder, ranks=2, engine="mlx") as model:
        assert "could not chat" not in str(loading.logs("my-model"))

        def prompt(messages, **options):
            return model.detokenize(model.tokenize(messages, **options))

        assert prompt([QUESTION]) == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜><think>"
        with_result = prompt(
            [*round_of("Oslo"), {"role": "assistant", "content": "Wet."}, QUESTION], tools=TOOLS
        )
        for text in ("Forecasts.", '<｜DSML｜invoke name="weather">', "<result>Oslo is wet</result>"):
            assert text in with_result
        assert with_result.count("</think>") == with_result.count("<think>") - 1
        chat = model.chat(max_tokens=8, ignore_eos=True)
        thought, answered = chat.send("Hi"), chat.send("And?", thinking=False)
        called = model.generate(round_of("Oslo"), tools=TOOLS, max_tokens=2, ignore_eos=True)
    assert (bool(thought.reasoning), thought.text, thought.finish_reason) == (True, "", "length")
    assert (answered.reasoning, bool(answered.text), len(called.tokens)) == ("", True, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
@pytest.mark.exhaustive
def test_a_schema_holds_across_a_relaunch(tiny_folder):
    schema = {"type": "array", "items": SCHEMA, "minItems": 40, "maxItems": 40}
    with exo.load(tiny_folder, ranks=2) as model:
        expected = model.generate([QUESTION], schema=schema, temperature=1.0, seed=1)
        stream = model.stream([QUESTION], schema=schema, temperature=1.0, seed=1)
        for _ in range(20):
            next(stream)
        os.kill(model.ranks[1].pid, signal.SIGKILL)
        assert (stream.result().text, len(stream.result().parsed)) == (expected.text, 40)
        assert {info.name: info.restarts for info in loading.listing()}[model.name] == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smollm2_gives_valid_json_fifty_times_in_fifty():
    person = {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["cook", "pilot", "poet"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    }
    schema = {"type": "object", "properties": person, "required": list(person), "additionalProperties": False}
    question = ask("Invent a person. Give the name, age, role and hobbies as JSON.")
    with exo.load("HuggingFaceTB/SmolLM2-135M-Instruct", ranks=2) as model:
        options = {"schema": schema, "temperature": 0.8, "max_tokens": 300}
        replies = [
            stream.result() for stream in [model.stream(question, seed=n, **options) for n in range(50)]
        ]
    assert [reply.finish_reason for reply in replies] == ["stop"] * 50
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), schema)
    assert len({reply.text for reply in replies}) > 25
