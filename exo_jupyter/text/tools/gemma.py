"""Reads Gemma's calls: call:name{key:value}, with bare keys and a marker of its own around strings."""

import json
import re
from dataclasses import dataclass

from exo_jupyter.text.tools.plain import NamedJsonReader
from exo_jupyter.text.tools.values import ParsedCall, Signatures

_BARE_KEY = re.compile(r'(?<=[{,])\s*+([^\s{}\[\],:"][^{}\[\],:"]*+):')
_NONE = re.compile(r"(?<=[:,\[])None(?=[,}\]])")  # what its templates make of null
_CALLS = NamedJsonReader(r"call:([^\s{]+)")


@dataclass(frozen=True)
class GemmaReader:
    quote: str

    def __call__(self, text: str, signatures: Signatures) -> list[ParsedCall]:
        pieces = text.split(self.quote)
        if len(pieces) % 2 == 0:
            raise ValueError(f"a string lacks its closing {self.quote}")
        as_json = (json.dumps(piece) if index % 2 else _bare(piece) for index, piece in enumerate(pieces))
        return _CALLS("".join(as_json), signatures)


def _bare(text: str) -> str:
    return _BARE_KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", _NONE.sub("null", text))
