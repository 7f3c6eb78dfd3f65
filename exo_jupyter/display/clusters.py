r"""Makes tokens readable in any script, though a token may hold only part of a character.

A piece has U+FFFD for such a part, so views start from each token's bytes:

    any ids     ModelProxy.token_bytes(ids)
    a reply     reply_bytes(reply) and alternative_bytes(reply, alternative), in client/reply.py
    a stream    Token.utf8, of an Emitted's token and of its alternatives
    a trace     trace_bytes(trace) and lens_bytes(lens), in client/interventions/

Show a sequence as its `clusters`, each in one element, and a token that stands alone by its `label`:

    clusters([b"a", b"\xe6\x9d", b"\xb1"]) == [(0, 1, "a"), (1, 3, "東")]
    label(b"\xe6\x9d") == r"\xe6\x9d"

A new token can join the last few clusters, so group a growing sequence again. Leave the elements inline, in
a block with dir="auto": only then does a browser join Arabic letters and order words across them.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple


class Cluster(NamedTuple):
    """The tokens from index `start` up to `stop`, which together are whole characters, or stray bytes."""

    start: int
    stop: int
    text: str


def label(token: bytes) -> str:
    r"""A token's text, with the bytes that are no whole character spelt out, as in `\xe6\x9d`."""
    return token.decode(errors="backslashreplace")


def clusters(tokens: Sequence[bytes], positions: Sequence[int] | None = None) -> list[Cluster]:
    """`tokens` in the shortest runs that split no grapheme: a letter with its marks, a flag, an emoji.

    With `positions`, as in a cache after an eviction, only tokens at consecutive positions are joined.
    """
    if not tokens:
        return []
    at = range(len(tokens)) if positions is None else positions
    gaps = [index for index in range(1, len(tokens)) if at[index] != at[index - 1] + 1]
    stretches = pairwise([0, *gaps, len(tokens)])
    stops = [start + count for start, stop in stretches for count in _cuts(tokens[start:stop])]
    return [
        Cluster(start, stop, label(b"".join(tokens[start:stop]))) for start, stop in pairwise([0, *stops])
    ]


def _cuts(tokens: Sequence[bytes]) -> Iterator[int]:
    """Each count of tokens after which a grapheme ends. A stray byte counts as a character."""
    import regex  # type: ignore[import-untyped]  # slow to import, and a script never needs it

    graphemes = regex.findall(r"\X", b"".join(tokens).decode(errors="surrogateescape"))
    ends = {0, *accumulate(len(each.encode(errors="surrogateescape")) for each in graphemes)}
    return (count for count, end in enumerate(accumulate(map(len, tokens)), 1) if end in ends)
