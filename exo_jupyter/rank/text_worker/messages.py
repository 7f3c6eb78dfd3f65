"""Messages between rank 0 and its text worker."""

import msgspec

from exo_jupyter.protocol.errors import Failure
from exo_jupyter.protocol.llm.requests import Constraint, Conversation, Detokenize, Spell, Text, Tokenize
from exo_jupyter.protocol.wire import Message, Record
from exo_jupyter.text.decoding import DecodingTable
from exo_jupyter.text.parsing.reply_format import ReplyFormat


class Load(Record, frozen=True):
    """The first message to a worker. Answered by Loaded, with the number 0."""

    folder: str
    model_type: str
    vocab_size: int
    trust_remote_code: bool
    adapter: str | None = None  # a folder whose tokenizer and templates come before those of `folder`


class Loaded(Record, frozen=True):
    """What rank 0 has to know of the tokenizer, to serve token ids and to read replies by itself."""

    has_chat_template: bool
    end_token: int | None
    answer_ends: frozenset[int]
    table: DecodingTable | None  # None if only the tokenizer's own class can decode


class Encode(Message, frozen=True):
    """Asks for the ids of a prompt that is only read. Answered by a list."""

    prompt: Text | Conversation
    context: int
    is_continued: bool = False  # by tokens that stand for the reply


class CountTokens(Message, frozen=True):
    """Asks for the length of many prompts. Answered by a list, with a Failure for each that is refused."""

    prompts: tuple[Text | Conversation, ...]
    context: int
    opens_turn: bool  # as for a reply


class EncodeContinuation(Message, frozen=True):
    """Asks for the ids of text that follows other text. Answered by a list."""

    text: str
    most: int


class Prepare(Message, frozen=True):
    """Asks for all that a reply needs. Answered by Prepared."""

    prompt: Text | Conversation | None  # None for token ids
    context: int
    constraint: Constraint | None
    end_tokens: frozenset[int]  # for the grammar
    seed: int | None


class Prepared(Record, frozen=True):
    ids: list[int]
    grammar: str = ""
    # The rest is for a conversation.
    reply: ReplyFormat | None = None
    end_tokens: frozenset[int] = frozenset()
    end_marker: str = ""  # one that the model spells out


class Match(Message, frozen=True):
    """Advances a matcher, which it first makes if there is a `grammar`. Answered by Mask."""

    matcher: int
    tokens: list[int]
    grammar: str = ""
    end_tokens: frozenset[int] = frozenset()


class Mask(Record, frozen=True):
    allowed: bytes  # as in StepSegment
    is_complete: bool


class CheckCall(Message, frozen=True):
    """Asks how a call's arguments break its tool's schema. Answered by a string, empty if they do not."""

    arguments: str  # JSON
    parameters: str


Job = CheckCall | CountTokens | Encode | EncodeContinuation | Prepare | Match | Tokenize | Detokenize | Spell


class Submit(Message, frozen=True):
    number: int
    job: Job


class Forget(Message, frozen=True):
    matcher: int


class Answer(Record, frozen=True):
    number: int
    value: msgspec.Raw  # decoded by whoever still waits for it
    failure: Failure | None = None
