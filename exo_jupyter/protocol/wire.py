"""What every message has in common, and how it becomes bytes."""

import struct
from typing import TYPE_CHECKING, BinaryIO

import msgspec

if TYPE_CHECKING:
    import asyncio

FRAME_HEADER = struct.Struct("!Q")


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Plain data inside a message."""


class Message(Record, frozen=True, tag=True):
    """Data that carries its class name, so that it can be one member of a union."""


encode = msgspec.msgpack.encode


def frame(message: object) -> bytes:
    """A message for a byte stream: its length, then MessagePack."""
    body = encode(message)
    return FRAME_HEADER.pack(len(body)) + body


def read_frame(stream: BinaryIO) -> bytes:
    header = stream.read(FRAME_HEADER.size)
    if len(header) == FRAME_HEADER.size:
        (length,) = FRAME_HEADER.unpack(header)
        if len(body := stream.read(length)) == length:
            return body
    raise EOFError


async def receive_frame(stream: "asyncio.StreamReader") -> bytes:
    """Reads one frame's body. Raises a kind of EOFError, as `read_frame` does."""
    (length,) = FRAME_HEADER.unpack(await stream.readexactly(FRAME_HEADER.size))
    return await stream.readexactly(length)
