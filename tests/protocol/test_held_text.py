from exo_jupyter.protocol.llm.held_text import HeldText
from exo_jupyter.protocol.llm.requests import Emitted


def released(*steps):
    outputs = [Emitted(**step) for step in steps]
    rest = HeldText(outputs).release()
    assert HeldText([*outputs, *rest]).release() == []  # as the client finds after the Manager's release
    return [(each.text, each.reasoning, each.held) for each in rest]


def test_held_reasoning_stays_reasoning():
    assert released({"held_reasoning": "<"}, {"held_reasoning": "</th"}) == [("", "</th", "")]


def test_an_unclosed_call_is_put_together_after_the_held_text():
    assert released({"unclosed": "<call>a</"}, {"held": "ST", "unclosed": "</b", "unclosed_at": 7}) == [
        ("ST<call>a</b", "", "")
    ]


def test_what_the_rank_has_released_is_not_released_again():
    assert released({"held": "a", "unclosed": "<call>"}, {"text": "a<call>"}) == []
