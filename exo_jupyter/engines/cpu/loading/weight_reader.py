"""Reads a shard's tensors a piece at a time, and quantises them on the way if that is asked for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from io import BufferedReader
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.base import OnProgress
from exo_jupyter.engines.checkpoint.folder import GROUP, Checkpoint
from exo_jupyter.engines.checkpoint.weight_files import TensorInfo
from exo_jupyter.engines.cpu.loading.packing import Packing, companions, stored_shapes
from exo_jupyter.engines.cpu.loading.precision import Precision
from exo_jupyter.engines.cpu.loading.shapes import Kept, Shapes
from exo_jupyter.engines.cpu.records import padded
from exo_jupyter.engines.cpu.storage import FloatFormat, Storage
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import LoadError

Array = NDArray[Any]  # bfloat16 as its bits

ITEMS: dict[str, type[np.generic]] = {
    "F32": np.float32,
    "BF16": np.uint16,
    "F16": np.float16,
    "U32": np.uint32,
}
_READ_BYTES = 256 * 1024  # so that a piece is still in the processor's cache when it is rearranged
_REPORT_BYTES = 32 * 1024 * 1024


class WeightReader:
    """Reads what a shard keeps of each tensor. Making it checks every tensor, before any is read.

    Attributes:
        shapes: Of what is kept of the weights, as they would be stored if none were quantised. For a stack
            of matrices, such as a layer's experts, that of each matrix.
        counts: The matrices in each stack, and 1 for any other tensor.
        rounds: Whether some matrix may take rounded inputs, for which a step then needs room.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        shapes: Shapes,
        packed: dict[str, Packing],
        kept: Mapping[str, Kept],
        precision: Precision,
        report: OnProgress,
    ) -> None:
        self._checkpoint, self._packed, self._report = checkpoint, packed, report
        self._precision = precision
        self._whole = {name: shape[-2:] for name, shape in shapes.items()}
        self.counts = {name: math.prod(shape[:-2]) for name, shape in shapes.items()}
        self.shapes = {
            name: kept[name].shape(shape) if name in kept else shape for name, shape in self._whole.items()
        }
        stored = stored_shapes(shapes, packed)
        self._tensors: dict[str, TensorInfo] = {}  # of a stack, its first matrix
        self._kept: dict[str, Kept] = {}
        self._total = self._done = 0
        for name, whole in self._whole.items():
            for part in (name, *companions(name)) if name in packed else (name,):
                info = _checked(checkpoint, part, stored[part])
                shape = (*whole[:-1], info.shape[-1])
                self._tensors[part] = replace(info, shape=shape, nbytes=info.nbytes // self.counts[name])
                if name in kept:
                    self._kept[part] = kept[name].scaled(shape[kept[name].axis], whole[kept[name].axis])
                self._total += self.counts[name] * self._bytes_read(self._tensors[part])
        self.rounds = bool(packed or checkpoint.bits) or precision.dtype == "bfloat16"

    def storage(self, name: str, transposed: bool) -> Storage:
        """How a matrix will be held."""
        plain = self._plain_storage(name, transposed)
        return self._precision.of(name).storage(plain, self.shapes[name][not transposed])

    def _plain_storage(self, name: str, transposed: bool) -> Storage:
        if name in self._packed:
            return Storage(FloatFormat[self._tensors[companions(name)[0]].dtype], *self._packed[name])
        held = self._checkpoint.float_type(self._tensors[name].dtype)
        bits = self._checkpoint.bits_of(name)
        quantises = self._whole[name][not transposed] % GROUP == 0
        if bits and quantises:
            return Storage(FloatFormat[held], bits, GROUP)
        return Storage(FloatFormat[self._precision.of(name).float_type(held)])

    def matrix(self, name: str, transposed: bool, index: int = 0) -> Iterator[Array]:
        """Pieces, [outputs, lines]: whole panels of outputs, or if `transposed` whole groups of lines.

        `index` chooses a matrix of a stack.
        """
        info, storage = self._member(name, index), self.storage(name, transposed)
        if name in self._packed:
            parts = [self._read(self._member(each, index), _step(info)) for each in (name, *companions(name))]
            return map(_lines, *parts)
        pieces = (piece.T if transposed else piece for piece in self._cast(info, storage.format.name))
        if not storage.rounds:
            return pieces
        if not storage.bits:
            return (np.ascontiguousarray(piece).view(np.uint32) for piece in pieces)
        from exo_jupyter.engines.cpu.loading.converting import quantised  # other loads do without MLX

        return (_lines(*quantised(piece, storage.bits, storage.group)) for piece in pieces)

    def vector(self, name: str) -> Floats:
        info = self._tensors[name]
        return np.concatenate([*map(widened, self._cast(info, self._checkpoint.float_type(info.dtype)))])

    def _member(self, name: str, index: int) -> TensorInfo:
        first = self._tensors[name]
        return replace(first, offset=first.offset + index * first.nbytes)

    def _cast(self, info: TensorInfo, held: str) -> Iterator[Array]:
        pieces = self._read(info, _step(info))
        if held == info.dtype:
            return pieces
        from exo_jupyter.engines.cpu.loading.converting import cast

        return (cast(piece, held) for piece in pieces)

    def _read(self, info: TensorInfo, step: int) -> Iterator[Array]:
        """Read pieces into one buffer. A mapped file would count towards the rank's memory a second time."""
        axis, spans = self._kept.get(info.name) or Kept(0, (range(info.shape[0]),))
        rows = (range(info.shape[0]),) if axis else spans
        buffer = np.empty((min(step, sum(map(len, rows))), *info.shape[1:]), ITEMS[info.dtype])
        try:
            with info.file.open("rb") as stream:
                for piece in self._pieces(stream, info, rows, buffer):
                    # Columns are too short to be worth a read each, so their rows pass through whole.
                    yield np.hstack([piece[:, span.start : span.stop] for span in spans]) if axis else piece
        except OSError as error:
            raise LoadError(f"{info.file} cannot be read ({error.strerror}).") from None

    def _pieces(
        self, stream: BufferedReader, info: TensorInfo, rows: Sequence[range], buffer: Array
    ) -> Iterator[Array]:
        """All but the last fill the buffer."""
        filled = 0
        for span in rows:
            stream.seek(info.offset + span.start * buffer[0].nbytes)
            while span:
                part = buffer[filled : filled + len(span)]
                if stream.readinto(part.data) != part.nbytes:
                    raise LoadError(f"{info.file} ends inside {info.name}. Download or copy it again.")
                self._advance(part.nbytes)
                span, filled = span[len(part) :], (filled + len(part)) % len(buffer)
                if not filled:
                    yield buffer
        if filled:
            yield buffer[:filled]

    def _bytes_read(self, info: TensorInfo) -> int:
        kept = self._kept.get(info.name)
        return info.nbytes // info.shape[0] * kept.shape(info.shape)[0] if kept else info.nbytes

    def _advance(self, nbytes: int) -> None:
        before, self._done = self._done, self._done + nbytes
        if before == 0 or self._done == self._total or before // _REPORT_BYTES < self._done // _REPORT_BYTES:
            activity = "quantising weights" if self._checkpoint.bits else "reading weights"
            self._report(activity, self._done, self._total)


def widened(stored: Array) -> Floats:
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def _checked(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> TensorInfo:
    info = checkpoint.require(name)
    if info.shape != shape:
        raise LoadError(
            f"The tensor {name} in {info.file} has the shape {list(info.shape)}, but config.json calls for "
            f"{list(shape)}. Check that the config and the weights belong to the same model."
        )
    return info


def _step(info: TensorInfo) -> int:
    """The rows of a piece."""
    return padded(max(1, _READ_BYTES * info.shape[0] // info.nbytes), GROUP)


def _lines(words: Array, scales: Array, biases: Array) -> Array:
    """Each output's words, with a scale and a bias before every group."""
    header = np.stack([scales, biases], axis=-1).view(np.uint32)
    return np.concatenate([header, words.reshape(*scales.shape, -1)], axis=-1).reshape(len(words), -1)
