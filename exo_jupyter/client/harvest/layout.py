"""The files of a harvest, which docs/harvest.md describes: a journal, and .npy files that only grow."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.journal import Count, JournalFormat, Recorded
from exo_jupyter.client.user_files import file_size
from exo_jupyter.protocol.errors import RequestError, cause_of
from exo_jupyter.protocol.model_spec import Site

JOURNAL = "harvest.json"
INDEX, TEXTS, TOKENS, PIECES = "index.npy", "texts.npy", "tokens.npy", "pieces.npy"

_HEADER_BYTES = 128  # it has room for any length, so the rows never move
_Width = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_RowShape = Annotated[tuple[_Width, ...], msgspec.Meta(min_length=1, max_length=2)]


class Counts(msgspec.Struct, frozen=True):
    """How much a harvest holds."""

    texts: Count = 0
    rows: Count = 0
    tokens: Count = 0
    bytes: Count = 0  # of the tokens' pieces
    cut: Count = 0  # texts that had more than `max_tokens`
    empty: Count = 0  # texts that have no rows
    longest: Count = 0  # tokens of one text, before it was cut


@dataclass(frozen=True)
class ArrayFile:
    """A .npy file with a row for each of something. The journal, not its header, says how many count."""

    name: str
    dtype: str
    row_shape: tuple[int, ...]
    length: int

    @property
    def nbytes(self) -> int:
        """Where its rows end."""
        return _HEADER_BYTES + self.length * np.dtype(self.dtype).itemsize * math.prod(self.row_shape)

    def header(self, length: int) -> bytes:
        fields = {"descr": self.dtype, "fortran_order": False, "shape": (length, *self.row_shape)}
        start = np.lib.format.magic(1, 0) + (_HEADER_BYTES - 10).to_bytes(2, "little")
        return (start + repr(fields).encode()).ljust(_HEADER_BYTES - 1) + b"\n"

    def mapped(self, folder: Path) -> NDArray[Any]:
        """Its rows, to be read only. Raises ValueError if the file is not as the journal says."""
        path, shape = folder / self.name, (self.length, *self.row_shape)
        if not self.length:
            return np.empty(shape, self.dtype)
        if not path.exists():
            raise ValueError(f"{self.name} is missing")
        if file_size(path) < self.nbytes:
            raise ValueError(f"{self.name} is cut short")
        with path.open("rb") as file:
            stated = re.search(rb"\((\d+),", header := file.read(_HEADER_BYTES))
            if not stated or header != self.header(int(stated[1])):
                raise ValueError(f"{self.name} has a header that this harvest did not write")
            return np.memmap(file, self.dtype, "r", _HEADER_BYTES, shape)


class Manifest(msgspec.Struct, frozen=True):
    """What a harvest keeps in its journal."""

    model: str  # its source
    n_layers: _Width
    site: Site
    row_shapes: dict[Count, _RowShape]  # by layer
    max_tokens: int | None
    counts: Counts = Counts()
    complete: bool = False  # whether the last run that added to it came to the end of its texts

    def name_of(self, layer: int) -> str:
        return f"{self.site}.{layer}.npy"

    def files(self, counts: Counts | None = None) -> list[ArrayFile]:
        """Its arrays, with the lengths that `counts` gives them."""
        counts = counts or self.counts
        return [
            *(ArrayFile(self.name_of(n), "<f4", shape, counts.rows) for n, shape in self.row_shapes.items()),
            ArrayFile(INDEX, "<i8", (3,), counts.rows),
            ArrayFile(TEXTS, "<i8", (2,), counts.texts),
            ArrayFile(TOKENS, "<i8", (2,), counts.tokens),
            ArrayFile(PIECES, "|u1", (), counts.bytes),
        ]


FORMAT = JournalFormat("harvest", 1, Recorded[Manifest])


def mapped_arrays(folder: Path, recorded: Recorded[Manifest]) -> dict[str, NDArray[Any]]:
    """A harvest's arrays, by the names of their files. Raises ValueError if it is damaged."""
    if recorded.done != recorded.contents.counts.texts:
        raise ValueError(f"{JOURNAL} contradicts itself")
    return {file.name: file.mapped(folder) for file in recorded.contents.files()}


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Puts what goes wrong with a harvest's files into words."""
    try:
        yield
    except OSError as error:
        raise RequestError(f"The harvest in {folder} cannot be read ({cause_of(error)}).") from None
    except ValueError as error:
        raise RequestError(
            f"The harvest in {folder} is damaged: {error}. Use another copy, or harvest into another folder."
        ) from None
