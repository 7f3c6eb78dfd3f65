"""Saves a conversation as JSON that holds data alone, and reads it back."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from exo_jupyter.client.chat.history import CutReason, History, SavedAnswer, entries_of
from exo_jupyter.client.chat.probabilities import record_of
from exo_jupyter.client.user_files import PathLike, file_size, located
from exo_jupyter.protocol.atomic_write import replacing
from exo_jupyter.protocol.errors import ExoError, cause_of
from exo_jupyter.protocol.files import decode_text

_FORMAT = "exo-jupyter-chat"
_VERSION: Literal[2] = 2  # 1 has no `answers`
_MAX_BYTES = 2**28


class Saved(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: str
    version: Literal[1, 2]
    model: str = ""  # for the reader: any model can go on with it
    options: dict[str, Any] = {}
    tools: list[Any] = []
    messages: list[Any]
    endings: dict[int, CutReason] = {}  # by the index of a message
    answers: dict[int, SavedAnswer] | msgspec.UnsetType = msgspec.UNSET  # likewise

    def history(self) -> History:
        answers = {} if self.answers is msgspec.UNSET else self.answers
        return History(
            tuple(
                replace(each, ending=self.endings.get(at), saved=answers.get(at))
                for at, each in enumerate(entries_of(self.messages))
            )
        )


def write(path: PathLike, history: History, model: str, tools: list[Any], options: dict[str, Any]) -> None:
    endings = {index: entry.ending for index, entry in enumerate(history.entries) if entry.ending}
    answers = {at: _storable(record_of(e)) for at, e in enumerate(history.entries) if e.reply or e.saved}
    saved = Saved(
        format=_FORMAT,
        version=_VERSION if answers else 1,
        model=model,
        options=options,
        tools=tools,
        messages=history.messages,
        endings=endings,
        answers=answers or msgspec.UNSET,
    )
    data = json.dumps(msgspec.to_builtins(saved), ensure_ascii=False, indent=2).encode() + b"\n"
    try:
        if len(data) > _MAX_BYTES:
            raise OSError(f"it would be larger than the limit of {_MAX_BYTES // 2**20} MiB")
        with replacing(located(path)) as file:
            file.write(data)
    except (OSError, ValueError) as error:
        raise ExoError(
            f"The chat cannot be saved as {path} ({cause_of(error)}). Choose another path."
        ) from None


def _storable(answer: SavedAnswer) -> SavedAnswer:
    """JSON has no number for NaN. Such an answer loses its tokens, and keeps its seed."""
    is_finite = all(map(math.isfinite, answer.logprobs))
    return answer if is_finite else msgspec.structs.replace(answer, tokens=[], logprobs=[])


def read(path: PathLike) -> Saved:
    try:
        data = json.loads(decode_text(_contents(located(path))))
    except OSError as error:
        raise ExoError(f"The chat {path} cannot be read ({cause_of(error)}).") from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise ExoError(
            f"{path} was not written by chat.save. If it holds OpenAI-style messages, read them with the "
            "json module and pass them to model.chat(messages=...)."
        )
    if isinstance(version := data.get("version"), int) and version > _VERSION:
        raise ExoError(
            f"{path} has version {version} of the format, and this exo-jupyter reads up to {_VERSION}. "
            "Upgrade exo-jupyter."
        )
    try:
        return msgspec.convert(data, Saved, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, error) from None


def damaged(path: PathLike, error: Exception) -> ExoError:
    return ExoError(f"The chat {path} is damaged: {str(error).rstrip('.')}. Repair it, or use an older copy.")


def _contents(path: Path) -> bytes:
    if file_size(path) > _MAX_BYTES:
        raise OSError(f"it is larger than the limit of {_MAX_BYTES // 2**20} MiB")
    return path.read_bytes()
