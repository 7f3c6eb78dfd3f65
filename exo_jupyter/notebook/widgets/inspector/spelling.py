"""Tokens as the inspector's views want them, readable in any script. See widgets/inspector/tokens.ts."""

import codecs
from collections.abc import Sequence
from typing import Any

from exo_jupyter.display.clusters import clusters, label

LONGEST_PART = 3  # bytes of a character that is not whole, and so the most tokens that hold them


def spelt(tokens: Sequence[bytes], positions: Sequence[int] | None = None) -> dict[str, Any]:
    """Each token's own label, and the text of each run of tokens that share a character."""
    shared = [list(each) for each in clusters(tokens, positions) if each.stop - each.start > 1]
    return {"pieces": list(map(label, tokens)), "clusters": shared}


def unfinished(tokens: Sequence[bytes]) -> bytes:
    """The beginning of a character that `tokens` end with, if they do."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(b"".join(tokens[-LONGEST_PART:]))
    return decoder.getstate()[0]


def candidate(token: bytes, begun: bytes) -> str:
    r"""A possible next token. One that completes the character `begun` is shown with it: `東 (\xb1)`."""
    text = label(begun + token)
    return f"{text} ({label(token)})" if begun and not text.startswith("\\x") else label(token)
