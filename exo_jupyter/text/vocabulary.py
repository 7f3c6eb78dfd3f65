"""Turns prompts into token ids and back, through the model's own tokenizer and chat template."""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from exo_jupyter.protocol.llm.requests import Conversation, Prompt, Text, TokenIds
from exo_jupyter.text.prompting.chat_format import (
    ChatFormat,
    EndMarkers,
    PromptedTurn,
    choose_chat_format,
    escaper_of,
    find_end_markers,
    markers_in,
    open_turn,
    transcript,
)
from exo_jupyter.text.prompting.special_tokens import SEAM, SpecialTokenEscaper

_REMEMBERED = 2**12  # texts of one or two tokens, of which every new token needs four


class Vocabulary:
    """Encodes and decodes with a transformers tokenizer, within the `size` of the model's embedding."""

    def __init__(self, tokenizer: Any, size: int, model_type: str = "") -> None:
        self.tokenizer = tokenizer
        self.size = size
        entries = tokenizer.get_vocab()
        self._known = max(entries.values()) + 1  # models often pad their embedding beyond this
        self._longest_token = max(map(len, entries))
        self.added: dict[str, int] = tokenizer.get_added_vocab()  # such as markers
        self._chat_format = choose_chat_format(tokenizer, model_type, self.added)
        self._decode_few = lru_cache(_REMEMBERED)(self._decode)

    @property
    def has_chat_template(self) -> bool:
        return self._chat_format is not None

    def encode(self, prompt: Prompt | PromptedTurn, context: int | None = None) -> list[int]:
        """The ids that would run. With `context`, text that cannot fit is refused before it is tokenised."""
        if isinstance(prompt, TokenIds):
            return self.checked(prompt.ids)
        if isinstance(prompt, Conversation):
            text, *rest = transcript(*self._conversing, prompt).split(SEAM)
        else:
            text, *rest = [prompt.text] if isinstance(prompt, Text) else prompt.prompt.split(SEAM)
        length = len(text) + sum(map(len, rest))
        if context and (fewest := max(length // self._longest_token, len(rest))) > context:
            raise RequestError(
                f"The prompt has {length:,} characters, which is at least {fewest:,} tokens, but the "
                f"context holds {context:,}. Shorten it.",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        first = self._plain(text)
        # A template writes all the special tokens that it wants, and a user may have applied one by hand.
        if isinstance(prompt, Text) and first[:1] != self._start[:1]:
            first = self._start + first
        return self.checked(first) + [
            token for ids in map(cache(self.encode_continuation), rest) for token in ids
        ]

    def _plain(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after one is for training, and would end it."""
        plain, whole = self._plain("a"), list(self.tokenizer.encode("a"))
        return next((whole[:at] for at in range(len(whole)) if whole[at : at + len(plain)] == plain), [])

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of text that follows other text: no start token, and no space that it does not have."""
        anchor, alone, joined = map(self._plain, ("\n", text, f"\n{text}"))
        # SentencePiece puts a space before a text, but not after a line break.
        spaced = self.decode([*anchor, *alone]) != self.decode(anchor) + text
        return self.checked(joined[len(anchor) :] if spaced and joined[: len(anchor)] == anchor else alone)

    def checked(self, ids: Sequence[int]) -> list[int]:
        for position, token in enumerate(ids):
            if not 0 <= token < self.size:
                raise RequestError(
                    f"Token id {token} at position {position} is outside the model's vocabulary, "
                    f"whose ids run from 0 to {self.size - 1}."
                )
        return list(ids)

    def decode(self, ids: Sequence[int]) -> str:
        known = tuple(token for token in ids if token < self._known)
        return (self._decode_few if len(known) <= 2 else self._decode)(known)

    def _decode(self, ids: tuple[int, ...]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str:
        """One token's text, with the leading space that SentencePiece drops at the start of a text."""
        once, twice = self.decode([token]), self.decode([token, token])
        return twice[len(once) :] if twice.startswith(once) else once

    def open_turn(self, conversation: Conversation) -> PromptedTurn:
        return open_turn(*self._conversing, conversation)

    def ends_of(self, turn: PromptedTurn) -> frozenset[int]:
        """The tokens that end this turn, besides those that end any text."""
        names = (*turn.ends, self.end_markers.answer, self.end_markers.calls if turn.calls else "")
        return frozenset(self.added[name] for name in names if name in self.added)

    @cached_property
    def answer_ends(self) -> frozenset[int]:
        """The token with which the template closes an answer, if it has one."""
        return frozenset(
            [self.added[self.end_markers.answer]] if self.end_markers.answer in self.added else []
        )

    @cached_property
    def end_markers(self) -> EndMarkers:
        if not self._chat_format:
            return EndMarkers()
        return find_end_markers(self._chat_format, markers_in(self._chat_format, self.tokenizer))

    @cached_property
    def _conversing(self) -> tuple[ChatFormat, SpecialTokenEscaper]:
        if not self._chat_format:
            raise RequestError(
                "This model has no chat template, so it cannot take messages. Pass a string to continue."
            )
        return self._chat_format, escaper_of(self._chat_format, markers_in(self._chat_format, self.tokenizer))
