"""The work that a client asks of rank 0, and what comes back. The Manager passes both on as they are."""

import json
from collections.abc import Iterable, Mapping
from typing import Literal

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import Failure
from exo_jupyter.protocol.llm.interventions import CaptureSpec, EditSpec, Found, MetricSpec
from exo_jupyter.protocol.llm.kv_cache import CacheEnding, CacheNews, CacheWork, Compression, RowEdits
from exo_jupyter.protocol.llm.provenance import Provenance
from exo_jupyter.protocol.llm.sampling_params import Sampling
from exo_jupyter.protocol.llm.weights import WeightEnding, WeightWork
from exo_jupyter.protocol.model_spec import Layer, Site
from exo_jupyter.protocol.wire import Message, Record

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MOST_IN_ONE_BODY = 500_000  # tokens of an HTTP response, where each of top_logprobs counts as one

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
# An adapter's name, or "" for the base model. None: that of the held cache, or else the model's default.
AdapterChoice = str | None
RowShapes = tuple[tuple[Site, int, tuple[int, ...]], ...]  # by site and layer; for pairs, only the heads


class Text(Message, frozen=True):
    text: str


class TokenIds(Message, frozen=True):
    ids: tuple[int, ...]


class Conversation(Message, frozen=True):
    messages: str  # JSON: opaque until the template reads it
    tools: str = ""  # JSON: a list of OpenAI's tool schemas
    thinking: bool | None = None  # None: the model's default
    may_call: bool = True  # False: the model is told of the tools, but its reply is not read for calls
    reasoning_effort: ReasoningEffort | None = None
    template_options: str = ""  # JSON: an object of the template's variables


Prompt = Text | TokenIds | Conversation
Continuation = str | tuple[int, ...] | None


class Constraint(Record, frozen=True):
    """What an answer is held to."""

    option: Literal["schema", "regex", "choices"]
    text: str  # JSON, but for a regex


class Generate(Message, frozen=True):
    prompt: Prompt
    sampling: Sampling
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    schema: str = ""  # JSON: the JSON Schema that the answer must follow
    edits: tuple[EditSpec, ...] = ()
    reuse: bool = True  # whether it may start from a cached prefix, and leave one
    speculate: bool = True
    budget: Compression | None = None  # its cache is compressed as it grows
    cache: int | None = None  # a held cache to go on from, in place of `prompt`
    # The reply's first tokens, which are given. Their text is emitted with the first token that is sampled.
    begun: tuple[int, ...] = ()
    confirm: bool = False  # rank 0 sends Accepted as soon as it has checked the request
    leave_room: bool = False  # a prompt beyond `prompt_budget` is refused as too long
    capture: CaptureSpec | None = None  # answered by a Tracing, and by Founds as the tokens run
    adapter: AdapterChoice = None
    logit_bias: tuple[tuple[int | str, float], ...] = ()  # a string is the text of one token
    regex: str = ""  # like `schema`, it holds the answer. A request has at most one of these three
    choices: tuple[str, ...] = ()
    reports_end: bool = False  # an end token is emitted too, as a Token that `ends`
    prompt_ids: tuple[int, ...] = ()  # of a replay: they run, whatever the template makes of `prompt` today

    @property
    def constraint(self) -> Constraint | None:
        if self.choices:
            return Constraint("choices", json.dumps(self.choices))
        if self.regex:
            return Constraint("regex", self.regex)
        return Constraint("schema", self.schema) if self.schema else None


def prompt_budget(context: int, max_tokens: int | None) -> int:
    """The most tokens that a chat's prompt may have, if it can drop turns to leave room for the reply."""
    return context - (min(max_tokens, context // 2) if max_tokens else context // 4)


class Prefill(Message, frozen=True):
    cache: int
    prompt: Prompt
    edits: tuple[EditSpec, ...] = ()
    reuse: bool = True
    reply_from: int | None = None  # the tokens from this position on are a reply, and are edited as one
    adapter: AdapterChoice = None


class TraceRequest(Message, frozen=True):
    prompt: Prompt
    capture: CaptureSpec
    edits: tuple[EditSpec, ...] = ()
    logits: bool = True
    reply_from: int | None = None  # as in Prefill
    cache: int | None = None  # a held cache that the prompt goes on from, and that stays as it is
    revision: int | None = None  # refuse if that cache has changed since
    gradient: MetricSpec | None = None  # adds Founds for the captures' gradients, and at last "metric"
    adapter: AdapterChoice = None


class LensRequest(Message, frozen=True):
    """Asks for the logit lens. Answered by Found "tokens", "probs", "logits" and "ranks", in parts."""

    residuals: Tensor  # [rows, hidden]
    top_k: int  # the columns of each: the likeliest tokens, in order
    followed: tuple[int, ...] = ()  # or else these
    adapter: AdapterChoice = None


class Logits(Message, frozen=True):
    prompt: Prompt
    positions: tuple[int, ...] | None = None
    edits: tuple[EditSpec, ...] = ()
    adapter: AdapterChoice = None


class Score(Message, frozen=True):
    prompt: Prompt
    edits: tuple[EditSpec, ...] = ()
    adapter: AdapterChoice = None
    continuation: Continuation = None  # it follows the prompt, and only its tokens are scored
    reuse: bool = False  # as in Generate, for the prompt before a continuation


class Echo(Message, frozen=True):
    """Asks for a prompt as OpenAI's `echo` shows it. It leaves a prefix for the reply that may follow."""

    prompt: Text | TokenIds
    top_logprobs: int | None  # None: the model does not run, and there are no logprobs
    adapter: AdapterChoice = None


class Tokenize(Message, frozen=True):
    prompt: Prompt
    continues: bool = False  # a Text is read as it would be after other text


class CheckPrompts(Message, frozen=True):
    """Asks which prompts could not run, since they are empty or too long, say. Answered by Checked."""

    prompts: tuple[tuple[Prompt, Continuation], ...]
    for_replies: bool  # each then opens a turn, and needs room for a token after it
    has_budget: bool


class Detokenize(Message, frozen=True):
    ids: tuple[int, ...]


class Spell(Message, frozen=True):
    """Asks for the text of each token."""

    ids: tuple[int, ...]


class Outline(Message, frozen=True):
    pass


Work = (
    Generate
    | Prefill
    | Logits
    | Score
    | Echo
    | TraceRequest
    | LensRequest
    | Tokenize
    | CheckPrompts
    | Detokenize
    | Spell
    | Outline
    | CacheWork
    | WeightWork
)


class Accepted(Message, frozen=True):
    """The first output of a Generate with `confirm`: its prompt fits, and its options are valid."""


class Resolved(Message, frozen=True):
    """What rank 0 has made of a request for a reply or a trace: with the request, all that a record needs."""

    provenance: Provenance
    ids: Tensor  # of the prompt, after those of a held cache
    adapter: str
    cache_length: int = 0
    cache_flaw: str = ""  # why the cache's tokens would not make that cache again, as a clause
    # A reply's options, with the model's defaults filled in.
    sampling: Sampling | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    budget: Compression | None = None


class Prefilled(Message, frozen=True):
    """How much of the prompt has passed through every rank."""

    done: int
    total: int
    cached: int = 0  # tokens that were reused rather than run


class Token(Record, frozen=True):
    id: int
    piece: str
    logprob: float
    alternatives: tuple["Token", ...] = ()
    ends: bool = False  # it ends the reply or, as an alternative, would have
    fragment: bytes = b""  # its bytes, if it holds part of a character, which `piece` has as U+FFFD

    @property
    def utf8(self) -> bytes:
        return self.fragment or self.piece.encode()


def token_bytes(ids: Iterable[int], pieces: Iterable[str], fragments: Mapping[int, bytes]) -> list[bytes]:
    """The bytes of each token, given the `Token.fragment` of those that have one."""
    return [fragments.get(token) or piece.encode() for token, piece in zip(ids, pieces, strict=True)]


class CalledTool(Record, frozen=True):
    """A call of a tool, whole. With `error`, the model's text could not be read as one: nothing may run."""

    id: str
    name: str
    arguments: str  # a JSON object
    raw: str  # as the model wrote it
    error: str = ""


class Emitted(Message, frozen=True):
    """What one step added to a reply."""

    text: str = ""
    held: str = ""  # all text now held back as a possible stop string or marker; see HeldText
    token: Token | None = None  # None for an end token, and for the release of held text
    seconds: float = 0.0  # since this request's previous Emitted, or its arrival
    reasoning: str = ""
    calls: tuple[CalledTool, ...] = ()
    # More that is held back: reasoning, and a tool call that is not closed yet. A call can be long, so
    # only its news is sent: it is now the first `unclosed_at` characters of what it was, then `unclosed`.
    held_reasoning: str = ""
    unclosed: str = ""
    unclosed_at: int = 0
    unclosed_is_reasoning: bool = False  # the call is in open reasoning, and may be only a draft
    # Since the previous Emitted.
    preemptions: int = 0
    drafted: int = 0  # guesses
    accepted: int = 0


class Rows(Message, frozen=True):
    """Part of an array that is too large to gather on one rank: `values[i]` is its row `indices[i]`."""

    total: int
    indices: tuple[int, ...]
    values: Tensor


class Tracing(Message, frozen=True):
    """Says what a trace's arrays will hold, and precedes them."""

    tokens: tuple[int, ...]
    pieces: tuple[str, ...]
    positions: tuple[int, ...]  # of each row; empty for a reply, whose length is not known yet
    layers: tuple[int, ...]
    n_layers: int
    unserved: dict[Site, dict[int, str]]  # why layers that nobody named were left out
    fragments: dict[int, bytes] = {}  # by id, as in a Token
    revision: int | None = None  # of the cache that it goes on from
    nbytes: int = 0  # of the arrays for `positions`
    shapes: RowShapes = ()  # of a reply's captures, for which no row may come
    is_edited: bool = False  # whether the first row has edits that a held cache remembers
    adapter: str = ""  # that it runs with; empty for the base model


class Notice(Message, frozen=True):
    """From the Manager: a rank was lost, and the request will go on once the model is back."""

    message: str


class Converted(Message, frozen=True):
    ids: Tensor | None = None  # not a tuple, since millions would hold up every process on their way
    text: str = ""
    pieces: tuple[str, ...] = ()
    fragments: dict[int, bytes] = {}  # by id, as in a Token


class Echoed(Message, frozen=True):
    ids: tuple[int, ...]
    text: str
    cached: int = 0  # as in Prefilled
    # The rest is for logprobs. There is a row for each token but the first.
    logprobs: Tensor | None = None  # [rows, 1 + top_logprobs]: the token's, then its alternatives'
    alternatives: Tensor | None = None  # [rows, top_logprobs]: ids, the likeliest first
    pieces: dict[int, str] = {}  # by id
    fragments: dict[int, bytes] = {}  # by id, as in a Token


class Checked(Message, frozen=True):
    refusals: dict[int, Failure]  # by the index of the prompt


class Outlined(Message, frozen=True):
    layers: tuple[Layer, ...]
    settings: dict[str, str]  # a digest of each
    settings_v1: str  # one of the whole config, as cache files of version 1 have it
    right_in_v1: bool  # whether the release that wrote those is known to have computed this model as now
    config: str = "{}"  # JSON, as in `Description.config`
    logit_cap: float = 0.0  # the soft cap on the logits that its config states; 0 for none
    tokenizer: str = ""  # a digest of its files, and of the chat templates
    generation: str = ""  # and one of its defaults for generating


class Finished(Message, frozen=True):
    reason: FinishReason


Ending = (
    Finished | Converted | Checked | Echoed | Outlined | CacheEnding | WeightEnding | Failure
)  # every request has exactly one
Output = (
    Accepted
    | Resolved
    | Prefilled
    | Emitted
    | Rows
    | Tracing
    | Found
    | RowEdits
    | CacheNews
    | Notice
    | Ending
)
