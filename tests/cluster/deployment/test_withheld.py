from exo_jupyter.cluster.deployment.request_log import Withheld
from exo_jupyter.protocol.llm.requests import Emitted


def released(*steps):
    withheld = Withheld()
    for step in steps:
        withheld.follow(Emitted(**{"text": "", "held": "", "token": None, "seconds": 0.0} | step))
    return [(each.text, each.reasoning, each.held) for each in withheld.release()]


def test_held_reasoning_stays_reasoning():
    assert released({"held_reasoning": "<"}, {"held_reasoning": "</th"}) == [("", "</th", "")]


def test_an_unclosed_call_is_put_together_after_the_held_text():
    assert released({"unclosed": "<call>a</"}, {"held": "ST", "unclosed": "</b", "unclosed_at": 7}) == [
        ("ST<call>a</b", "", "")
    ]


def test_what_the_rank_has_released_is_not_released_again():
    assert released({"held": "a", "unclosed": "<call>"}, {"text": "a<call>"}) == []
