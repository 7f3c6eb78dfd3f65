"""Turns token ids into text. That is all that rank 0 itself needs of a tokenizer."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.wire import Record

_REMEMBERED = 2**12  # texts of one or two tokens, of which every new token needs four
_DECODED_AT_ONCE = 2**15  # ids: a tokenizer takes about 100 bytes for each
UNFINISHED = "\ufffd"  # what decoders make of the first bytes of a character
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's entry for one byte
# Byte-level BPE writes a printable byte as itself, and the others in order from U+0100.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


class DecodingTable(Record, frozen=True):
    """The part of a tokenizer.json that decodes. It is a fraction of the whole, and needs no transformers."""

    entries: list[str | None]  # by id
    decoder: str  # JSON


class TokenDecoder:
    """Checks and decodes ids, within the `size` of the model's embedding."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], entry: Callable[[int], object], known: int, size: int
    ) -> None:
        """The tokenizer has an `entry` for `known` ids. Models often pad their embedding beyond those."""
        self.size, self.known, self.entry = size, known, entry
        self._decode, self._decode_few = decode, lru_cache(_REMEMBERED)(decode)

    @staticmethod
    def of(table: DecodingTable, size: int) -> "TokenDecoder":
        from tokenizers import Tokenizer

        empty = '{"type": "BPE", "vocab": {}, "merges": []}'
        decoder = Tokenizer.from_str(f'{{"decoder": {table.decoder}, "model": {empty}}}').decoder
        join, entries = decoder.decode if decoder else " ".join, table.entries

        def decode(ids: Sequence[int]) -> str:
            return str(join([entry for token in ids if (entry := entries[token]) is not None]))

        return TokenDecoder(decode, entries.__getitem__, len(entries), size)

    def checked(self, ids: Sequence[int]) -> list[int]:
        self.check(ids)
        return list(ids)

    def check(self, ids: Sequence[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.size:
            position, token = next(each for each in enumerate(ids) if not 0 <= each[1] < self.size)
            raise RequestError(
                f"Token id {token} at position {position} is outside the model's vocabulary, "
                f"whose ids run from 0 to {self.size - 1}."
            )

    def decode(self, ids: Sequence[int]) -> str:
        known = tuple(token for token in ids if token < self.known)
        return (self._decode_few if len(known) <= 2 else self._decode)(known)

    def decode_in_parts(self, ids: Sequence[int], size: int = _DECODED_AT_ONCE) -> str:
        """The same as `decode`, in less memory. A part begins with the last token of the one before."""
        parts, start, known = [], 0, ""  # `known`: the text of that token
        for stop in (*range(size, len(ids), size), len(ids)):
            last = self.decode(ids[stop - 1 : stop])
            if stop == len(ids) or (last.strip() and UNFINISHED not in last):
                if not (text := self.decode(ids[start:stop])).startswith(known):
                    return self.decode(ids)
                parts.append(text[len(known) :])
                start, known = stop - 1, last
        return "".join(parts)

    def piece(self, token: int) -> str:
        """One token's text, with the leading space that SentencePiece drops at the start of a text."""
        once, twice = self.decode([token]), self.decode([token, token])
        return twice[len(once) :] if twice.startswith(once) else once

    def fragment(self, token: int) -> bytes:
        """The bytes of a token that holds part of a character. Empty for others, whose piece says it all."""
        if UNFINISHED not in (text := self.decode([token])):
            return b""
        data = _bytes_of(self.entry(token))
        # The first test guards against an unknown kind of vocabulary; the second finds a true U+FFFD.
        return data if data.decode(errors="replace") == text and data != text.encode() else b""

    def fragments(self, ids: Iterable[int]) -> dict[int, bytes]:
        return {token: data for token in set(ids) if (data := self.fragment(token))}


def _bytes_of(entry: object) -> bytes:
    """What an entry of the vocabulary stands for, if it is written in bytes."""
    if not isinstance(entry, str):
        return entry if isinstance(entry, bytes) else b""
    if found := _FALLBACK_BYTE.fullmatch(entry):
        return bytes.fromhex(found[1])
    return bytes(_BYTE_OF[symbol] for symbol in entry) if _BYTE_OF.keys() >= set(entry) else b""
