"""Decides which turns go into the prompt, once a conversation has outgrown the context."""

import bisect
import functools
import math
from dataclasses import replace

from exo_jupyter.client.arguments import TurnOptions
from exo_jupyter.client.chat.history import History, Message
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.config.chat_messages import conversation_of
from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from exo_jupyter.protocol.llm.requests import prompt_budget
from exo_jupyter.protocol.units import counted


class ContextFullError(RequestError):
    """A conversation is too long, and may drop no turn. `problem` lets a magic add its own remedy."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem} {remedy}", code=CONTEXT_LENGTH_EXCEEDED)
        self.problem = problem


def unchanged(model: ModelProxy, history: History, settings: TurnOptions) -> History:
    """What `fitted` would give if no further turn must go, found without asking the ranks."""
    still_holds = history.left_out and settings.may_drop and history.context == model.info().context
    return history if still_holds else replace(history, left_out=0)


def fitted(model: ModelProxy, history: History, settings: TurnOptions) -> History:
    """`history` without the oldest turns that do not fit, as the ranks count them; else RequestError.

    Leaving a turn out changes the prompt's start, after which all of it must be read again. So when it is
    needed, half of the room for earlier turns is freed at once.
    """
    context = model.info().context
    if not settings.may_drop:
        if (tokens := len(model.tokenize(settings.prompt(history.messages)))) >= context:
            raise ContextFullError(
                f"The conversation has grown to {tokens:,} tokens, and the context holds {context:,}.",
                'Shorten the message, start again with chat.clear(), or pass overflow="drop".',
            )
        return replace(history, left_out=0)
    budget = prompt_budget(context, settings.generation.get("max_tokens"))
    first, last = history.left_out if history.context == context else 0, max(len(history.starts) - 1, 0)

    @functools.cache
    def size(left_out: int) -> float:
        prompt = replace(history, left_out=left_out).prompt
        is_counted = left_out == last or can_travel(prompt)
        return len(model.tokenize(settings.prompt(prompt))) if is_counted else math.inf

    if size(first) > budget:
        if size(last) >= context:
            raise RequestError(
                f"This turn alone, with the system prompt and the tools, has {size(last):,} tokens, and the "
                f"context holds {context:,}. Shorten the message, or what the tools return.",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        target = (size(last) + budget) / 2
        first += bisect.bisect_left(range(first, last), True, key=lambda turns: size(turns) <= target)
    return replace(history, left_out=first, context=context)


def left_out_note(history: History) -> str:
    return (
        f"The model no longer sees the first {counted(history.left_out, 'turn')}: "
        f"the conversation has outgrown its context of {history.context:,} tokens."
    )


def can_travel(prompt: list[Message]) -> bool:
    """Whether a request can hold `prompt`. A history may be longer than that."""
    try:
        conversation_of(prompt)
    except RequestError:
        return False
    return True
