"""Finds an answer's tokens and their alternatives afterwards, where that gives the numbers that it had."""

import hashlib
import json
from dataclasses import replace

import msgspec
import numpy as np

from exo_jupyter.client.arguments import generate_request
from exo_jupyter.client.chat.history import Entry, History, Origin, SavedAnswer
from exo_jupyter.client.reply import Reply, Stats, Usage, end_tokens, fragments
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.stream import Stream
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Converted, Spell

ALTERNATIVES = 8  # for each token
_ROUNDING = 0.05  # of a logprob: a token that is read with a prompt may round otherwise than when decoded
# A nearly certain token's logprob is about minus what all others share, so it must agree in proportion.
_ROUNDING_SHARE, _RESOLUTION = 0.25, 1e-5
_REMEDY = "Edit its question and ask again to get an answer that has them."


def record_of(entry: Entry) -> SavedAnswer:
    if entry.saved:
        return entry.saved
    if not (entry.reply and entry.origin):
        raise RequestError(f"This answer came as text, so its tokens are not known. {_REMEDY}")
    reply, origin = entry.reply, entry.origin
    return SavedAnswer(
        model=origin.model,
        source=origin.source,
        revision=origin.revision,
        adapter_digest=origin.adapter_digest,
        prompt=_digest(origin),
        prompt_tokens=reply.usage.prompt_tokens,
        left_out=origin.left_out,
        edits=len(origin.edits),
        has_budget=bool(origin.budget),
        has_schema=origin.settings.is_constrained,
        thinking=origin.template["thinking"],
        stop=origin.settings.stops,
        seed=reply.seed,
        tokens=reply.tokens,
        logprobs=[min(round(each, 6), 0.0) for each in reply.logprobs.tolist()],
    )


def reply_of(model: ModelProxy, entry: Entry) -> Reply:
    """An answer's reply. For one from a file, `model` spells its tokens."""
    if entry.reply:
        return entry.reply
    saved, message = record_of(entry), entry.message
    _check_model(model, saved.model)
    text, reasoning = message["content"], message.get("reasoning_content", "")
    written = model.detokenize(saved.tokens)
    if not all(each.strip() in written for each in (text, reasoning)):
        raise RequestError(f"This answer's text is not that of the tokens which were saved. {_REMEDY}")
    spelt = model.ask(Spell(tuple(saved.tokens)), Converted)
    return Reply(
        text=text,
        reasoning=reasoning,
        tokens=saved.tokens,
        pieces=list(spelt.pieces),
        logprobs=np.array(saved.logprobs, np.float32),
        top_logprobs=[[] for _ in saved.tokens],
        seed=saved.seed,
        finish_reason=None if entry.ending == "failed" else entry.ending or "stop",
        usage=Usage(saved.prompt_tokens, 0, len(saved.tokens)),
        stats=Stats(0, 0, 0),
        _fragments=spelt.fragments,
    )


def check_saved(saved: SavedAnswer, now: Origin, before: History) -> None:
    """Refuse unless an answer from a file was written as one to `before` would be `now`."""
    if saved.edits or saved.has_budget:
        raise RequestError(
            f"This answer was written with {'edits' if saved.edits else 'a budget'}, which its file does not "
            f"hold, so its alternatives cannot be computed. {_REMEDY}"
        )
    differences = {
        "another system prompt, other tools, other template options or another adapter": saved.prompt
        != _digest(now),
        "other turns before it": saved.left_out >= max(len(before.starts), 1),
        "no edits": bool(now.edits),
        "no budget": bool(now.budget),
        "another schema": saved.has_schema != now.settings.is_constrained,
    }
    if found := [words for words, differs in differences.items() if differs]:
        raise RequestError(
            f"This answer was written with {' and '.join(found)}, so its alternatives cannot be computed. "
            "Give the chat what it had then, or edit the question and ask again."
        )


def with_alternatives(
    model: ModelProxy, before: History, reply: Reply, origin: Origin, position: int
) -> Reply:
    """`reply` with the alternatives at `position`, for which the ranks run its request again up to there."""
    _check_model(model, origin.model)
    messages = replace(before, left_out=origin.left_out).with_system(origin.system).prompt

    def next_token(**more: object) -> Reply:
        one = {"seed": reply.seed, "max_tokens": 1, "top_logprobs": ALTERNATIVES, **more}
        request, hooks = generate_request(messages, **origin.settings.generation | one)
        request = msgspec.structs.replace(request, begun=tuple(reply.tokens[:position]))
        return Stream(model, request, hooks, None).result()

    again, ends = next_token(), end_tokens(reply)
    if not again.tokens:  # it drew an end token, and those come without alternatives
        again = next_token(ignore_eos=True)
        ends |= set(again.tokens)
    if not _agrees(reply, position, again):
        raise RequestError(
            "The model no longer gives this token the probability that it had, so its alternatives would be "
            f"wrong. An edit or the prompt has changed, as a template's date does. {_REMEDY}"
        )
    top = [*reply.top_logprobs[:position], again.top_logprobs[0], *reply.top_logprobs[position + 1 :]]
    known = fragments(reply) | fragments(again)
    return replace(reply, top_logprobs=top, _end_tokens=ends | end_tokens(again), _fragments=known)


def _agrees(reply: Reply, position: int, again: Reply) -> bool:
    if not again.tokens or again.usage.prompt_tokens != reply.usage.prompt_tokens:
        return False
    top, was = again.top_logprobs[0], float(reply.logprobs[position])
    known = {each.token: each.logprob for each in top} | {again.tokens[0]: float(again.logprobs[0])}
    if (now := known.get(reply.tokens[position])) is None:
        return was <= top[-1].logprob + _ROUNDING
    return abs(now - was) <= min(_ROUNDING, _ROUNDING_SHARE * -min(now, was) + _RESOLUTION)


def _check_model(model: ModelProxy, identity: str) -> None:
    if model.settled().identity != identity:
        raise RequestError(
            f"This answer is another model's than {model.known.name!r}, or that was loaded with other files "
            f"or numerics, so it cannot give the answer's probabilities. {_REMEDY}"
        )


def _digest(origin: Origin) -> str:
    adapter = [] if origin.adapter is None else [origin.adapter]  # so that earlier files' digests hold
    facts = json.dumps([origin.system, origin.template, *adapter], sort_keys=True)
    return hashlib.sha256(facts.encode()).hexdigest()[:16]
