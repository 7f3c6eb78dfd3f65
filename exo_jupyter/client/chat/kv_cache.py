"""Makes `Chat.cache`: a conversation's tokens, read into a KVCache."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

from exo_jupyter.client.arguments import TurnOptions
from exo_jupyter.client.chat import truncation
from exo_jupyter.client.chat.history import History
from exo_jupyter.client.chat.turn import Turn
from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.edit_specs import Packed, packed
from exo_jupyter.client.kv_cache.cache import KVCache, prefill
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.protocol.errors import ExoError, RequestError
from exo_jupyter.protocol.llm.kv_cache import Compress, Compression
from exo_jupyter.protocol.llm.requests import AdapterChoice


class Passage(NamedTuple):
    """A conversation's tokens. Edits tell a prompt from its reply, and hooks draw from the reply's seed."""

    tokens: list[int]
    reply_from: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class ChatCache:
    recipe: tuple[object, ...]  # all that decides what it holds
    cache: KVCache


def snapshot(model: ModelProxy, passage: Passage, settings: TurnOptions, last: ChatCache | None) -> ChatCache:
    """A cache of `passage`. It is `last` while that holds, so changes to `chat.cache` can be read back."""
    budget, reuse = settings.budget, settings.generation.get("reuse", True)
    recipe = model.known.name, model.settled().identity, passage, settings.adapter, settings.edits, budget
    if last and last.recipe == recipe:
        with contextlib.suppress(ExoError):  # it was freed, or lost with a rank or with its load
            inner(last.cache).examine()
            return last
    edits = packed(settings.edits, passage.seed)
    if budget:
        cache = _within_budget(model, passage, settings.adapter, edits, budget)
    else:
        reply_from = passage.reply_from or len(passage.tokens)
        cache = prefill(model, passage.tokens, settings.adapter, edits, reuse, reply_from)
    inner(cache).copied_at = inner(cache).examine().revision
    return ChatCache(recipe, cache)


def _within_budget(
    model: ModelProxy, passage: Passage, adapter: AdapterChoice, edits: Packed, budget: Compression
) -> KVCache:
    """Reads `passage`, and compresses it wherever rank/llm/generate.py does, so the same rows stay."""
    tokens, context, keep = passage.tokens, model.info().context, max(budget.keep)
    prompt = passage.reply_from or len(tokens)
    length = rows = min(prompt, context)  # read so far, and held by the fullest head
    cache = prefill(model, tokens[:length], adapter, edits, False, prompt)
    try:
        while length < len(tokens) or length == prompt:
            inner(cache).change(Compress(inner(cache).key, budget, None))
            rows = min(rows, keep)
            most, end = (
                (context, prompt) if length < prompt else (keep + budget.interval(context), len(tokens))
            )
            if not (more := tokens[length : min(length + most - rows, end)]):
                break
            inner(cache).append(more, "last", edits, prompt)
            length, rows = length + len(more), rows + len(more)
    except BaseException:  # a traceback would keep it alive
        inner(cache).release()
        raise
    return cache


def can_repeat(model: ModelProxy, turn: Turn) -> bool:
    """Whether `model` is the one that ran `turn`, in whichever load, and has room for it."""
    now, last = model.info(), turn.rounds[-1]
    usage = last.reply.usage
    fits = usage.prompt_tokens + usage.completion_tokens <= now.context or bool(last.origin.budget)
    return fits and last.origin.model in (now.identity, "")  # it has none yet if it waits for a load


def as_run(turn: Turn, model: ModelProxy | None = None) -> Passage:
    """The tokens that the model last read and wrote, exactly. The template may render them otherwise."""
    last = turn.rounds[-1]
    prompt, reply = (model or turn.model).tokenize(turn.settings.prompt(last.before.prompt)), last.reply
    return Passage(prompt + reply.tokens, len(prompt), reply.seed)


def as_rendered(model: ModelProxy, history: History, settings: TurnOptions) -> Passage:
    """The template's tokens up to the end of the last answer's text, or else to the next answer's start."""
    if not history.entries:
        raise RequestError("The chat is empty, so it has no cache. Send a message first.")
    *earlier, last = truncation.fitted(model, history, settings).prompt
    if last["role"] == "assistant" and "tool_calls" not in last:
        last = {"role": "assistant", "content": last["content"], "continue": True}
    return Passage(model.tokenize(settings.prompt([*earlier, last])))
