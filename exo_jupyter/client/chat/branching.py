"""Makes an answer go on from another token than the one which was sampled.

The stem is the old answer up to and with the chosen token. The ranks write the rest.
"""

import re
from dataclasses import replace

import numpy as np

from exo_jupyter.client.arguments import TurnOptions
from exo_jupyter.client.chat.history import Origin
from exo_jupyter.client.reply import Alternative, Reply, Usage, end_tokens, fragments
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import FinishReason

_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # as one token, such as </think> or [TOOL_CALLS]
_PARTS = {
    "model": "model",
    "system": "system prompt",
    "template": "tools, thinking or template options",
    "adapter": "adapter",
    "edits": "edits",
    "budget": "budget",
}
SCHEMA_REFUSAL = "The answer has to follow a schema, a regex or choices, so no other token can be chosen."


def check_origin(then: Origin, now: Origin) -> None:
    """Refuse a branch if the chat has changed, since its kept tokens were scored as it was `then`."""
    if changed := [words for name, words in _PARTS.items() if getattr(then, name) != getattr(now, name)]:
        raise RequestError(
            f"The chat's {' and '.join(changed)} changed after this answer was written, so its alternatives "
            "no longer hold. Regenerate it, or edit its question, and choose then."
        )
    if then.settings.is_constrained or now.settings.is_constrained:
        raise RequestError(SCHEMA_REFUSAL)


def check_choice(reply: Reply, choice: Alternative) -> None:
    if choice.token not in end_tokens(reply) and _MARKER.fullmatch(choice.piece):
        raise RequestError(
            f"{choice.piece} is a marker of the chat's format, not text. Choose another token."
        )


def check_place(model: ModelProxy, reply: Reply, position: int, max_tokens: int | None) -> None:
    if max_tokens and position >= max_tokens:
        raise RequestError(
            f"This is token {position + 1:,} of the answer, and max_tokens is {max_tokens:,}. Raise it first."
        )
    _parts(model, reply, position, "")


def stem_of(
    model: ModelProxy, reply: Reply, position: int, choice: Alternative, settings: TurnOptions
) -> Reply:
    """`reply` up to the token at `position`, with `choice` in its place.

    An end token finishes it, and so does the limit.
    """
    max_tokens = settings.generation.get("max_tokens")
    check_choice(reply, choice)
    check_place(model, reply, position, max_tokens)
    ends = choice.token in end_tokens(reply)
    added = [] if ends else [choice]
    tokens = reply.tokens[:position] + [each.token for each in added]
    # The last token may hold only part of a character, which the next ones complete.
    reasoning, text = _parts(model, reply, position, model.detokenize(tokens).rstrip("\ufffd"))
    reason: FinishReason | None = "stop" if ends else "length" if len(tokens) == max_tokens else None
    if reason and (cuts := [text.index(stop) for stop in settings.stops if stop in text]):
        text, reason = text[: min(cuts)], "stop"  # the ranks would see to that, but are not asked
    return Reply(
        text=text,
        reasoning=reasoning,
        tokens=tokens,
        pieces=reply.pieces[:position] + [each.piece for each in added],
        logprobs=np.array([*reply.logprobs[:position], *(each.logprob for each in added)], np.float32),
        top_logprobs=reply.top_logprobs[: len(tokens)],
        seed=reply.seed,
        finish_reason=reason,
        usage=replace(reply.usage, completion_tokens=len(tokens)),
        stats=reply.stats,
        _end_tokens=end_tokens(reply),
        _fragments=fragments(reply),
    )


def grafted(stem: Reply, rest: Reply) -> Reply:
    """The whole answer. `rest` has the tokens after the stem's and, once any came, the text of both."""
    whole = rest if rest.tokens or rest.text or rest.reasoning or rest.finish_reason == "stop" else stem
    prompt_tokens = stem.usage.prompt_tokens
    tokens = stem.tokens + rest.tokens
    return replace(
        rest,
        text=whole.text,
        reasoning=whole.reasoning,
        tokens=tokens,
        pieces=stem.pieces + rest.pieces,
        logprobs=np.concatenate([stem.logprobs, rest.logprobs]),
        top_logprobs=stem.top_logprobs + rest.top_logprobs,
        usage=Usage(prompt_tokens, min(rest.usage.cached_tokens, prompt_tokens), len(tokens)),
        _end_tokens=end_tokens(stem) | end_tokens(rest),
        _fragments=fragments(stem) | fragments(rest),
    )


def _parts(model: ModelProxy, reply: Reply, position: int, written: str) -> tuple[str, str]:
    """The reasoning and the text in `written`, found by where the old ones lie among the markers."""
    whole = model.detokenize(reply.tokens)
    start, end = (len(model.detokenize(reply.tokens[:count])) for count in (position, position + 1))
    reasoning_at = whole.find(reply.reasoning)
    text_at = whole.find(reply.text, reasoning_at + len(reply.reasoning))

    def holds(part: str, at: int) -> bool:
        return bool(part) and 0 <= at < max(end, start + 1) and start < at + len(part)

    if holds(reply.text, text_at):
        return reply.reasoning, written[min(start, text_at) :]
    if holds(reply.reasoning, reasoning_at):
        return written[min(start, reasoning_at) :], ""
    raise RequestError(
        "That token belongs to a marker or a tool call. Choose one in the text or the reasoning."
    )
