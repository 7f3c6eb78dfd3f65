"""Opens a harvest, and finds a feature's strongest examples in it. Neither needs a model."""

import math
import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from exo_jupyter.client.facade import Facade
from exo_jupyter.client.harvest.layout import (
    FORMAT,
    INDEX,
    JOURNAL,
    PIECES,
    TEXTS,
    TOKENS,
    Manifest,
    mapped_arrays,
    reading,
)
from exo_jupyter.client.interventions.captures import NoSuchLayer
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.user_files import PathLike, located
from exo_jupyter.config.validation import floats_of, integer
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Site
from exo_jupyter.protocol.units import counted

Feature = Callable[[Floats], Floats]  # from rows to a number for each

_BLOCK_BYTES = 2**24
_MOST_EXAMPLES = 10_000
_BEFORE, _AFTER = 16, 6  # tokens around an example

_check = Checks(RequestError)


class Passage(NamedTuple):
    """The tokens of a text around one of its rows."""

    span: range  # their positions
    length: int  # of the whole text
    pieces: list[bytes]
    values: Floats  # NaN for a token that has no row


@dataclass(frozen=True)
class Passages:
    """What is behind `Examples`."""

    site: Site
    layer: int
    searched: int  # rows
    each: list[Passage]


class Examples(Facade[Passages], Displayed):
    """The strongest rows of a harvest, the strongest first. It displays them in their texts.

    Attributes:
        rows: [k]: their numbers in the harvest's arrays.
        values: [k]: their strengths.
        index: [k, 3]: the text's number, the position and the token of each.
        pieces: The text of each token.
        contexts: The text around each.
    """

    def __init__(
        self, rows: NDArray[np.int64], values: Floats, index: NDArray[np.int64], passages: Passages
    ) -> None:
        self._inner = passages
        self.rows, self.values, self.index = rows, values, index
        self.pieces = [
            passage.pieces[passage.span.index(position)].decode(errors="replace")
            for passage, position in zip(passages.each, index[:, 1].tolist(), strict=True)
        ]
        self.contexts = [b"".join(passage.pieces).decode(errors="replace") for passage in passages.each]

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        pieces = ", ".join([*map(repr, self.pieces[:5]), *["..."] * (len(self) > 5)])
        return f"<Examples, {len(self):,} from {self._inner.site}[{self._inner.layer}]: {pieces}>"


class Harvest(Facade[Manifest], Displayed):
    """Activations in a folder, as they were when it was opened. `found[layer]` has a row for each token.

    Its arrays are mapped from the disk, and can only be read. A loop over it yields the layers.

    Attributes:
        path: The folder.
        site: Where the activations are from.
        layers: Those that it has.
        n_texts: How many texts it covers. A text that has no rows counts too.
        complete: False if its run was stopped before the end of the texts, or is still going.
        index: [rows, 3]: the text's number, the position and the token of each row.
    """

    def __init__(self, path: Path, manifest: Manifest, arrays: dict[str, NDArray[Any]]) -> None:
        self._inner, self._arrays = manifest, arrays
        self.path, self.site, self.layers = path, manifest.site, list(manifest.row_shapes)
        self.n_texts, self.complete = manifest.counts.texts, manifest.complete
        self.index: NDArray[np.int64] = arrays[INDEX]

    def __getitem__(self, layer: int) -> Floats:
        """[rows, hidden], or the site's shape for a token. A negative layer counts from the last."""
        return self._arrays[self._inner.name_of(self._layer(layer))]

    def __iter__(self) -> Iterator[int]:
        return iter(self.layers)

    def top(self, layer: int, direction: ArrayLike | Callable[[Floats], ArrayLike], k: int = 10) -> Examples:
        """The `k` strongest rows of a layer. The file is read in blocks, so it may be of any size.

        Args:
            direction: A vector with the shape of a row, whose product with a row is its strength. Or the
                number of a column, such as a neuron. Or a function from some rows to a number for each.
        """
        activations, k = self[layer], _check.whole("k", k, 1, _MOST_EXAMPLES)
        feature = _feature_of(direction, activations.shape[1:])
        rows, values = np.empty(0, np.int64), np.empty(0, np.float32)
        for start, block in _blocks(activations):
            rows = np.concatenate([rows, np.arange(start, start + len(block))])
            values = np.concatenate([values, feature(block)])
            strongest = np.argsort(-values, kind="stable")[:k]  # NaN comes last
            rows, values = rows[strongest], values[strongest]
        passages = [self._passage(row, activations, feature) for row in rows.tolist()]
        found = Passages(self.site, self._layer(layer), len(activations), passages)
        return Examples(rows, values, np.array(self.index[rows]), found)

    def __repr__(self) -> str:
        counts = f"{counted(self.n_texts, 'text')}, {counted(len(self.index), 'row')}"
        state = "" if self.complete else ", unfinished"
        return f"<Harvest {str(self.path)!r}: {self.site} of layers {self.layers}, {counts}{state}>"

    def _layer(self, given: object) -> int:
        number = integer("layer", given)
        if (layer := number + self._inner.n_layers * (number < 0)) not in self.layers:
            raise NoSuchLayer(f"The harvest has no {self.site} for layer {number}. It has {self.layers}.")
        return layer

    def _passage(self, row: int, activations: Floats, feature: Feature) -> Passage:
        texts, tokens, pieces = (self._arrays[name] for name in (TEXTS, TOKENS, PIECES))
        text, position, token = self.index[row].tolist()
        start, stop = texts[text].tolist() if 0 <= text < len(texts) else (0, 0)
        with reading(self.path):
            if (
                not (0 <= start <= start + position < stop <= len(tokens))
                or tokens[start + position, 0] != token
            ):
                raise ValueError(f"its index and its texts disagree at row {row:,}")
        span = range(max(0, position - _BEFORE), min(stop - start, position + 1 + _AFTER))
        places = range(start + span.start, start + span.stop)
        spelt = [pieces[tokens[at - 1, 1] if at else 0 : tokens[at, 1]].tobytes() for at in places]
        first, end = (search(self.index[:, 0], text) for search in (bisect_left, bisect_right))
        positions = self.index[first:end, 1]
        near = np.flatnonzero((positions >= span.start) & (positions < span.stop))
        values = np.full(len(span), np.nan, np.float32)
        values[positions[near] - span.start] = feature(np.asarray(activations[first + near]))
        return Passage(span, stop - start, spelt, values)


def open_harvest(path: PathLike) -> Harvest:
    """Open the folder that `Model.harvest` wrote, or is writing. It needs no model."""
    folder = located(path)
    with reading(folder):
        if not (folder / JOURNAL).exists():
            raise RequestError(
                f"There is no harvest in {folder}: it has no {JOURNAL}. Name the folder that model.harvest "
                "was given as to=."
            )
        recorded = FORMAT.read(folder / JOURNAL)
        return Harvest(folder, recorded.contents, mapped_arrays(folder, recorded))


def _blocks(array: Floats) -> Iterator[tuple[int, Floats]]:
    """A mapped array's rows, each block with the number of its first. Only one stays in memory."""
    step = max(1, _BLOCK_BYTES // (array.itemsize * math.prod(array.shape[1:])))
    for start in range(0, len(array), step):
        yield start, np.asarray(array[start : start + step])
        if isinstance(array.base, mmap.mmap):
            array.base.madvise(mmap.MADV_DONTNEED)


def _feature_of(direction: object, shape: tuple[int, ...]) -> Feature:
    if callable(direction):
        return lambda rows: _one_for_each(direction(rows.copy()), len(rows))
    if (given := floats_of("direction", direction)).ndim == 0 and len(shape) == 1:
        column = _check.whole("A column", integer("A column", direction), -shape[0], shape[0] - 1)
        return lambda rows: rows[:, column]
    if given.shape != shape:
        raise RequestError(f"direction has the shape {given.shape}, but a row has {shape}. Pass that shape.")
    if not np.isfinite(given).all():
        raise RequestError("direction holds NaN or infinity. Pass finite numbers.")
    return lambda rows: rows.reshape(len(rows), -1) @ given.ravel()


def _one_for_each(result: object, count: int) -> Floats:
    if (values := floats_of("The function's result", result)).shape != (count,):
        raise RequestError(
            f"The function returned the shape {values.shape} for {counted(count, 'row')}. It must return one "
            "number for each, as lambda rows: encode(rows)[:, 7] does."
        )
    return values
