"""Reasoning, tools and schemas, through the official client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from exo_jupyter.server.v1.tools import demanded_call
from tests.support.agent import SCRIPTS, write_agent
from tests.support.schemas import chain_of, optional

pytestmark = pytest.mark.ranks_in_threads


class Terms(pydantic.BaseModel, extra="forbid"):
    a: Literal[1, 2]
    b: bool


class Question(pydantic.BaseModel):
    who: Literal["Ann", "Bob"]
    about: Terms  # which the schema gives by $ref


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


TOOLS = [
    tool("add", parameters=Terms.model_json_schema()),
    tool("ask", parameters=Question.model_json_schema()),
]


@pytest.fixture(scope="module", autouse=True)
def _models(server, tiny_folder):
    for folder in (write_agent(server.root / "agent"), tiny_folder):
        server.request("POST", "exo/api/models", json={"source": str(folder)}).raise_for_status()


@pytest.fixture(params=["whole", "streamed"])
def complete(request, client):
    def complete(*messages, model="agent", **options):
        messages = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
        if request.param == "whole":
            return client.chat.completions.create(model=model, messages=messages, **options)
        usage = {"include_usage": True}
        chunks = client.chat.completions.create(
            model=model, messages=messages, stream=True, stream_options=usage, **options
        )
        state = ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return complete


def calls(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()]


def test_reasoning_is_apart_from_the_answer(complete):
    [choice] = complete("#T").choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "Seen it.")
    [cut] = complete("#T", max_completion_tokens=2).choices
    assert (cut.message.reasoning_content, cut.message.content, cut.finish_reason) == ("Let me", "", "length")


def test_thinking_reaches_the_template(complete):
    plain = complete("Hi").usage.prompt_tokens
    assert complete("Hi", reasoning_effort="medium").usage.prompt_tokens == plain
    assert complete("Hi", reasoning_effort="none").usage.prompt_tokens >= plain + len("<think></think>")
    with pytest.raises(openai.BadRequestError, match="think"):
        complete("Hi", model="tiny", extra_body={"thinking": True})


def test_calls_come_back_and_their_results_go_in(complete):
    [choice] = complete("#D", tools=TOOLS).choices
    assert calls(choice) == [("add", {"a": 1, "b": 0}), ("ask", {"who": "Ann"}), ("add", {"a": 2, "b": 0})]
    ids = {call.id: None for call in choice.message.tool_calls}
    assert (choice.finish_reason, len(ids)) == ("tool_calls", 3)
    results = [{"role": "tool", "tool_call_id": each, "content": "1"} for each in ids]
    [answer] = complete("#D", choice.message.model_dump(), *results, tools=TOOLS).choices
    assert (answer.message.content, answer.finish_reason) == ("An answer", "stop")


def test_without_parallel_calls_only_the_first_comes(complete):
    [choice] = complete("#D", tools=TOOLS, parallel_tool_calls=False).choices
    assert calls(choice) == [("add", {"a": 1, "b": 0})]


def test_tool_choice_none_offers_no_tool(complete):
    reply = complete("#A", tools=TOOLS, tool_choice="none")
    assert (calls(reply.choices[0]), reply.choices[0].finish_reason) == ([], "stop")
    assert reply.usage.prompt_tokens == complete("#A").usage.prompt_tokens


def test_a_call_of_a_tool_that_is_not_allowed_is_no_call(complete):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("ask")]}}
    [choice] = complete("#D", tools=TOOLS, tool_choice=allowed).choices
    assert (calls(choice), len(choice.message.tool_call_errors.splitlines())) == (
        [("ask", {"who": "Ann"})],
        2,
    )


def test_a_malformed_call_is_shown_and_not_handed_over(complete):
    [choice] = complete("#B", tools=TOOLS).choices
    assert (choice.message.content, calls(choice), choice.finish_reason) == (SCRIPTS["B"][0], [], "stop")
    assert choice.message.tool_call_errors


def test_the_token_limit_inside_a_call_gives_its_text(complete):
    [choice] = complete("#C", tools=TOOLS, max_tokens=2).choices
    assert (calls(choice), choice.finish_reason) == ([("add", {"a": 1, "b": 1})], "length")
    assert choice.message.content == SCRIPTS["C"][1]
    [demanded] = complete("Hi", model="tiny", tools=TOOLS, tool_choice="required", max_tokens=3).choices
    assert (demanded.message.content[:2], calls(demanded), demanded.finish_reason) == ('{"', [], "length")


@pytest.mark.parametrize(("choice", "names"), [("required", {"add", "ask"}), (tool("ask"), {"ask"})])
def test_even_a_random_model_makes_a_valid_call_when_one_is_demanded(complete, choice, names):
    reply = complete("Hi", model="tiny", tools=TOOLS, tool_choice=choice, n=12, seed=0, temperature=10)
    made = [call for each in reply.choices for call in calls(each)]
    assert ({name for name, _ in made}, len(made)) == (names, 12)
    for name, arguments in made:
        assert {"add": Terms, "ask": Question}[name](**arguments).model_dump() == arguments
    assert {(each.finish_reason, each.message.content or "") for each in reply.choices} == {
        ("tool_calls", "")
    }


def test_a_demanded_calls_arguments_stay_as_they_were_written():
    assert demanded_call('{"name": "f", "arguments": {"x": 1e999}}').arguments == '{"x": 1e999}'


def test_the_client_parses_a_strict_tool_and_a_response_format(client):
    ask = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
    [choice] = client.chat.completions.parse(**ask, response_format=Question).choices
    assert isinstance(choice.message.parsed, Question)
    strict = [openai.pydantic_function_tool(Question)]
    [choice] = client.chat.completions.parse(**ask, tools=strict, tool_choice="required").choices
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Question)


def test_a_strict_tools_call_is_handed_over_only_if_it_keeps_to_the_schema(complete):
    numbers = {"properties": {"a": {"const": 1}, "b": {"type": "integer"}}, "required": ["a", "b"]}
    strict, loose = ([tool("add", parameters=numbers, strict=each), TOOLS[1]] for each in (True, False))
    checked, unchecked = complete("#D", tools=strict), complete("#D", tools=loose)
    [choice] = checked.choices
    assert calls(choice) == calls(unchecked.choices[0])[:2]
    assert choice.message.content == SCRIPTS["D"][2]
    assert choice.message.tool_call_errors == "The arguments are wrong at $.a: 1 was expected.\n"
    assert checked.usage.prompt_tokens == unchecked.usage.prompt_tokens


def test_json_object_allows_only_an_object(complete):
    def content(question, model):
        reply = complete(question, model=model, response_format={"type": "json_object"}, max_tokens=4)
        return reply.choices[0].message.content

    assert (json.loads(content("#J", "agent")), content("Hi", "tiny")[0]) == ({"x": 4, "y": 5}, "{")


def test_a_schema_that_cannot_be_followed_is_an_http_error(complete):
    unsupported = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"not": {"type": "null"}}}}
    with pytest.raises(openai.BadRequestError, match="schema"):
        complete("Hi", response_format=unsupported)


def test_a_schema_beyond_the_limits_is_an_http_error(complete):
    for schema, refusal in [(chain_of(2000), "chain of 2,000"), (optional(10_000), "10,000 optional")]:
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        with pytest.raises(openai.BadRequestError, match=refusal):
            complete("Hi", extra_body={"response_format": wanted})


def test_usage_tells_what_was_reused(complete, request):
    question = request.node.name[-8:] + "x" * 300
    first, second = (complete(question, model="tiny", max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 20
    assert 256 <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


@pytest.mark.exhaustive
def test_a_real_model_answers_a_demanded_call(server, client):
    server.request("POST", "exo/api/models", json={"source": "smollm2-360m", "ranks": 2}).raise_for_status()
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    [choice] = client.chat.completions.create(
        model="smollm2-360m",
        messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
        tools=[tool("weather", description="The weather in a city.", parameters=city)],
        tool_choice="required",
        max_tokens=60,
    ).choices
    assert calls(choice) == [("weather", {"city": "Oslo"})]
