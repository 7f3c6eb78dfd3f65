"""Runs one tool call, and puts whatever comes of it into words for the model."""

import asyncio
import contextlib
import contextvars
import inspect
import json
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from exo_jupyter.client.rpc.inbox import Inbox
from exo_jupyter.client.tools.calls import ToolCall, ToolResult
from exo_jupyter.client.tools.functions import Toolbox
from exo_jupyter.client.tools.unabridged import unabridged
from exo_jupyter.protocol.errors import RequestError

_LONGEST_RESULT = 2**20  # characters
_FAULTS = (Exception, SystemExit)  # a tool that wraps a command line may exit


def run(toolbox: Toolbox, call: ToolCall) -> ToolResult:
    try:
        value = _bound(toolbox, call)()
        return result_of(call, _wait_for(value) if inspect.isawaitable(value) else value)
    except _FAULTS as error:
        return _failure(call, error)


async def run_async(toolbox: Toolbox, call: ToolCall) -> ToolResult:
    try:
        value = _bound(toolbox, call)()
        return result_of(call, await value if inspect.isawaitable(value) else value)
    except _FAULTS as error:
        return _failure(call, error)


def result_of(call: ToolCall, value: object) -> ToolResult:
    return ToolResult(call, _sendable(_text(value)))


def not_run(call: ToolCall, reason: str) -> ToolResult:
    quote = f" The call was: {call.raw}" if call.error else ""
    return ToolResult(call, _sendable(f"Not run: {reason}{quote}"), failed=True)


class _RefusedError(Exception):
    """The function was not called."""


def _bound(toolbox: Toolbox, call: ToolCall) -> Callable[[], Any]:
    if call.error:
        raise _RefusedError(f"{call.error.rstrip('.')}.")
    if call.name not in toolbox.functions:
        raise _RefusedError(
            f"there is no tool {call.name!r}. The tools: {', '.join(toolbox.names) or 'none'}."
        )
    try:
        return toolbox.functions[call.name].bind(call.arguments)
    except ValueError as error:
        raise _RefusedError(error) from None


def _failure(call: ToolCall, error: BaseException) -> ToolResult:
    if isinstance(error, _RefusedError):
        return not_run(call, str(error))
    return ToolResult(call, _sendable(f"{type(error).__name__}: {error}"), failed=True)


def _text(value: object) -> str:
    if inspect.isgenerator(value):
        value = list(value)
    try:
        data = msgspec.to_builtins(value, enc_hook=_plain)
        return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return _whole(value)


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump(mode="json")
    return value.tolist() if hasattr(value, "tolist") else _whole(value)


def _whole(value: object) -> str:
    try:
        return unabridged(value, _LONGEST_RESULT)
    except RequestError as error:
        raise RequestError(f"The result cannot be passed on whole: {error}. Return less, or text.") from None


def _sendable(text: str) -> str:
    if (surplus := len(text) - _LONGEST_RESULT) > 0:
        text = f"{text[:_LONGEST_RESULT]}\n[{surplus:,} more characters are left out]"
    return text.encode(errors="backslashreplace").decode()  # a file's name may hold half a surrogate pair


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    """Run an async tool to its end, in another thread, since a notebook's loop is running in this one."""
    loop, done = asyncio.new_event_loop(), Inbox[None]()

    async def guarded() -> tuple[Any, BaseException | None]:
        try:
            return await awaitable, None
        except _FAULTS as error:
            return None, error

    def work() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_until_complete(asyncio.wait([task]))
        done.put(None, True)

    task = loop.create_task(guarded(), context=contextvars.copy_context())
    try:
        threading.Thread(target=work, name="exo-tool", daemon=True).start()
        done.wait()
    finally:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(task.cancel)
    value, error = task.result()
    if error:
        raise error
    return value
