"""Makes an answer go on from another token than the one which was sampled.

The stem is the old answer up to and with the chosen token. The ranks write the rest.
"""

import re
from dataclasses import replace

import numpy as np

from exo_jupyter.client.chat.history import Origin
from exo_jupyter.client.reply import Alternative, Reply, Usage, end_tokens, fragments
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.protocol.errors import RequestError

_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # as one token, such as </think> or [TOOL_CALLS]
_PARTS = {"model": "model", "system": "system prompt", "template": "tools or thinking", "edits": "edits"}


def check_origin(then: Origin, now: Origin) -> None:
    """Refuse a branch if the chat has changed, since its kept tokens were scored as it was `then`."""
    if changed := [words for name, words in _PARTS.items() if getattr(then, name) != getattr(now, name)]:
        raise RequestError(
            f"The chat's {' and '.join(changed)} changed after this answer was written, so its alternatives "
            "no longer hold. Regenerate it, or edit its question, and choose then."
        )


def stem_of(model: ModelProxy, reply: Reply, position: int, choice: Alternative) -> Reply:
    """`reply` up to the token at `position`, with `choice` in its place. An end token finishes it."""
    ends = choice.token in end_tokens(reply)
    if not ends and _MARKER.fullmatch(choice.piece):
        raise RequestError(
            f"{choice.piece} is a marker of the chat's format, not text. Choose another token."
        )
    added = [] if ends else [choice]
    tokens = reply.tokens[:position] + [each.token for each in added]
    reasoning, text = _parts(model, reply, position, model.detokenize(tokens))
    if not ends and (text or reasoning).endswith("\ufffd"):
        raise RequestError(
            "That token holds only part of a character, so no text ends there. Choose another."
        )
    return Reply(
        text=text,
        reasoning=reasoning,
        tokens=tokens,
        pieces=reply.pieces[:position] + [each.piece for each in added],
        logprobs=np.array([*reply.logprobs[:position], *(each.logprob for each in added)], np.float32),
        top_logprobs=reply.top_logprobs[: len(tokens)],
        seed=reply.seed,
        finish_reason="stop" if ends else None,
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
