"""Swaps held caches out to the disk before ranks are stopped on purpose, and into the ranks that follow.

Only caches that the request log cannot replay are swapped: all others are rebuilt from their histories.
"""

import asyncio
import contextlib
import tempfile
import threading
from collections.abc import Awaitable, Callable, Collection
from typing import BinaryIO, TypeVar

import msgspec

from exo_jupyter.protocol.errors import Failure, LoadError, RequestError
from exo_jupyter.protocol.files import own_cache
from exo_jupyter.protocol.llm.held_rows import HeldRows, unpack_heads
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.llm.kv_cache import (
    Examine,
    Examined,
    Export,
    Import,
    ReadLayer,
    Release,
    RowEdits,
    WriteLayer,
)
from exo_jupyter.protocol.llm.requests import Finished, Outline, Outlined, Output, Work
from exo_jupyter.protocol.wire import frame, read_frame

PATIENCE_SECONDS = 60.0  # for each answer of the ranks, which first finish their work on that cache

Ask = Callable[[Work], Awaitable[list[Output]]]  # raises RankError once the ranks are lost
Expected = TypeVar("Expected")
_decoder: msgspec.msgpack.Decoder[Import | WriteLayer] = msgspec.msgpack.Decoder(Import | WriteLayer)


class CacheSwap:
    """Keeps each cache as the requests that make it again. Users' requests must be paused meanwhile.

    Attributes:
        longest: The context that its fullest cache needs.
    """

    def __init__(self) -> None:
        self._file = _SwapFile()
        self._offsets: dict[int, list[int]] = {}  # of each cache's requests
        self.longest = 0

    async def swap_out(self, ask: Ask, untraceable: Callable[[], Collection[int]]) -> None:
        """Raises LoadError if a cache would be lost. Running work may add to `untraceable` meanwhile."""
        seen: set[int] = set()
        while due := set(untraceable()) - seen:
            for cache in due:
                try:
                    await self._swap_out(ask, cache)
                except (RequestError, OSError) as error:
                    if cache in untraceable():  # else it was freed
                        raise LoadError(
                            "A held cache that was restored, hooked or much changed cannot be rebuilt, and "
                            f"could not be set aside. {_explained(error)} Otherwise free that cache, or "
                            "unload the model."
                        ) from None
            seen |= due

    async def swap_in(self, ask: Ask, held: Collection[int]) -> dict[int, str]:
        """For each of `held` that it has: why it could not be put back, or "" if it was."""
        problems = {}
        for cache in self._offsets.keys() & held:
            try:
                for offset in self._offsets[cache]:
                    await _answer(ask, await asyncio.to_thread(self._file.read, offset), Finished)
                problems[cache] = ""
            except (RequestError, OSError) as error:
                problems[cache] = _explained(error)
                await ask(Release(cache))  # it may have only some of its layers
        return problems

    def clear(self) -> None:
        self._file.close()
        self._file, self._offsets, self.longest = _SwapFile(), {}, 0

    async def _swap_out(self, ask: Ask, cache: int) -> None:
        if isinstance((await _outputs(ask, Examine(cache)))[-1], Failure):
            return  # an earlier loss took it
        file = self._file
        outline, _ = await _answer(ask, Outline(), Outlined)
        state, parts = await _answer(ask, Export(cache), Examined)
        arrays = {part.name: part.values for part in parts if isinstance(part, Found)}
        edits = next(part.edits for part in parts if isinstance(part, RowEdits))
        tokens = tuple(arrays["all_tokens"].raw().tolist())
        beginning = Import(
            cache,
            tokens,
            state.positions,
            arrays.get("logits"),
            edits,
            state.revision,
            state.heads,
            state.adapter,
        )
        offsets = [await asyncio.to_thread(file.append, beginning)]
        for layer in range(len(outline.layers)):
            _, parts = await _answer(ask, ReadLayer(cache, layer), Examined)
            tensors = {part.name: part.values for part in parts if isinstance(part, Found)}
            offsets.append(await asyncio.to_thread(file.append, WriteLayer(cache, layer, tensors)))
        now, _ = await _answer(ask, Examine(cache), Examined)
        if now.revision != state.revision:
            raise RequestError("It changed while it was being read. Try again.")
        rows = HeldRows.of(state.positions, state.length, unpack_heads(state.heads, len(state.positions)))
        self._offsets[cache], self.longest = offsets, max(self.longest, rows.fullest(state.length))


class _SwapFile:
    """A nameless file, which nobody else can read and no crash leaves behind. Safe from any thread."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._lock = threading.Lock()  # a thread goes on after the task that waits for it is cancelled

    def append(self, work: Import | WriteLayer) -> int:
        with self._lock:
            if self._file is None:
                own_cache().mkdir(parents=True, exist_ok=True)  # /tmp may be memory, which is what is short
                self._file = tempfile.TemporaryFile(dir=own_cache())  # noqa: SIM115
            offset = self._file.seek(0, 2)
            self._file.write(frame(work))
            self._file.flush()
            return offset

    def read(self, offset: int) -> Import | WriteLayer:
        with self._lock:
            assert self._file
            self._file.seek(offset)
            return _decoder.decode(read_frame(self._file))

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
                self._file.close()


async def _outputs(ask: Ask, work: Work) -> list[Output]:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            return await ask(work)
    except TimeoutError:
        raise RequestError(
            f"The ranks did not get to it within {PATIENCE_SECONDS:g} s. If a reply is being added to it, "
            "cancel that or let it end, and try again."
        ) from None


async def _answer(ask: Ask, work: Work, expected: type[Expected]) -> tuple[Expected, list[Output]]:
    *parts, ending = await _outputs(ask, work)
    if not isinstance(ending, expected):
        raise RequestError(ending.message if isinstance(ending, Failure) else "It was freed.")
    return ending, parts


def _explained(error: RequestError | OSError) -> str:
    if isinstance(error, OSError):
        return f"{own_cache()} cannot hold it ({error.strerror}). Make room there, and try again."
    return str(error)
