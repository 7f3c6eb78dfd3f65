"""Turns prompts into token ids and back, through the model's own tokenizer and chat template."""

import math
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from typing import Any

from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from exo_jupyter.protocol.llm.requests import Conversation, Prompt, Text, TokenIds
from exo_jupyter.text.decoding import DecodingTable, TokenDecoder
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
from exo_jupyter.text.windows import WINDOW, encode_in_windows

_HEAD = 1024  # characters, which show how a tokenizer begins a text
_CODING_METHODS = ("encode", "_encode_plus", "decode", "_decode")


class Vocabulary(TokenDecoder):
    """Encodes and decodes with a transformers tokenizer, within the `size` of the model's embedding."""

    def __init__(self, tokenizer: Any, size: int, model_type: str = "") -> None:
        def decode(ids: Sequence[int]) -> str:
            with self._turn:
                return str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

        def entry(token: int) -> object:
            with self._turn:
                return tokenizer.convert_ids_to_tokens(token)

        entries = tokenizer.get_vocab()
        super().__init__(decode, entry, max(entries.values()) + 1, size)
        self.tokenizer = tokenizer
        self._longest_token = max(map(len, entries))
        self.added: dict[str, int] = tokenizer.get_added_vocab()  # such as markers
        self._chat_format = choose_chat_format(tokenizer, model_type, self.added)
        self._backend = _stock_backend(tokenizer)
        self._turn = nullcontext() if self._backend else threading.Lock()  # other code may keep a state
        # This first use also turns off the backend's truncation and padding, before threads share it.
        self._start = self._find_start()

    def table(self) -> DecodingTable | None:
        """What decodes as this does, unless the tokenizer has code of its own for that."""
        if not (backend := self._backend):
            return None
        decoder = backend.decoder.__getstate__().decode() if backend.decoder else "null"
        return DecodingTable(list(map(backend.id_to_token, range(self.known))), decoder)

    @property
    def has_chat_template(self) -> bool:
        return self._chat_format is not None

    def encode(self, prompt: Prompt | PromptedTurn, context: int | None = None) -> list[int]:
        """The ids that would run. With `context`, a text is refused as soon as it is known not to fit."""
        return list(self.encode_compactly(prompt, context))

    def encode_compactly(self, prompt: Prompt | PromptedTurn, context: int | None = None) -> Sequence[int]:
        if isinstance(prompt, TokenIds):
            return self.checked(prompt.ids)
        if isinstance(prompt, Conversation):
            text, *rest = transcript(*self._conversing, prompt).split(SEAM)
        else:
            text, *rest = [prompt.text] if isinstance(prompt, Text) else prompt.prompt.split(SEAM)
        length, ids = len(text) + sum(map(len, rest)), array("I")

        def check_room(fewest: int) -> None:
            if context and fewest > context:
                raise RequestError(
                    f"The prompt has {length:,} characters, which is at least {fewest:,} tokens, but the "
                    f"context holds {context:,}. Shorten it.",
                    code=CONTEXT_LENGTH_EXCEEDED,
                )

        check_room(max(length // self._longest_token, len(rest)))
        for part in self._parts(text, rest):
            check_room(len(ids))
            ids.extend(part)
        # A template writes all the special tokens that it wants, and a user may have applied one by hand.
        if isinstance(prompt, Text) and list(ids[:1]) != self._start[:1]:
            ids[:0] = array("I", self._start)
        self.check(ids)
        return ids

    def encode_continuation(self, text: str, most: float = math.inf) -> list[int]:
        """The ids of text that follows other text: no start token, and no space that it does not have."""

        def check_room(fewest: int) -> None:
            if fewest > most:
                raise RequestError(
                    f"The text has {len(text):,} characters, which is at least {fewest:,} tokens, but the "
                    f"context has room for {max(most, 0):,} more. Rewind the cache, or add fewer.",
                    code=CONTEXT_LENGTH_EXCEEDED,
                )

        ids: list[int] = []
        check_room(len(text) // self._longest_token)
        for part in self._continuing(text):
            ids += part
            check_room(len(ids))
        return self.checked(ids)

    def _parts(self, first: str, rest: Sequence[str]) -> Iterator[list[int]]:
        yield from self._windows(first)
        short = cache(lambda text: list(self._continuing(text)))  # a quoted marker may recur very often
        for text in rest:
            yield from short(text) if len(text) <= _HEAD else self._continuing(text)

    def _continuing(self, text: str) -> Iterator[list[int]]:
        head = text[:_HEAD]
        anchor, alone, joined = map(self._plain, ("\n", head, f"\n{head}"))
        # SentencePiece puts a space before a text, but not after a line break.
        spaced = self.decode([*anchor, *alone]) != self.decode(anchor) + head
        if spaced and joined[: len(anchor)] == anchor:
            parts = self._windows(f"\n{text}")
            if (first := next(parts))[: len(anchor)] == anchor:
                yield first[len(anchor) :]
                yield from parts
                return
        yield from self._windows(text)

    def _windows(self, text: str) -> Iterator[list[int]]:
        if self._backend and len(text) > WINDOW:
            return encode_in_windows(self._backend, text)
        return iter([self._plain(text)])

    def _plain(self, text: str) -> list[int]:
        with self._turn:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _find_start(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after one is for training, and would end it."""
        plain, whole = self._plain("a"), list(self.tokenizer.encode("a"))
        return next((whole[:at] for at in range(len(whole)) if whole[at : at + len(plain)] == plain), [])

    @cached_property
    def drops_first_space(self) -> bool:
        """Whether a text is decoded without the space that its first token has, as by SentencePiece."""
        return self.decode([token for part in self._continuing(" a") for token in part]) == "a"

    def encode_for_continuation(self, conversation: Conversation, context: int) -> list[int]:
        """The ids that a reply would follow. Refuses where that reply would unexpectedly be reasoning."""
        turn = self.open_turn(conversation)
        may_reason = turn.place == "reasoning" or (turn.place == "start" and turn.may_think)
        if may_reason and not turn.is_continued and conversation.thinking is None:
            raise RequestError(
                "This model's reply begins with its reasoning. Pass thinking=False to score the continuation "
                "as its answer, or thinking=True to score it as the start of the reply, with any markers."
            )
        return self.encode(turn, context)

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


def _stock_backend(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` that does all of this one's encoding and decoding, if there is one."""
    from transformers import PreTrainedTokenizerFast as Stock

    same = (getattr(type(tokenizer), name, None) is getattr(Stock, name, None) for name in _CODING_METHODS)
    return tokenizer.backend_tokenizer if all(same) else None
