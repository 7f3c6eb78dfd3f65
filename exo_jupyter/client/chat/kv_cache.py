"""A conversation as a KVCache."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from exo_jupyter.client.arguments import TurnOptions
from exo_jupyter.client.chat import truncation
from exo_jupyter.client.chat.history import History
from exo_jupyter.client.chat.turn import Turn
from exo_jupyter.client.interventions.edits import packed
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.protocol.errors import ExoError, RequestError

if TYPE_CHECKING:
    from exo_jupyter.client.model import Model


class Passage(NamedTuple):
    """A conversation's tokens. Edits tell a prompt from its reply, and hooks draw from the reply's seed."""

    tokens: list[int]
    reply_from: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class ChatCache:
    model: "Model"
    passage: Passage
    edits: Any
    cache: KVCache

    def is_of(self, model: "Model", passage: Passage, edits: object) -> bool:
        if (model, passage) == (self.model, self.passage) and edits is self.edits:
            with contextlib.suppress(ExoError):  # it was freed, or lost with a rank
                self.cache._examine()
                return True
        return False


def snapshot(model: "Model", passage: Passage, settings: TurnOptions, last: ChatCache | None) -> ChatCache:
    """`last` is kept while it holds, so that what is done to `chat.cache` can be read from `chat.cache`."""
    edits, reuse = settings.generation.get("edits"), settings.generation.get("reuse", True)
    if last and last.is_of(model, passage, edits):
        return last
    cache = model._prefill(passage.tokens, packed(edits, passage.seed), reuse, passage.reply_from)
    return ChatCache(model, passage, edits, cache)


def as_run(turn: Turn) -> Passage:
    """Exactly what the model last read and wrote, which the template may render otherwise."""
    last = turn.rounds[-1]
    prompt, reply = turn.model.tokenize(last.before.prompt, **turn.settings.template), last.reply
    return Passage(prompt + reply.tokens, len(prompt), reply.seed)


def as_rendered(model: "Model", history: History, settings: TurnOptions) -> Passage:
    """Up to the end of the last answer's text, or else to where the next answer begins."""
    if not history.entries:
        raise RequestError("The chat is empty, so it has no cache. Send a message first.")
    *earlier, last = truncation.fitted(model, history, settings).prompt
    if last["role"] == "assistant" and "tool_calls" not in last:
        last = {"role": "assistant", "content": last["content"], "continue": True}
    return Passage(model.tokenize([*earlier, last], **settings.template))
