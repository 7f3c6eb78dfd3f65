"""Tokenises a long text in overlapping windows, since a tokenizer takes some 300 bytes for each character.

Two windows are joined only where both have the same tokens at the same places, well away from their ends.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from exo_jupyter.protocol.errors import RequestError

WINDOW = 2**15  # characters
WIDEST = 2**18
_SHIFTS = 8  # starts to try: a space that a tokenizer puts before a window moves the tokens of a long run
# How a run of spaces or of digits is split may depend on its far end, which neither window need have seen.
_ANCHOR = re.compile(r"[^\s\d]")


class _Token(NamedTuple):
    start: int  # characters into the text
    stop: int
    id: int
    begins_word: bool


def encode_in_windows(backend: Any, text: str, window: int = WINDOW) -> Iterator[list[int]]:
    """The ids that a `tokenizers.Tokenizer` gives for the whole text, in parts."""
    margin = window // 32
    start, done, width = 0, 0, window  # `done`: the tokens that start before it have been yielded
    tokens = _encode(backend, text, 0, width)
    while (stop := start + width) < len(text):
        if joint := _join(backend, text, tokens, stop, window, margin):
            cut, start, following = joint
            yield [token.id for token in _between(tokens, done, cut)]
            tokens, done, width = following, cut, window
        elif (width := 2 * width) <= WIDEST:
            tokens = _encode(backend, text, start, width)
        else:
            raise RequestError(
                f"From character {done:,} on, the text has a run of about {WIDEST:,} or more digits, spaces "
                "or letters that can only be tokenised as a whole, which is over the limit. Break it up."
            )
    yield [token.id for token in _between(tokens, done, len(text) + 1)]


def _join(
    backend: Any, text: str, tokens: list[_Token], stop: int, window: int, margin: int
) -> tuple[int, int, list[_Token]] | None:
    """Where to leave the window that ends at `stop`, where the next begins, and that one's tokens."""
    low, high = stop - 2 * margin, stop - margin
    shared = _between(tokens, low, high)
    # Byte-pair encoding is right if each pair of neighbours is. Other models weigh a word as a whole.
    anywhere = type(backend.model).__name__ == "BPE"
    cuts = (token.start for token in shared[1:] if anywhere or token.begins_word)
    cut = next((at for at in cuts if _ANCHOR.search(text, at, high)), None)
    if cut is None or not (before := _between(tokens, low - 2 * margin, low - margin)):
        return None
    for start in range(before[-1].start, before[-1].start + min(_SHIFTS, margin)):
        following = _encode(backend, text, start, window)
        if _between(following, low, high) == shared:
            return cut, start, following
    return None


def _encode(backend: Any, text: str, start: int, width: int) -> list[_Token]:
    # Unlike `encode`, this lets other threads run.
    (encoding,) = backend.encode_batch([text[start : start + width]], add_special_tokens=False)
    words = encoding.word_ids
    rows = zip(encoding.offsets, encoding.ids, words, [None, *words], strict=False)
    return [_Token(start + at, start + to, id, word != earlier) for (at, to), id, word, earlier in rows]


def _between(tokens: list[_Token], low: int, high: int) -> list[_Token]:
    return tokens[bisect_left(tokens, (low,)) : bisect_left(tokens, (high,))]
