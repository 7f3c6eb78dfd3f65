"""A safetensors file with a digest, written and read one tensor at a time.

The safetensors library wants all tensors in memory at once, and a cache may be larger than this machine.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import msgspec

from exo_jupyter.client.user_files import PathLike, file_size, located
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError, cause_of
from exo_jupyter.protocol.safetensors_header import TensorEntry, encode_header, header_length, read_header

_MAX_HEADER_BYTES = 2**24
_BLOCK_BYTES = 2**22
_TYPES = {  # safetensors' name: ours, and its size
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "BOOL": ("bool", 1),
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
_NAMES = {ours: theirs for theirs, (ours, _) in _TYPES.items()}


class TensorWriter:
    """Writes a file tensor by tensor. The header comes first and is known last, so data wait in `spool`."""

    def __init__(self, spool: BinaryIO) -> None:
        self._spool = spool
        self._entries: dict[str, TensorEntry] = {}
        self._digests: dict[str, str] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        start = self._spool.tell()
        self._spool.write(tensor.data)
        self._entries[name] = TensorEntry(_NAMES[tensor.dtype], tensor.shape, (start, self._spool.tell()))
        self._digests[name] = hashlib.sha256(tensor.data).hexdigest()

    def finish(self, file: BinaryIO, metadata: dict[str, str]) -> None:
        metadata = metadata | {"sha256": _digest(metadata, self._entries, self._digests)}
        file.write(encode_header(self._entries, metadata))
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, file, _BLOCK_BYTES)


class TensorReader:
    """Reads a file tensor by tensor. A fault in it raises ValueError, with a clause for users."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        prefix = file.read(8)
        length = header_length(prefix, size, _MAX_HEADER_BYTES)
        if not length and prefix != bytes(8):  # an empty header is one that cannot be read
            raise ValueError("it has no safetensors header")
        self._file, self._start, self._data_bytes = file, 8 + length, size - 8 - length
        try:
            self.entries, metadata = read_header(file, length)
            self.metadata = msgspec.json.decode(metadata, type=dict[str, str])
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise ValueError("its header cannot be read") from None

    def verify(self) -> None:
        end = 0
        for name, entry in sorted(self.entries.items(), key=lambda item: item[1].data_offsets):
            item = _TYPES[entry.dtype][1] if entry.dtype in _TYPES else 0
            span = (end, end + math.prod(entry.shape) * item)
            if not item or min(entry.shape, default=0) < 0 or entry.data_offsets != span:
                raise ValueError(f"its header is wrong about {name[:100]!r}")
            end = entry.data_offsets[1]
        if end != self._data_bytes:
            raise ValueError(f"it has {self._data_bytes:,} bytes of data, and should have {end:,}")
        digests = {name: hashlib.sha256(self.read(name).data).hexdigest() for name in self.entries}
        metadata = {name: value for name, value in self.metadata.items() if name != "sha256"}
        if self.metadata.get("sha256") != _digest(metadata, self.entries, digests):
            raise ValueError("its contents do not match its checksum")

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        start, stop = entry.data_offsets
        self._file.seek(self._start + start)
        return Tensor(_TYPES[entry.dtype][0], entry.shape, memoryview(self._file.read(stop - start)))


@contextmanager
def opened(path: PathLike, noun: str, form: str, versions: Sequence[str]) -> Iterator[TensorReader]:
    """A reader of what the `save` of a cache or a trace wrote. A ValueError in the block means damage."""
    try:
        size = file_size(place := located(path))
        with place.open("rb") as file:
            reader = TensorReader(file, size)
            if reader.metadata.get("format") != form:
                raise RequestError(f"{path} is a safetensors file, but was not written by {noun}.save().")
            if (version := reader.metadata.get("version", "")) not in versions:
                raise RequestError(
                    f"{path} has version {version[:20]} of the format, and this exo-jupyter reads up to "
                    f"{versions[-1]}. Upgrade exo-jupyter."
                )
            reader.verify()
            yield reader
    except OSError as error:
        raise RequestError(f"The {noun} {path} cannot be read ({cause_of(error)}).") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"The {noun} {path} is damaged: {error}. Use another copy, or make it again."
        ) from None


def _digest(metadata: dict[str, str], entries: dict[str, TensorEntry], digests: dict[str, str]) -> str:
    tensors = {name: [entry.dtype, entry.shape, digests[name]] for name, entry in entries.items()}
    return hashlib.sha256(json.dumps([metadata, tensors], sort_keys=True).encode()).hexdigest()
