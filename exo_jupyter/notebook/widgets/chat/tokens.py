"""Gives the page an answer's tokens, with those that share a character together, and their alternatives."""

import math
from collections.abc import Sequence
from typing import Any

from exo_jupyter.client.chat import branching
from exo_jupyter.client.reply import Alternative, Reply, alternative_bytes, end_tokens, reply_bytes
from exo_jupyter.display.clusters import clusters, label
from exo_jupyter.notebook.widgets.live_widget import Json
from exo_jupyter.protocol.errors import RequestError

Cluster = list[Any]  # its text, and then the probability of each of its tokens
_UNSETTLED = 4  # last clusters, which a token may join: three bytes of a character, and the one before


def probability(logprob: float) -> float | None:
    return None if math.isnan(logprob) else float(f"{math.exp(logprob):.3g}")


def extended(known: list[Cluster], tokens: Sequence[bytes], logprobs: Sequence[float]) -> list[Cluster]:
    """The clusters of `tokens`, given those of a beginning of them."""
    settled = known[:-_UNSETTLED]
    first = sum(map(len, settled)) - len(settled)
    return settled + [
        [text, *map(probability, logprobs[first + start : first + stop])]
        for start, stop, text in clusters(tokens[first:])
    ]


def clusters_of(reply: Reply, stops: Sequence[str]) -> list[Cluster]:
    """Without the text that a stop string has cut from the answer."""
    found = extended([], reply_bytes(reply), reply.logprobs.tolist())
    if not (found and stops and reply.finish_reason == "stop"):
        return found
    whole = "".join(text for text, *_ in found)
    last = len(whole) - len(found[-1][0])  # the reply ends with the token that completes the stop string
    places = [whole.find(stop, max(0, last - len(stop) + 1)) for stop in stops]
    excess = len(whole) - min((at for at in places if at >= 0), default=len(whole))
    while excess:
        text, *probabilities = found.pop()
        if len(text) > excess:
            return [*found, [text[:-excess], *probabilities]]
        excess -= len(text)
    return found


def choices_json(reply: Reply, position: int) -> Json:
    """The alternatives at `position`, and the tokens that share its character."""
    tokens = reply_bytes(reply)
    start, stop, _ = next(each for each in clusters(tokens) if position < each.stop)
    before = b"".join(tokens[start:position])
    members = [
        {"position": at, "label": label(tokens[at]), "probability": probability(reply.logprobs[at])}
        for at in range(start, stop)
    ]
    choices = [
        {
            "token": each.token,
            "label": label(before + alternative_bytes(reply, each)),
            "probability": probability(each.logprob),
            "isChosen": each.token == reply.tokens[position],
            "ends": each.token in end_tokens(reply),
            "refusal": _refusal(reply, each),
        }
        for each in reply.top_logprobs[position]
    ]
    return {"members": members, "choices": choices}


def _refusal(reply: Reply, choice: Alternative) -> str:
    try:
        branching.check_choice(reply, choice)
    except RequestError as error:
        return str(error)
    return ""
