"""The errors that users see, and their form on the wire."""

import traceback
from collections.abc import Collection
from typing import Any, Literal

from exo_jupyter.protocol.wire import Message

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"  # OpenAI's code for a prompt that is too long
OUT_OF_ROOM = "out_of_room"  # the caches that are held leave too little memory
CACHE_FREED = "cache_freed"  # or its model has been loaded again
CACHE_CHANGED = "cache_changed"  # since the trace that was to run on it again
NO_GRADIENTS_AS_LOADED = "no_gradients_as_loaded"  # the model would have them with other options
QUEUE_FULL = "queue_full"  # the client has as many unfinished requests as it may
RANK_CRASHED = "rank_crashed"  # the request itself ends ranks, so sending it again would not help
REPLY_TOO_LARGE = "reply_too_large"
REQUEST_CANCELLED = "request_cancelled"  # by its ticket, so not by its caller
LOAD_CANCELLED = "load_cancelled"
LOAD_SUPERSEDED = "load_superseded"  # a later load has taken the name before this one was ready
MODEL_IN_USE = "model_in_use"  # so its files stay on the disk
DAMAGED_CHECKPOINT = "damaged_checkpoint"  # a file or tensor is missing or misshapen, so no engine can run it
ENGINE_DECLINED = "engine_declined"  # the engine asked for, or every one, refuses the model or an option
NO_SERVER = "no_server"  # `connect` finds none, or the one that it found has stopped
NO_SUCH_SOURCE = "no_such_source"  # it is no folder, and the Hub does not offer it


class ExoError(Exception):
    """The base of every error that exo-jupyter raises.

    Attributes:
        code: The cause, for programs to act on, such as "context_length_exceeded". Most errors have None.
    """

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code


class LoadError(ExoError):
    """A model could not be planned, fetched or started."""


class NameInUseError(LoadError):
    """Internal: lets a route answer with a status of its own. Clients see a LoadError."""


class RequestError(ExoError):
    """This request was refused or failed. The model is unharmed."""


class RankError(ExoError):
    """A rank was lost.

    Attributes:
        rank: Its number, or None if the launcher was lost rather than one rank.
        host: The machine that it ran on.
        partial: The Reply so far, if a reply was being generated.
    """

    def __init__(
        self, message: str, rank: int | None = None, host: str | None = None, *, code: str | None = None
    ) -> None:
        super().__init__(message, code=code)
        self.rank = rank
        self.host = host
        self.partial: Any = None


class RestartWarning(RuntimeWarning):
    """A rank was lost. The model is being relaunched, and the request will carry on."""


class ReplayWarning(RuntimeWarning):
    """A replay differs from its record.

    Attributes:
        differences: Each in words: of the model, of its set-up, or of what came out.
    """

    def __init__(self, differences: list[str]) -> None:
        super().__init__(differences)
        self.differences = differences

    def __str__(self) -> str:
        return f"The replay differs from its record in: {'; '.join(self.differences)}."


class ChatWarning(RuntimeWarning):
    """A chat has left something out: old turns from its prompt, a tool call, or an option from its file."""


def no_such_adapter(name: str, known: Collection[str]) -> RequestError:
    listed = f"Its adapters are {', '.join(map(repr, known))}." if known else "It was loaded with none."
    return RequestError(
        f"The model has no adapter {name!r}. {listed} To add one, load the model again with "
        f"adapters={{{name!r}: FOLDER}}."
    )


def unusable_draft(source: str, cause: Exception) -> LoadError:
    """A draft loads by the same code as its model, so an error must say whose it is."""
    code = cause.code if isinstance(cause, ExoError) else None
    return LoadError(f"The draft {source} cannot be used. {cause}", code=code)


class Failure(Message, frozen=True):
    """An ExoError in transit."""

    kind: Literal["load", "request", "rank", "other"]
    message: str
    rank: int | None = None
    host: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: ExoError) -> "Failure":
        match error:
            case RankError():
                return cls("rank", str(error), error.rank, error.host, error.code)
            case LoadError():
                return cls("load", str(error), code=error.code)
            case RequestError():
                return cls("request", str(error), code=error.code)
        return cls("other", str(error), code=error.code)

    def error(self) -> ExoError:
        if self.kind == "rank":
            return RankError(self.message, self.rank, self.host, code=self.code)
        kind = {"load": LoadError, "request": RequestError, "other": ExoError}[self.kind]
        return kind(self.message, code=self.code)


def cause_of(error: Exception) -> str:
    """What went wrong, without the number and the path that an OSError adds."""
    return getattr(error, "strerror", None) or str(error)


def request_failure(error: BaseException, rank: int) -> Failure:
    """What a caller is told when a rank meets `error` while it works on their request."""
    if isinstance(error, RequestError):
        return Failure.of(error)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(
        "request", f"This request failed on rank {rank}; the model is still running.\n{trace}", rank
    )
