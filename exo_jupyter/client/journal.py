"""Records how far a long run over many inputs has come, so that a second run does only what is missing.

A journal has the run's settings and a digest of each input that is done, and one writer at a time. A run may
be killed at any moment, since what was not written whole does not count. It has two layouts: `Journal` for
results that come in order and lie in files of their own, and `LineJournal` for small ones in any order.
"""

import codecs
import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Generic, TypeVar

import msgspec

from exo_jupyter.client.user_files import file_size, write_at
from exo_jupyter.protocol.atomic_write import replacing
from exo_jupyter.protocol.errors import RequestError

Contents = TypeVar("Contents")
Head = TypeVar("Head", bound="Heading")
Entry = TypeVar("Entry", bound="Line")
Count = Annotated[int, msgspec.Meta(ge=0)]

_SYNC_SECONDS = 1.0  # between two flushes to the disk
_DIGEST_BYTES = 16
_DIGESTED = "digest:"  # begins a setting whose value would mean nothing to a reader
_LARGEST = 2**24  # bytes of JSON
_NAMED_DIFFERENCES = 3


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]


def digested(data: bytes) -> str:
    """A setting that is too large to record as it is."""
    return _DIGESTED + digest_of(data).hex()


class _Label(msgspec.Struct):
    format: str
    version: int


class Heading(_Label):
    """What a journal begins with: all that decides its results, besides the inputs."""

    settings: dict[str, str]

    def differences(self, settings: Mapping[str, str]) -> list[str]:
        """The settings that are recorded otherwise, in words. A later release may know of more."""
        return [
            name if _DIGESTED in then + now else f"{name} ({then[:200]} there, {now[:200]} here)"
            for name, now in settings.items()
            if (then := self.settings.get(name, now)) != now
        ]


def named(differences: Sequence[str]) -> str:
    return "; ".join(differences[:_NAMED_DIFFERENCES])


class Recorded(Heading, Generic[Contents]):
    """What a `Journal` says: the first `done` inputs, with these settings, have given these contents."""

    done: Count
    contents: Contents


@dataclass(frozen=True)
class JournalFormat(Generic[Head]):
    """One kind of run, such as "harvest", and the newest version of what it writes."""

    kind: str
    version: int
    heading: type[Head]

    @property
    def name(self) -> str:
        return f"exo-jupyter-{self.kind}"

    def read(self, path: Path) -> Head:
        """Raises ValueError if the file is damaged."""
        if file_size(path) > _LARGEST:
            raise ValueError(f"{path.name} is too large")
        return self.decode(path, path.read_bytes())

    def decode(self, path: Path, data: bytes) -> Head:
        try:
            label = msgspec.json.decode(data, type=_Label)
            if label.format != self.name:
                raise RequestError(f"{path} was not written by a {self.kind}. Choose another place.")
            if label.version > self.version:
                raise RequestError(
                    f"{path} has version {label.version} of the format, and this exo-jupyter reads up to "
                    f"{self.version}. Upgrade exo-jupyter."
                )
            return msgspec.json.decode(data, type=self.heading)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"{path.name} is not the journal of a {self.kind} ({error})") from None


class _Held:
    """One run's hold on a file. Until it is closed or its process ends, others are refused."""

    def __init__(self, path: Path, kind: str, place: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise RequestError(
                f"Another {kind} is writing to {place}. Wait for it, or choose another place."
            ) from None
        except OSError:  # a file system without locks
            pass

    def close(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
        os.close(self._descriptor)


def digests_beside(path: Path) -> Path:
    return path.with_suffix(".inputs")


class Journal(_Held, Generic[Contents]):
    """A JSON file, which is only ever replaced whole, and a file beside it with the inputs' digests."""

    def __init__(
        self, path: Path, form: JournalFormat[Recorded[Contents]], settings: Mapping[str, str]
    ) -> None:
        super().__init__(digests_beside(path), form.kind, path.parent)
        self._path, self._form, self._settings = path, form, dict(settings)

    def read(self) -> Recorded[Contents] | None:
        return self._form.read(self._path) if os.path.lexists(self._path) else None

    def digests(self, done: int) -> Iterator[bytes]:
        """Those of the first `done` inputs. Raises ValueError if some are lost."""
        if os.fstat(self._descriptor).st_size < done * _DIGEST_BYTES:
            raise ValueError(f"{digests_beside(self._path).name} is cut short")
        return (os.pread(self._descriptor, _DIGEST_BYTES, number * _DIGEST_BYTES) for number in range(done))

    def commit(self, done: int, newest: Sequence[bytes], contents: Contents) -> None:
        """Record that `done` inputs are done, of which the last have the digests `newest`.

        Their results must be on the disk. A commit that was interrupted can be repeated.
        """
        write_at(self._descriptor, b"".join(newest), (done - len(newest)) * _DIGEST_BYTES)
        os.fsync(self._descriptor)
        recorded = Recorded(self._form.name, self._form.version, self._settings, done, contents)
        with replacing(self._path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(recorded)) + b"\n")


class Line(msgspec.Struct):
    """One input's line in a `LineJournal`. A subclass adds its result."""

    index: Count
    input: str  # a digest


class LineJournal(_Held):
    """A JSON Lines file that only grows: the heading, and then a line for each input that is done.

    Nothing in it changes before the first `append`, so a run that is refused leaves it as it was.
    """

    def __init__(self, path: Path, form: JournalFormat[Heading], settings: Mapping[str, str]) -> None:
        super().__init__(path, form.kind, path)
        self._path, self._form = path, form
        self._lead = msgspec.json.encode(Heading(form.name, form.version, dict(settings))) + b"\n"
        self._end = 0  # of the last whole line. `_lead` goes there, before the next one
        self._due = 0.0

    def heading(self) -> Heading | None:
        """None if the file has nothing yet. Raises ValueError if it is no such journal."""
        file_size(self._path)  # which refuses a pipe
        with open(self._descriptor, "rb", closefd=False) as file:
            first = file.readline(_LARGEST)
        opening = self._lead[: self._lead.index(b",")]
        if not set(first) & set(b"\r\n") and first[: len(opening)] == opening[: len(first)]:
            return None  # or the first write was cut short
        heading = self._form.decode(self._path, first.removeprefix(codecs.BOM_UTF8))
        self._pass(first)
        return heading

    def lines(self, kind: type[Entry]) -> Iterator[Entry]:
        """Those after `heading`. Take all before an `append`. Raises ValueError for a damaged one."""
        decoder = msgspec.json.Decoder(kind)
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(self._end)
            for number, data in enumerate(file if self._end else (), 2):
                try:
                    yield from () if data.isspace() else [decoder.decode(data)]
                except (ValueError, RecursionError) as error:
                    if data.endswith(b"\n"):
                        raise ValueError(f"its line {number:,} cannot be read ({error})") from None
                    return  # its writer was stopped in the middle of it
                self._pass(data)

    def append(self, line: Line) -> None:
        """When this returns, the line outlasts the process."""
        data = self._lead + msgspec.json.encode(line) + b"\n"
        os.ftruncate(self._descriptor, self._end)
        write_at(self._descriptor, data, self._end)
        self._pass(data)
        if time.monotonic() >= self._due:
            os.fsync(self._descriptor)
            self._due = time.monotonic() + _SYNC_SECONDS

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.fsync(self._descriptor)
        super().close()

    def _pass(self, data: bytes) -> None:
        """Go on after these lines. An editor may have left the last one without its end."""
        self._end, self._lead = self._end + len(data), b"" if data.endswith(b"\n") else b"\n"
