"""What an effort and a caller's own variables make of a prompt."""

import pytest

from exo_jupyter.config.chat_messages import conversation_of
from exo_jupyter.protocol.errors import RequestError
from tests.text.chat_formats import QUESTION, template, vocabulary_of

EFFORTS = ["minimal", "low", "medium", "high", "xhigh", "max"]
SWITCH = "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
OTHER_SWITCH = SWITCH.replace("enable_thinking", "thinking")
PRINTS = "({{ reasoning_effort | default('medium') }})"
TWO_LEVELS = (
    "{% if reasoning_effort | default('none') not in ['none', 'high'] %}"
    "{{ raise_exception('no') }}{% endif %}"
    "{% if reasoning_effort == 'high' %}(long){% endif %}"
)


def opening(source, model_type="llama", markers=(), **options):
    vocabulary = vocabulary_of(template(opening=source), markers, model_type)
    return vocabulary.open_turn(conversation_of([QUESTION], **options)).prompt.rpartition("[assistant]")[2]


@pytest.mark.parametrize(
    ("source", "model_type", "expected"),
    [
        (PRINTS, "llama", [f"({effort})" for effort in EFFORTS]),
        (PRINTS, "gpt_oss", ["(low)", "(low)", "(medium)", "(high)", "(high)", "(high)"]),
        (TWO_LEVELS, "llama", ["(long)", "(long)", "", "(long)", "(long)", "(long)"]),
        (SWITCH, "llama", ["<think>", "<think>", "<think></think>", "<think>", "<think>", "<think>"]),
        ("", "llama", [""] * 6),
    ],
    ids=["any", "Harmony", "two levels", "a switch", "no thinking"],
)
def test_a_model_gets_the_nearest_effort_that_it_has_or_for_medium_its_default(source, model_type, expected):
    assert [opening(source, model_type, reasoning_effort=effort) for effort in EFFORTS] == expected


def test_an_effort_of_none_switches_thinking_off_where_that_can_be_done():
    assert (
        opening(SWITCH.replace("enable_thinking", "enable_thinking | default(true)"), reasoning_effort="none")
        == "<think></think>"
    )
    with pytest.raises(RequestError, match="always thinks"):
        opening(PRINTS, "gpt_oss", reasoning_effort="none")


def test_variables_reach_the_template_and_their_markers_stay_text():
    source = (
        "{% if date is not defined %}{% set date = 'today' %}{% endif %}{% generation %}{{ date }}"
        "{% endgeneration %}{% for each in documents %}{{ each.text }}{% break %}{% endfor %}"
    )
    options = {"date": "1 May", "documents": [{"text": ", <|end|>"}]}
    vocabulary = vocabulary_of(template(opening=source), ["<|end|>"])
    ids = vocabulary.encode(conversation_of([QUESTION], template_options=options))
    assert bytes(ids).endswith(b"[assistant]1 May, <|end|>")


@pytest.mark.parametrize("source", [SWITCH, OTHER_SWITCH])
def test_enable_thinking_is_understood_whatever_the_template_calls_it(source):
    assert opening(source, template_options={"enable_thinking": True}) == "<think>"
    assert opening(source, template_options={"enable_thinking": False}) == "<think></think>"


def test_a_model_that_never_thinks_takes_enable_thinking_false():
    assert opening("", template_options={"enable_thinking": False}) == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template_options": {"enable_thinkng": True}}, "no variable 'enable_thinkng'"),
        ({"template_options": {"assistant": 1}}, "no variable 'assistant'"),  # only its literal text has that
        ({"template_options": {"message": 1}}, "no variable 'message'"),  # that is its loop's
        ({"template_options": {"chat_template": "{{ 1 }}"}}, "cannot set 'chat_template'"),
        ({"template_options": {"messages": []}}, "cannot set 'messages'"),
        ({"template_options": {"enable_thinking": False}, "thinking": True}, "thinking switches thinking on"),
        ({"reasoning_effort": "high", "thinking": False}, "but thinking switches it off"),
        ({"reasoning_effort": "none", "thinking": True}, "but reasoning_effort switches it off"),
        ({"reasoning_effort": "huge"}, "must be one of"),
        ({"template_options": ["date"]}, "must be like"),
        ({"template_options": {"date": object()}}, "only what JSON can"),
        ({"continue_final_message": True}, "last message to be the assistant's"),
    ],
)
def test_an_option_that_could_have_no_effect_or_another_is_refused(options, message):
    with pytest.raises(RequestError, match=message):
        opening(SWITCH + "{% if chat_template %}{% endif %}", **options)
