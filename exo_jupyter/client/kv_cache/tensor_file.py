"""A safetensors file with a digest, written and read one tensor at a time.

The safetensors library wants all tensors in memory at once, and a cache may be larger than this machine.
"""

import hashlib
import json
import math
import shutil
import struct
from typing import BinaryIO

import msgspec

from exo_jupyter.protocol.arrays import Tensor

_LENGTH = struct.Struct("<Q")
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


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class TensorWriter:
    """The header comes first and is known last, so the data wait in `spool`."""

    def __init__(self, spool: BinaryIO) -> None:
        self._spool = spool
        self._entries: dict[str, _Entry] = {}
        self._digests: dict[str, str] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        start = self._spool.tell()
        self._spool.write(tensor.data)
        self._entries[name] = _Entry(_NAMES[tensor.dtype], tensor.shape, (start, self._spool.tell()))
        self._digests[name] = hashlib.sha256(tensor.data).hexdigest()

    def finish(self, file: BinaryIO, metadata: dict[str, str]) -> None:
        metadata = metadata | {"sha256": _digest(metadata, self._entries, self._digests)}
        header = msgspec.json.encode({"__metadata__": metadata, **self._entries})
        header += b" " * (-len(header) % 8)
        file.write(_LENGTH.pack(len(header)) + header)
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, file, _BLOCK_BYTES)


class TensorReader:
    """Raises ValueError, with a clause for users, if the file is not as it should be."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size).ljust(_LENGTH.size, b"\xff"))
        self._start = _LENGTH.size + length
        self._data_bytes = size - self._start
        if length > _MAX_HEADER_BYTES or self._data_bytes < 0:
            raise ValueError("it has no safetensors header")
        try:
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
            self.metadata = msgspec.json.decode(header.pop("__metadata__", b"{}"), type=dict[str, str])
            self.entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in header.items()}
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise ValueError("its header cannot be read") from None

    def verify(self) -> None:
        end = 0
        for name, entry in sorted(self.entries.items(), key=lambda item: item[1].data_offsets):
            known = entry.dtype in _TYPES and min(entry.shape, default=0) >= 0
            if not known or entry.data_offsets != (
                end,
                end + math.prod(entry.shape) * _TYPES[entry.dtype][1],
            ):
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


def _digest(metadata: dict[str, str], entries: dict[str, _Entry], digests: dict[str, str]) -> str:
    tensors = {name: [entry.dtype, entry.shape, digests[name]] for name, entry in entries.items()}
    return hashlib.sha256(json.dumps([metadata, tensors], sort_keys=True).encode()).hexdigest()
