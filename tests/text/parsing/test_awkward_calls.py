"""Calls whose arguments look like their own markup, and calls in reasoning that was never closed."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exo_jupyter.config.chat_messages import checked_tools
from tests.text.chat_formats import ARGUMENTS, SAMPLES, format_named, read, turn_in

TAGGED = [name for name in SAMPLES if format_named(name).tags]
WITH_MARKERS = [name for name in SAMPLES if format_named(name).open and name != "Llama 3"]


def written(name, value="1010", key="city"):
    """The sample with another first argument."""
    sample = SAMPLES[name]
    spelt = json.dumps(value)[1:-1] if '"VALUE"' in sample.text else value
    text = sample.text.replace("NAME", "weather").replace("REST", sample.rest)
    return text.replace("KEY", key).replace("VALUE", spelt)


def read_both_ways(turn, output):
    """What it reads in one piece, which has to be the same as with a piece for each character."""
    text, reasoning, calls = whole = read(turn.reply_format().reader(), [output])
    assert read(turn.reply_format().reader(), output) == whole
    return text, reasoning, [call.error or json.loads(call.arguments) for call in calls]


def twice(name, call):
    between = "<|eom|><|start|>assistant" if name == "Muse" else "\n"
    return [call] if name in ("Harmony", "Llama 3") else [call, between, call]


@pytest.mark.parametrize("name", TAGGED)
def test_a_value_may_hold_the_tags_of_its_format(name):
    form, raw = format_named(name), SAMPLES[name].raw
    start, end = form.tags.argument_start, form.tags.argument_end
    elements = raw[raw.index(start) : raw.rindex(end) + len(end)]
    values = [
        f"a {end} b",
        end,
        f"<report>\n{elements}\n</report>",
        elements,
        f"It ends with {end} and then {form.close}.",
        f"It begins with {raw[raw.index(start) : raw.index('1010')]}, you see",
        f"It begins with {form.open}",
        f"For example:\n{raw}\nor\n{raw}",
    ]
    for value in values:
        found = read_both_ways(turn_in(name), "".join(twice(name, written(name, value))))
        assert found == ("", "", [ARGUMENTS | {"city": value}] * 2), value


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in TAGGED])
def test_a_string_may_hold_the_markers_of_its_format(name):
    form = format_named(name)
    value = f'It\'s "{form.open}", then \\{form.close}, a=b(1)'
    calls = twice(name, written(name, value))
    expected = [ARGUMENTS | {"city": value}] * len(calls[::2])
    assert read_both_ways(turn_in(name), "".join(calls)) == ("", "", expected)


@settings(max_examples=150)
@given(st.sampled_from(TAGGED), st.data())
def test_closing_tags_anywhere_in_a_value_survive_any_cuts(name, data):
    form = format_named(name)
    words = [form.tags.argument_end + " x", form.open, form.close, form.tags.call_end, "\n", '"', "<", "é"]
    value = f"[{''.join(data.draw(st.lists(st.sampled_from(words), max_size=6)))}]"
    output = written(name, value)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(output)), max_size=12)))
    pieces = [output[start:stop] for start, stop in pairwise([0, *cuts, len(output)])]
    text, _, (call,) = read(turn_in(name).reply_format().reader(), pieces)
    assert (text, json.loads(call.arguments)) == ("", ARGUMENTS | {"city": value})


@pytest.mark.parametrize("name", [name for name in TAGGED if name != "Muse"])
def test_a_broken_call_never_swallows_what_follows_into_a_value(name):
    raw, end = SAMPLES[name].raw, format_named(name).tags.argument_end
    for broken in (raw.replace(end, ""), raw.replace(end, f"{end} oops", 1)):
        first = read_both_ways(turn_in(name), f"{broken}\n{raw}")[2][0]
        assert first.startswith("The call cannot be read")


@pytest.mark.parametrize("name", TAGGED)
def test_an_argument_that_is_not_closed_never_swallows_the_next(name):
    broken = SAMPLES[name].raw.replace(format_named(name).tags.argument_end, "", 1)
    (found,) = read_both_ways(turn_in(name), broken)[2]
    assert found.startswith("The call cannot be read")


@pytest.mark.parametrize("quotes", ['"""', "'''"])
def test_a_pythonic_string_in_triple_quotes_is_left_as_it_is(quotes):
    code = 'print("total, n=3")\nprint("a, len(b)", \'c, d=(\', 1)'
    call = f"<|tool_call_start|>[weather(city={quotes}{code}{quotes}, days=3)]<|tool_call_end|>"
    assert read_both_ways(turn_in("Pythonic"), call) == ("", "", [{"city": code, "days": 3}])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_parameter_may_have_any_name(name):
    for key in ("from", "max-age", "2fa", "$top", "a.b", "dc:title", "ids[]", "first name", "µ", "None"):
        tools = checked_tools([{"name": "weather", "parameters": {"properties": {key: {"type": "string"}}}}])
        expected = {key: "1010", "days": 3, "more": ARGUMENTS["more"]}
        assert read_both_ways(turn_in(name, tools=tools), written(name, key=key)) == ("", "", [expected])


@pytest.mark.parametrize(
    "call", ["import-3d(from = 'a, b=(')", 'import-3d("from"="a, b=(")', "import-3d(\n**{'from': 'a, b=('})"]
)
def test_a_pythonic_call_may_have_names_that_python_refuses(call):
    turn = turn_in("Pythonic", tools=checked_tools([{"name": "import-3d"}]))
    found = read_both_ways(turn, f"<|tool_call_start|>[{call}, {call}]<|tool_call_end|>")
    assert found == ("", "", [{"from": "a, b=("}] * 2)


@pytest.mark.parametrize("name", WITH_MARKERS)
def test_calls_that_end_the_turn_count_although_the_reasoning_was_not_closed(name):
    turn, raw = turn_in(name, "reasoning"), SAMPLES[name].raw
    mention = f'I\'ll use "{turn.calls.open}" now.'
    for reasoning in ("", "I need it.", mention, f"Draft: {raw} No."):
        found = read_both_ways(turn, f"{reasoning}\n\n{raw}\n{raw}\n")
        assert found == ("", reasoning, [ARGUMENTS] * 2)


@pytest.mark.parametrize("name", WITH_MARKERS)
def test_any_other_call_in_reasoning_is_reasoning(name):
    turn, raw = turn_in(name, "reasoning"), SAMPLES[name].raw
    assert read_both_ways(turn, f"a\n{raw}{turn.reasoning_format.close}b") == ("b", f"a\n{raw}", [])
    unclosed = [f"I could write {raw.removesuffix(turn.calls.close)}"] * bool(turn.calls.close)
    for output in (f"a\n{raw}\nNo.", f"a\n{raw[: raw.index('1010')]}", *unclosed):
        assert read_both_ways(turn, output) == ("", output, [])
    assert read(turn.reply_format().reader(), f"a\n{raw}", cut=True) == ("", f"a\n{raw}", [])


def test_reasoning_that_goes_on_after_a_draft_is_shown_at_once():
    reader, raw = turn_in("Hermes", "reasoning").reply_format().reader(), SAMPLES["Hermes"].raw
    assert [reader.add(piece).reasoning for piece in ("a", raw, " No")] == ["a", "", f"{raw} No"]
