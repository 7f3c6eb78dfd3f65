"""Reasoning, text and calls, however the output is cut and wherever it ends."""

import importlib
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exo_jupyter.config.chat_messages import checked_tools
from exo_jupyter.protocol.llm.held_text import HeldText
from exo_jupyter.protocol.llm.requests import Emitted
from exo_jupyter.text.parsing.reply_reader import ReplyReader
from exo_jupyter.text.parsing.splitter import Splitter, SplitterState, states_of
from exo_jupyter.text.prompting.chat_format import PromptedTurn
from exo_jupyter.text.reasoning_formats import TAGS
from exo_jupyter.text.tools.formats import FORMATS
from tests.text.chat_formats import ARGUMENTS, SAMPLES, TOOLS, format_named, read, turn_in

every_format = pytest.mark.parametrize("name", SAMPLES)


def thought(name, reasoning):
    tags = turn_in(name).reasoning_format
    return tags.think + reasoning + tags.close + tags.restart


def whole_reply(name):
    return thought(name, "\nHmm <b>.\n") + SAMPLES[name].raw


def test_every_format_has_a_sample():
    assert set(SAMPLES) == {form.name for form in FORMATS}


@every_format
def test_a_call_is_the_same_in_one_token_or_a_token_for_each_character(name):
    output = whole_reply(name)
    text, reasoning, (call,) = read(turn_in(name).reply_format().reader(), [output])
    assert (text, reasoning, call.name, call.error) == ("", "Hmm <b>.", "weather", "")
    assert json.loads(call.arguments) == ARGUMENTS
    assert call.raw.endswith(SAMPLES[name].raw.strip())
    for pieces in (list(output), [output[:-3], output[-3:]]):
        assert read(turn_in(name).reply_format().reader(), pieces) == (text, reasoning, [call])


@pytest.mark.parametrize("name", [name for name, sample in SAMPLES.items() if sample.reference])
def test_mlx_lm_reads_the_samples_alike(name):
    parser = importlib.import_module(f"mlx_lm.tool_parsers.{SAMPLES[name].reference}")
    form = format_named(name)
    assert (parser.tool_call_start, parser.tool_call_end) == (form.open, form.close)
    found = parser.parse_tool_call(SAMPLES[name].raw.removeprefix(form.open).removesuffix(form.close), TOOLS)
    found = found[0] if isinstance(found, list) else found
    assert (found["name"], found["arguments"]) == ("weather", ARGUMENTS)


@st.composite
def outputs(draw):
    """A format, and a jumble of its markers and calls that ends anywhere and is cut anywhere."""
    name = draw(st.sampled_from(sorted(SAMPLES)))
    tags, form = turn_in(name).reasoning_format, format_named(name)
    markers = [tags.think, tags.close, tags.restart, tags.answer, *tags.trailers, form.open, form.close]
    words = [
        *markers,
        SAMPLES[name].raw,
        whole_reply(name),
        "\n",
        "\n\n\n",
        " ",
        "<",
        '"',
        "\\",
        "{",
        "ab",
        "é",
    ]
    output = "".join(draw(st.lists(st.sampled_from(words), max_size=9)))
    output = output[: len(output) - draw(st.integers(0, min(12, len(output))))]
    cuts = draw(st.one_of(st.just(range(len(output))), st.sets(st.integers(0, len(output)))))
    pieces = [output[start:stop] for start, stop in pairwise([0, *sorted(cuts), len(output)])]
    return turn_in(name, draw(st.sampled_from(["start", "reasoning", "text"]))), pieces


@settings(max_examples=600)
@given(outputs(), st.booleans(), st.sampled_from([(), ("b\n", "<a")]), st.booleans())
def test_the_result_does_not_depend_on_the_cuts(case, cut, stops, verbatim):
    turn, pieces = case
    whole = read(turn.reply_format().reader(stops, verbatim=verbatim), ["".join(pieces)], cut)
    assert read(turn.reply_format().reader(stops, verbatim=verbatim), pieces, cut) == whole


@settings(max_examples=300)
@given(outputs())
def test_only_markers_and_the_space_around_them_are_left_out(case):
    turn, pieces = case
    tags, splitter = turn.reasoning_format, Splitter(states_of(turn.reasoning_format, turn.calls), turn.place)
    parts = [*splitter.add("".join(pieces)), *splitter.finish()]
    kept = [
        re.escape(text.lstrip("\n")) for text in [*(part.text for part in parts), "".join(splitter.unclosed)]
    ]
    markers = filter(None, [tags.think, tags.close, tags.restart, tags.answer, *tags.trailers, " ", "\n"])
    gap = f"(?:{'|'.join(map(re.escape, markers))})*"
    assert re.fullmatch(gap + gap.join(kept) + gap, "".join(pieces))


@settings(max_examples=200)
@given(outputs(), st.booleans())
def test_what_is_no_marker_ends_up_in_the_reply_once(case, cut):
    turn, pieces = case
    text, reasoning, calls = read(turn.reply_format().reader(), pieces, cut)
    assert (text + reasoning + "".join(call.raw for call in calls)).count("é") == "".join(pieces).count("é")


@settings(max_examples=150)
@given(outputs())
def test_what_is_held_is_what_a_cut_would_release(case):
    turn, pieces = case
    reader, held, text, reasoning = turn.reply_format().reader(["ab!"]), HeldText(), "", ""
    for count, piece in enumerate(pieces[:60], 1):
        delta = reader.add(piece)
        text, reasoning = text + delta.text, reasoning + delta.reasoning
        held.follow(delta)
        (rest,) = held.release() or [Emitted()]
        released = read(turn.reply_format().reader(["ab!"]), ["".join(pieces[:count])], cut=True)
        assert (text + rest.text, reasoning + rest.reasoning) == released[:2]


@pytest.mark.parametrize("name", ["Hermes", "Harmony", "DSML", "Llama 3"])
@pytest.mark.parametrize("filler", ["word ", "\n", "<", '"\\', "</tool_cal"])
def test_the_work_and_the_messages_grow_in_step_with_the_output(name, filler, monkeypatch):
    seen, undecided = [], SplitterState.undecided
    monkeypatch.setattr(SplitterState, "undecided", lambda *a: seen.append(len(a[1]) - a[2]) or undecided(*a))

    def cost(count):
        seen.clear()
        reader = turn_in(name).reply_format().reader(["never"])
        call = SAMPLES[name].raw.replace("1010", filler * count)
        output = thought(name, filler * count + call) + call
        deltas = [reader.add(output[at : at + 3]) for at in range(0, len(output), 3)]
        return sum(seen) + sum(len(d.held + d.held_reasoning + d.unclosed) for d in deltas)

    assert cost(1200) < 4.4 * cost(300)


@pytest.mark.parametrize("cut", [False, True])
def test_a_possible_tag_is_released_at_the_end(cut):
    reader = turn_in("Hermes").reply_format().reader()
    delta = reader.add("a <")
    assert (delta.text, delta.held, reader.finish(cut=cut).text) == ("a ", "<", "<")


@pytest.mark.parametrize("tags", TAGS, ids=lambda tags: tags.think)
def test_reasoning_comes_first_or_not_at_all(tags):
    def split(place, output):
        return read(PromptedTurn("", tags, place, True, (), None).reply_format().reader(), output)[:2]

    assert split("reasoning", f"a{tags.close}b") == ("b", "a")
    assert split("start", f"\n{tags.think}\na\n{tags.close}\n\n    b\n") == ("    b\n", "a")
    assert split("reasoning", f"a{tags.close[:3]}") == ("", f"a{tags.close[:3]}")
    mention = f"Use {tags.think} and {tags.close}."
    assert split("start", mention) == (mention, "")


@every_format
def test_a_call_that_is_cut_off_is_only_text(name):
    output = SAMPLES[name].raw[:-4]
    assert read(turn_in(name).reply_format().reader(), output, cut=True) == (output, "", [])


@every_format
def test_a_malformed_call_says_so_and_keeps_its_text(name):
    raw = SAMPLES[name].raw.replace("1.5]}", "1.5")
    text, _, (call,) = read(turn_in(name).reply_format().reader(), raw)
    assert (text, call.raw, call.arguments) == ("", raw.strip(), "{}")
    assert call.error.startswith("The call cannot be read")


@every_format
def test_an_unknown_tool_is_an_error(name):
    _, _, (call,) = read(
        turn_in(name).reply_format().reader(), SAMPLES[name].raw.replace("weather", "launch")
    )
    assert (call.name, call.error) == ("launch", "There is no tool 'launch'. The tools are: weather.")


@every_format
def test_without_tools_a_call_is_text(name):
    assert read(turn_in(name, tools=()).reply_format().reader(), SAMPLES[name].raw) == (
        SAMPLES[name].raw,
        "",
        [],
    )


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "Harmony"])
def test_calls_may_follow_one_another_and_have_ids_of_their_own(name):
    between = {"Muse": "<|eom|><|start|>assistant", "Llama 3": "; "}.get(name, "\n")
    output = between.join([SAMPLES[name].raw] * 2)
    text, _, calls = read(turn_in(name).reply_format(salt="a").reader(), output)
    assert (text, [json.loads(call.arguments) for call in calls]) == ("", [ARGUMENTS] * 2)
    others = read(turn_in(name).reply_format(salt="b").reader(), output)[2]
    assert len({call.id for call in calls + others}) == 4


@pytest.mark.parametrize(
    ("name", "output", "arguments"),
    [
        ("Hermes", '<tool_call>[{"name": "weather", "arguments": {"city": "a"}}]</tool_call>', {"city": "a"}),
        ("Hermes", '<tool_call>{"name": "weather", "arguments": "{\\"days\\": 1}"}</tool_call>', {"days": 1}),
        ("Hermes", '<tool_call>{"name": "weather"}', {}),
        (
            "Hermes",
            '<tool_call>{"name":"weather","arguments":{"a":"\\"</tool_call>"}}',
            {"a": '"</tool_call>'},
        ),
        ("Mistral", '[TOOL_CALLS] [{"name": "weather", "arguments": {}, "id": "abcdefghi"}]', {}),
        ("Mistral", '[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{"days": 1}', {"days": 1}),
        ("Llama 3", '<|python_tag|>{"type": "function", "name": "weather", "parameters": {}}', {}),
        ("Harmony", " to=functions.weather<|channel|>commentary json<|message|>{}", {}),
        ("GLM", "<tool_call>weather</tool_call>", {}),
        ("Pythonic", "<|tool_call_start|>[weather(city='a\nb')]<|tool_call_end|>", {"city": "a\nb"}),
        (
            "Gemma 4",
            '<|tool_call>call:weather{a:<|"|>x,y:{<|"|>,b:None}<tool_call|>',
            {"a": "x,y:{", "b": None},
        ),
        ("MiniCPM5", '<function name="weather"><param name="city"><![CDATA[<]]></param>', {"city": "<"}),
        (
            "Kimi K3",
            '<|open|>tools<|sep|><|open|>call tool="weather"<|sep|><|open|>json type="object"<|sep|>'
            '{"days": 1}<|close|>json<|sep|><|close|>call<|sep|>',
            {"days": 1},
        ),
    ],
)
def test_other_spellings(name, output, arguments):
    text, _, (call,) = read(turn_in(name).reply_format().reader(), output)
    assert (text, call.error, json.loads(call.arguments)) == ("", "", arguments)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "9007199254740993", 9007199254740993),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({}, "some words", "some words"),
    ],
)
def test_an_unquoted_value_has_the_type_of_its_parameter(schema, written, value):
    tools = checked_tools([{"name": "f", "parameters": {"properties": {"x": schema}}}])
    output = f"<tool_call><function=f><parameter=x>\n{written}\n</parameter></function></tool_call>"
    (call,) = read(turn_in("Qwen3-Coder", tools=tools).reply_format().reader(), [output])[2]
    assert json.loads(call.arguments) == {"x": value}


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("Hermes", '{"name": "weather", "arguments": {"days": NaN}}'),
        ("Hermes", '{"name": "\\ud800", "arguments": {}}'),
        ("Hermes", '{"name": "weather", "args": {"days": 1}}'),
        ("Hermes", '{"name": "weather", "arguments": [1]}'),
        ("Hermes", "[" * 100_000),
        ("Hermes", ""),
        ("Pythonic", "[weather(city=__import__('os').getcwd())]"),
        ("Pythonic", "[weather('Oslo')]"),
        ("Pythonic", "[weather(more={1, 2})]"),
        ("Pythonic", "-" * 100_000 + "1"),
        ("Qwen3-Coder", "<function=weather><parameter=city>Oslo</function>"),
        ("Qwen3-Coder", "<function=weather><parameter=days>soon</parameter></function>"),
    ],
    ids=lambda value: value[:40],
)
def test_nothing_is_guessed_or_run(name, body):
    form = format_named(name)
    (call,) = read(turn_in(name).reply_format().reader(), [form.open + body + form.close])[2]
    assert call.error.encode().startswith(b"The call cannot be read")


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("Llama 3", '{"name": "Ada", "born": 1815}'),
        ("Hermes", "<tool_call>[]</tool_call>"),
        ("Harmony", "No header at all."),
        ("Harmony", "Not a header<|message|>\nat all."),
    ],
)
def test_what_only_looks_like_a_call_or_a_header_is_text(name, output):
    assert read(turn_in(name).reply_format().reader(), output) == (output, "", [])


def test_text_around_calls_is_kept_on_lines_of_its_own():
    output = f"Let me see.\n\n{SAMPLES['Hermes'].raw}\nDone."
    assert read(turn_in("Hermes").reply_format().reader(), output)[0] == "Let me see.\nDone."


def test_harmony_has_three_channels():
    output = "<|end|><|start|>assistant".join(
        f"<|channel|>{channel}<|message|>{text}"
        for channel, text in [
            ("analysis", "Hmm."),
            ("commentary", "Wait."),
            ("final <|constrain|>json", "{}"),
        ]
    )
    assert read(turn_in("Harmony").reply_format().reader(), output) == ("Wait.\n{}", "Hmm.", [])


def test_stop_strings_apply_to_the_answer_alone():
    reader = turn_in("Hermes").reply_format().reader(["1010"])
    text, reasoning, calls = read(reader, f"<think>1010</think>{SAMPLES['Hermes'].raw}It is 1010, or so")
    assert (text, reasoning, len(calls), reader.stopped) == ("It is ", "1010", 1, True)


def test_the_reply_to_a_raw_prompt_is_not_parsed():
    assert read(ReplyReader(), "\n" + whole_reply("Hermes")) == ("\n" + whole_reply("Hermes"), "", [])
