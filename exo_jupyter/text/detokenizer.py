"""Turns tokens into text as they arrive."""

import math
from collections.abc import Callable, Sequence

from exo_jupyter.text.decoding import UNFINISHED

Decode = Callable[[Sequence[int]], str]

_CONTEXT_TOKENS = 4  # the longest character has four bytes
_MOST_PENDING = 4 * _CONTEXT_TOKENS


class Detokenizer:
    """Decodes a reply token by token, for any tokenizer, by keeping what each adds to a short window.

    A token's text can depend on the one before: SentencePiece drops the space that starts a text. So
    the window begins with tokens whose text is already out. Pass the prompt as `context` to continue it.
    """

    def __init__(self, decode: Decode, context: Sequence[int] = (), known: float = math.inf) -> None:
        """The tokenizer has `known` ids. Any others only pad the embedding."""
        self._decode, self._known = decode, known
        self._pending: list[int] = []
        self._released = 0  # characters of the pending tokens' text
        self._anchor(self._whole_characters(context))

    def add(self, token: int) -> str:
        if token >= self._known:
            return ""
        self._pending.append(token)
        text = self._pending_text()
        settled = text.rstrip(UNFINISHED)
        new = settled[self._released :]
        self._released += len(new)
        if text and settled == text:
            self._anchor(self._pending)
            self._pending, self._released = [], 0
        elif settled != text and len(self._pending) >= _MOST_PENDING:
            new += self._shorten(text)
        return new

    def flush(self) -> str:
        """The end of the text: a character that was never completed."""
        new = self._pending_text()[self._released :]
        self._released += len(new)
        return new

    def _shorten(self, text: str) -> str:
        """Settles the older tokens of a text that keeps ending in U+FFFD, and returns what that releases.

        The cut goes after a character's last byte: there the text is no longer than with a token less.
        """
        pending = self._pending
        cuts = range(len(pending) - _CONTEXT_TOKENS, len(pending) - 2 * _CONTEXT_TOKENS - 1, -1)
        cut, head = min(((at, self._text_of(pending[:at])) for at in cuts), key=lambda each: len(each[1]))
        self._pending = pending[cut:]
        if text.startswith(head):
            new = head[self._released :]
            self._released = max(self._released - len(head), 0)
            self._anchor(pending[:cut])
            return new
        # The cut splits a character, which is out already. Its last bytes now decode as U+FFFDs of their own.
        held_back = len(text) - self._released
        self._anchor(())
        self._released = len(self._pending_text()) - held_back
        return ""

    def _anchor(self, tokens: Sequence[int]) -> None:
        self._context = list(tokens)
        self._context_text = self._decode(self._context)

    def _whole_characters(self, context: Sequence[int]) -> Sequence[int]:
        tails = (context[-length:] for length in range(1, _CONTEXT_TOKENS + 1))
        return next((tail for tail in tails if UNFINISHED not in self._decode(tail)), ())

    def _pending_text(self) -> str:
        return self._text_of(self._pending)

    def _text_of(self, tokens: list[int]) -> str:
        text = self._decode(self._context + tokens)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte fallback spoils a whole run of byte tokens when its last character is unfinished.
        return self._decode(tokens)
