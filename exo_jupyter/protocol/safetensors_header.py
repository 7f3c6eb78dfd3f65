"""Reads and writes the header of a safetensors file, for weights and saved caches alike."""

from collections.abc import Mapping
from typing import BinaryIO

import msgspec

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class TensorEntry(msgspec.Struct):
    dtype: str  # safetensors' own names: "BF16", "F16", "F32", "U32"...
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # from the end of the header


def header_length(prefix: bytes, file_size: int, limit: int = MAX_HEADER_BYTES) -> int:
    """The length that a file's first 8 bytes give its header, or 0 if it cannot have such a header."""
    length = int.from_bytes(prefix, "little")
    return length if length <= min(file_size - 8, limit) else 0


def read_header(file: BinaryIO, length: int) -> tuple[dict[str, TensorEntry], msgspec.Raw]:
    """The tensors, and the metadata as JSON. Raises ValueError with the cause if they cannot be read."""
    try:
        header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        metadata = header.pop("__metadata__", msgspec.Raw(b"{}"))
        return {name: msgspec.json.decode(raw, type=TensorEntry) for name, raw in header.items()}, metadata
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from None


def encode_header(entries: Mapping[str, TensorEntry], metadata: Mapping[str, str] | None = None) -> bytes:
    """All that comes before the data, which it aligns to 8 bytes."""
    header = msgspec.json.encode({"__metadata__": metadata, **entries} if metadata else entries)
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header
