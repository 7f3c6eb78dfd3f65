"""Which turns go into the prompt, once a conversation has outgrown the context."""

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from exo_jupyter.client.arguments import TurnOptions
from exo_jupyter.client.chat.history import History, Message
from exo_jupyter.config.chat_messages import conversation_of
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.units import counted

if TYPE_CHECKING:
    from exo_jupyter.client.model import Model


class ContextFullError(RequestError):
    """Internal: lets a magic name its own remedy."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem} {remedy}")
        self.problem = problem


def fitted(model: "Model", history: History, settings: TurnOptions) -> History:
    """Raises RequestError if it cannot be made to fit."""

    def count(messages: list[Message]) -> int:
        return len(model.tokenize(messages, **settings.template))

    if settings.may_drop:
        return _shortened(history, count, model.context, settings.generation.get("max_tokens"))
    return _whole(history, count, model.context)


def _shortened(
    history: History, count: Callable[[list[Message]], int], context: int, max_tokens: int | None
) -> History:
    """Leaving a turn out changes the prompt's start, after which all of it must be read again.

    So when it is needed, half of the room for earlier turns is freed at once.
    """
    budget = context - (min(max_tokens, context // 2) if max_tokens else context // 4)
    first, last = history.left_out if history.context == context else 0, max(len(history.starts) - 1, 0)

    @functools.cache
    def size(left_out: int) -> float:
        prompt = replace(history, left_out=left_out).prompt
        return count(prompt) if left_out == last or _can_travel(prompt) else math.inf

    if size(first) > budget:
        if size(last) >= context:
            raise RequestError(
                f"This turn alone, with the system prompt and the tools, has {size(last):,} tokens, and the "
                f"context holds {context:,}. Shorten the message, or what the tools return."
            )
        target = (size(last) + budget) / 2
        first += bisect.bisect_left(range(first, last), True, key=lambda turns: size(turns) <= target)
    return replace(history, left_out=first, context=context)


def _whole(history: History, count: Callable[[list[Message]], int], context: int) -> History:
    if (tokens := count(history.messages)) >= context:
        raise ContextFullError(
            f"The conversation has grown to {tokens:,} tokens, and the context holds {context:,}.",
            'Shorten the message, start again with chat.clear(), or pass overflow="drop".',
        )
    return replace(history, left_out=0)


def left_out_note(history: History) -> str:
    return (
        f"The model no longer sees the first {counted(history.left_out, 'turn')}: "
        f"the conversation has outgrown its context of {history.context:,} tokens."
    )


def _can_travel(prompt: list[Message]) -> bool:
    """A history may be longer than any request can be."""
    try:
        conversation_of(prompt)
    except RequestError:
        return False
    return True
