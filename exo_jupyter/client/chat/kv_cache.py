"""Makes `Chat.cache`: a conversation's tokens, read into a KVCache."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from exo_jupyter.client.arguments import TurnOptions
from exo_jupyter.client.chat import truncation
from exo_jupyter.client.chat.history import History
from exo_jupyter.client.chat.turn import Turn
from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.edits import packed
from exo_jupyter.client.kv_cache.cache import KVCache, prefill
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.protocol.errors import ExoError, RequestError


class Passage(NamedTuple):
    """A conversation's tokens. Edits tell a prompt from its reply, and hooks draw from the reply's seed."""

    tokens: list[int]
    reply_from: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class ChatCache:
    model: ModelProxy
    passage: Passage
    edits: Any
    cache: KVCache


def snapshot(model: ModelProxy, passage: Passage, settings: TurnOptions, last: ChatCache | None) -> ChatCache:
    """A cache of `passage`. It is `last` while that holds, so changes to `chat.cache` can be read back."""
    edits, reuse = settings.generation.get("edits"), settings.generation.get("reuse", True)
    if last and (last.model.target, last.passage) == (model.target, passage) and last.edits is edits:
        with contextlib.suppress(ExoError):  # it was freed, or lost with a rank
            inner(last.cache).examine()
            return last
    cache = prefill(model, passage.tokens, packed(edits, passage.seed), reuse, passage.reply_from)
    inner(cache).copied_at = inner(cache).examine().revision
    return ChatCache(model, passage, edits, cache)


def as_run(turn: Turn) -> Passage:
    """The tokens that the model last read and wrote, exactly. The template may render them otherwise."""
    last = turn.rounds[-1]
    prompt, reply = turn.model.tokenize(turn.settings.prompt(last.before.prompt)), last.reply
    return Passage(prompt + reply.tokens, len(prompt), reply.seed)


def as_rendered(model: ModelProxy, history: History, settings: TurnOptions) -> Passage:
    """The template's tokens up to the end of the last answer's text, or else to the next answer's start."""
    if not history.entries:
        raise RequestError("The chat is empty, so it has no cache. Send a message first.")
    *earlier, last = truncation.fitted(model, history, settings).prompt
    if last["role"] == "assistant" and "tool_calls" not in last:
        last = {"role": "assistant", "content": last["content"], "continue": True}
    return Passage(model.tokenize(settings.prompt([*earlier, last])))
