"""What a model is told, with templates of every habit."""

import pytest
from msgspec.structs import replace

from exo_jupyter.config.chat_messages import conversation_of
from exo_jupyter.conformance.checkpoints import TEMPLATE
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.text.reasoning_formats import XTML
from tests.text.chat_formats import (
    QUESTION,
    SAMPLES,
    TOOLS,
    read,
    round_of,
    template,
    turn_of,
    vocabulary_of,
    writing,
)

BY_JSON = '<tool_call>{"name": "{{ call.function.name }}", "arguments": ARGUMENTS}</tool_call>'
HERMES = BY_JSON.replace("ARGUMENTS", "{{ call.function.arguments | tojson }}")
DEEP = '{"a":' * 600 + "1" + "}" * 600
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Wet."}


def prompt_of(source, *arguments, **options):
    return turn_of(vocabulary_of(source), *arguments, **options).prompt


@pytest.mark.parametrize("name", SAMPLES)
def test_the_format_is_the_one_that_reads_back_what_the_template_writes(name):
    markers = ["<|open|>", "<|close|>", "<|sep|>", *XTML.ends] if name == "Kimi K3" else []
    model_type = {"Harmony": "gpt_oss", "Muse": "muse_spark"}.get(name, "llama")
    vocabulary = vocabulary_of(template(writing(name)), markers, model_type)
    turn = turn_of(vocabulary, round_of("Oslo", "Rome"), TOOLS)
    assert turn.calls.name == name
    assert turn.prompt.endswith("[tool]Oslo is wet[end][tool]Rome is wet[end][assistant]")


@pytest.mark.parametrize(
    "arguments",
    [
        "{{ call.function.arguments | tojson }}",
        "{{ '' + call.function.arguments }}",
        "{{ call.function.arguments }}",
    ],
)
def test_arguments_are_a_dict_or_a_string_as_the_template_wants(arguments):
    assert f"<tool_call>{OSLO}</tool_call>" in prompt_of(
        template(BY_JSON.replace("ARGUMENTS", arguments)), round_of("Oslo"), TOOLS
    )


@pytest.mark.parametrize("second", ["", "{{ raise_exception('one at a time') }}"])
def test_a_template_that_takes_one_call_a_turn_gets_them_in_turn(second):
    source = template(f"{{% if loop.first %}}{HERMES}{{% else %}}{second}{{% endif %}}")
    prompt = prompt_of(source, round_of("Oslo", "Rome"), TOOLS)
    places = [prompt.index(text) for text in ('"Oslo"', "Oslo is wet", '"Rome"', "Rome is wet")]
    assert places == sorted(places)


@pytest.mark.parametrize(("name", "first"), [("Mistral", "call00000"), ("Kimi K2", "functions.weather:0")])
def test_ids_have_the_form_that_the_model_knows(name, first):
    source = template(writing(name)).replace("[end]", "[end {{ message.tool_call_id }}]")
    assert f"Oslo is wet[end {first}]" in prompt_of(source, round_of("Oslo", "Rome"), TOOLS)


ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    "source",
    [
        template(lists_tools=False),
        template(lists_tools=False, preamble=ALTERNATING),
        template("<act>{{ call.function.name }}</act>", lists_tools=False),
    ],
    ids=["drops all", "has two roles", "has an unknown format"],
)
def test_what_a_template_would_drop_is_told_another_way(source):
    messages = [{"role": "system", "content": "Be brief."}, *round_of("Oslo", "Rome"), QUESTION]
    turn = turn_of(vocabulary_of(source), messages, TOOLS)
    for text in ("Be brief.", "Forecasts.", OSLO, '"Rome"', "Oslo is wet", "Rome is wet"):
        assert turn.prompt.count(text) == 1
    assert "To call one, write the following" in turn.prompt
    assert read(turn.reply_format().reader(), SAMPLES["Hermes"].raw)[2][0].name == "weather"


def own_prompt(source, messages, **options):
    tokenizer = vocabulary_of(source).tokenizer
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


IN_SYSTEM = "{% if messages[0].role == 'system' and tools %}{{ tools | tojson }}{% endif %}"


@pytest.mark.parametrize(
    "source",
    [
        template(),
        template("{{ call.function.name }} of {{ call.function.arguments.values() | join }}"),
        template().replace("tools | tojson", "tools | map(attribute='function.name') | join"),
        template(lists_tools=False, preamble=IN_SYSTEM),
        {"default": template(lists_tools=False), "tool_use": template(preamble="Call these.")},
    ],
    ids=["no calls", "an unknown format", "only names", "in the system prompt", "a template for tools"],
)
def test_a_template_that_lists_tools_gets_no_instructions_of_ours(source):
    parameters = {"properties": {"city": {"type": "string"}}, "required": ["city"], "type": "object"}
    function = {"description": "Forecasts.", "name": "weather", "parameters": parameters, "return": {}}
    tools, messages = [{"type": "function", "function": function}], [SYSTEM, QUESTION]
    assert prompt_of(source, messages, tools) == own_prompt(source, messages, tools=tools)
    alone = prompt_of(source, [QUESTION], tools)
    assert ("weather" in alone, "To call one" in alone) == (True, False)


def test_results_that_a_template_with_tools_drops_are_told_by_the_user():
    source = template(HERMES).replace("in messages", "in messages if message.role != 'tool'")
    assert "[user]<tool_response>\nOslo is wet" in prompt_of(source, round_of("Oslo"), TOOLS)


def test_past_calls_go_through_the_template_for_tools_even_if_none_is_offered():
    source = {"default": template(lists_tools=False), "tool_use": template(HERMES)}
    assert OSLO in prompt_of(source, round_of("Oslo"))


@pytest.mark.parametrize(
    "written", ["<act>%s</act>", "<CALLS>[%s]</CALLS>", "<|begin_x|>%s<|end_x|>", "<go>%s"]
)
def test_json_between_a_templates_own_tags_is_read_as_a_call(written):
    source = template(written % "{{ call.function | tojson }}")
    turn = turn_of(vocabulary_of(source.replace("[end]", "</s>")), tools=TOOLS)
    text, _, (call,) = read(turn.reply_format().reader(), written % OSLO)
    assert (text, call.name, call.arguments) == ("", "weather", '{"city": "Oslo"}')


@pytest.mark.parametrize("marker", ["<|tool_call|>", "<tool_call>"])
def test_granite_3_calls_with_either_marker_and_sees_its_past_calls(marker):
    source = template(preamble="{# <|start_of_role|> respond with <|tool_call|> #}")
    turn = turn_of(vocabulary_of(source, ["<|tool_call|>"]), round_of("Oslo"), TOOLS)
    assert f"[assistant]<|tool_call|>[{OSLO}][end][tool]Oslo is wet" in turn.prompt
    text, _, calls = read(turn.reply_format().reader(), f"{marker}[{OSLO}, {OSLO}]")
    assert (text, [call.name for call in calls]) == ("", ["weather", "weather"])


PARTS = "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"


@pytest.mark.parametrize(
    "content",
    [
        PARTS,
        "{{ message.content[0].text }}",
        f"{{% if message.role == 'user' %}}{PARTS}{{% else %}}{{{{ message.content }}}}{{% endif %}}",
        f"{{% if message.role == 'user' %}}{{{{ message.content }}}}{{% else %}}{PARTS}{{% endif %}}",
    ],
    ids=["all", "the first", "the user's", "the others'"],
)
def test_content_is_a_list_of_parts_where_the_template_reads_nothing_else(content):
    messages = [SYSTEM, *round_of("Oslo"), ANSWER, QUESTION]
    source = template(HERMES).replace("{{ message.content }}", content)
    assert prompt_of(source, messages, TOOLS) == prompt_of(template(HERMES), messages, TOOLS)


@pytest.mark.parametrize(
    ("source", "role"),
    [
        (template().replace("message.content", "message.value"), "user"),
        (template().replace("in messages", "in messages[-1:]"), "user"),
        (template().replace("in messages", "in messages if message.role == 'user'"), "assistant"),
    ],
)
def test_a_question_or_an_answer_that_would_be_left_out_is_refused(source, role):
    with pytest.raises(RequestError, match=f"leaves out a message with the role '{role}'"):
        prompt_of(source, [QUESTION, ANSWER, QUESTION])


@pytest.mark.parametrize("thinking", [None, False])
def test_messages_that_end_with_an_answer_get_a_further_header_only_for_a_reply(thinking):
    vocabulary = vocabulary_of(TEMPLATE + OWN_CHOICE)
    conversation = conversation_of([QUESTION, ANSWER], thinking=thinking)
    assert vocabulary.decode(vocabulary.encode(conversation)) == "[user]Hi[assistant]Wet."
    assert vocabulary.open_turn(conversation).prompt.startswith("[user]Hi[assistant]Wet.[assistant]")


def only_for(condition):
    return template().replace("in messages", f"in messages if {condition}")


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    ("source", "start"),
    [
        (only_for("message.role in ('system', 'user')"), "[system]Be brief.[end][user]Hi"),
        (only_for("message.role == 'user'"), "[user]Be brief.\n\nHi"),
        (template(preamble=ALTERNATING), "[user]Be brief.\n\nHi"),
    ],
)
def test_a_system_prompt_reaches_a_template_that_lacks_its_role(source, start, role):
    assert prompt_of(source, [{"role": role, "content": "Be brief."}, QUESTION]).startswith(start)


@pytest.mark.parametrize("role", ["human", "system"])
def test_a_message_that_the_template_would_pass_over_is_refused(role):
    messages = [QUESTION, {"role": role, "content": "Be brief."}]
    assert "Be brief." in prompt_of(template(), messages)
    with pytest.raises(RequestError, match=f"leaves out a message with the role '{role}'"):
        prompt_of(only_for("message.role == 'user'"), messages)


def test_past_calls_are_kept_when_no_tools_are_offered():
    turn = turn_of(vocabulary_of(template(lists_tools=False)), round_of("Oslo"))
    assert (OSLO in turn.prompt, "Oslo is wet" in turn.prompt, turn.calls) == (True, True, None)


def test_a_template_that_writes_calls_but_lists_no_tools_keeps_its_format():
    prompt = prompt_of(template(writing("DeepSeek V3"), lists_tools=False), tools=TOOLS)
    assert "Forecasts." in prompt
    assert "<｜tool▁call▁begin｜>tool_name<｜tool▁sep｜>" in prompt


def test_the_vocabulary_names_the_format_where_the_template_writes_no_calls():
    turn = turn_of(vocabulary_of(template(), ["<|tool_call_start|>"]), round_of("Oslo"), TOOLS)
    assert "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>[end][tool]Oslo" in turn.prompt


def test_a_tool_that_is_dropped_after_all_is_refused():
    source = template(HERMES).replace("tools | tojson", "tools[0] | tojson")
    with pytest.raises(RequestError, match="leaves out the tool 'second'"):
        prompt_of(source, tools=[*TOOLS, {"name": "second"}])


def test_smollm2_gets_the_wording_that_it_knows_and_then_a_request_to_answer():
    source = template(lists_tools=False, preamble="{# You are a helpful AI assistant named SmolLM, #}")
    assert "expert in composing functions" in prompt_of(source, tools=TOOLS)
    answered = prompt_of(source, round_of("Oslo"), TOOLS)
    assert answered.startswith(f"[user]Hi[end][assistant]<tool_call>[{OSLO}]</tool_call>[end][user]")
    assert "Oslo is wet\n</tool_response>\nUse this result" in answered


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([QUESTION, {"role": "tool", "content": "x"}], "1 tool result.* 0 tool call"),
        (round_of("Oslo", "Rome")[:-1], "1 tool result.* 2 tool call"),
        ([*round_of("Oslo")[:2], round_of("Rome")[2]], "have the ids"),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}],
            "JSON object",
        ),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": DEEP}}]}],
            "too deeply nested",
        ),
        ([QUESTION | {"continue": True}], "Only the last message"),
        ([{"role": "assistant", "content": "a", "continue": True}], "no message to answer"),
    ],
)
def test_a_history_that_makes_no_sense_is_refused(messages, error):
    with pytest.raises(RequestError, match=error):
        prompt_of(template(HERMES), messages, TOOLS)


SWITCHED = "{% if NAME is false %}<think></think>{% else %}<think>{% endif %}"
OWN_CHOICE = "{# earlier turns lose their <think></think> #}"


@pytest.mark.parametrize(
    ("opening", "default", "on", "off"),
    [
        (SWITCHED.replace("NAME", "enable_thinking"), "<think>", "<think>", "<think></think>"),
        (SWITCHED.replace("NAME", "thinking"), "<think>", "<think>", "<think></think>"),
        (OWN_CHOICE, "", "<think>", "<think></think>"),
        ("<think>", "<think>", "<think>", RequestError("always thinks")),
        ("<think></think>", "<think></think>", RequestError("rules out"), "<think></think>"),
        ("", "", RequestError("does not think"), ""),
    ],
)
def test_thinking_is_switched_or_refused(opening, default, on, off):
    vocabulary = vocabulary_of(template(opening=opening), ["<think>", "</think>"])
    for thinking, wanted in [(None, default), (True, on), (False, off)]:
        if isinstance(wanted, RequestError):
            with pytest.raises(RequestError, match=str(wanted)):
                turn_of(vocabulary, thinking=thinking)
            continue
        turn = turn_of(vocabulary, thinking=thinking)
        assert turn.prompt == f"[user]Hi[end][assistant]{wanted}"
        assert read(turn.reply_format().reader(), "a</think>b")[:2] == (
            ("b", "a") if wanted == "<think>" else ("a</think>b", "")
        )


def test_harmony_always_thinks_and_ends_its_turn_with_a_call():
    source = template(
        writing("Harmony"),
        preamble="{{ reasoning_effort }}{{ messages[1:] | map(attribute='thinking') | join }}",
    )
    vocabulary = vocabulary_of(source, ["<|call|>"], "gpt_oss")
    assert vocabulary.ends_of(turn_of(vocabulary, thinking=True)) == {260}
    with pytest.raises(RequestError, match="always thinks"):
        turn_of(vocabulary, thinking=False)
    assert "Look it up." in turn_of(vocabulary, round_of("Oslo"), TOOLS).prompt


@pytest.mark.parametrize(
    ("opening", "begun", "end", "rest"),
    [
        ("", {"content": "It is"}, "It is", ("\na</think>b", "")),
        (OWN_CHOICE, {"reasoning_content": "So"}, "<think>So", ("b", "\na")),
        (
            "<think>",
            {"reasoning_content": "So", "content": "It"},
            "<think>So</think>It",
            ("\na</think>b", ""),
        ),
        ("<think>", {"content": ""}, "<think>", ("b", "a")),
    ],
)
def test_an_unfinished_turn_is_continued(opening, begun, end, rest):
    messages = [QUESTION, {"role": "assistant", "continue": True} | begun]
    turn = turn_of(vocabulary_of(template(opening=opening)), messages)
    assert turn.prompt == f"[user]Hi[end][assistant]{end}"
    assert read(turn.reply_format().reader(), "\na</think>b")[:2] == rest


def test_tools_can_be_listed_without_the_reply_being_read_for_calls():
    conversation = replace(conversation_of([QUESTION], TOOLS), may_call=False)
    turn, raw = vocabulary_of(template(HERMES)).open_turn(conversation), SAMPLES["Hermes"].raw
    assert ("Forecasts." in turn.prompt, read(turn.reply_format().reader(), raw)) == (True, (raw, "", []))


def test_a_plain_conversation_is_rendered_once(monkeypatch):
    vocabulary, messages, rendered = vocabulary_of(template()), [SYSTEM, QUESTION, ANSWER, QUESTION], []
    first = turn_of(vocabulary, messages)
    render = vocabulary.tokenizer.apply_chat_template
    counting = lambda *given, **options: rendered.append(given) or render(*given, **options)  # noqa: E731
    monkeypatch.setattr(vocabulary.tokenizer, "apply_chat_template", counting)
    assert (turn_of(vocabulary, messages), len(rendered)) == (first, 1)


@pytest.mark.parametrize(
    ("loop", "answers"),
    [("in messages if message.role == 'user'", ["end"]), ("in messages[-3:]", ["Hello", "Hello"])],
    ids=["its text is the template's too", "only in a long conversation"],
)
def test_a_message_that_is_left_out_is_noticed_however_it_hides(loop, answers):
    turns = [each for text in answers for each in (ANSWER | {"content": text}, QUESTION)]
    with pytest.raises(RequestError, match="leaves out a message"):
        prompt_of(template().replace("in messages", loop), [QUESTION, *turns])
