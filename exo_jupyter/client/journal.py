"""Records how far a long run over many inputs has come, so that a second run does only what is missing.

A journal is a JSON file, which is only ever replaced whole, and a file beside it with a digest of each input.
Whatever was written after the last replacement does not count, so a run may be killed at any moment.
"""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Generic, TypeVar

import msgspec

from exo_jupyter.client.user_files import file_size, write_at
from exo_jupyter.protocol.atomic_write import replacing
from exo_jupyter.protocol.errors import RequestError

Contents = TypeVar("Contents")
Count = Annotated[int, msgspec.Meta(ge=0)]

_DIGEST_BYTES = 16
_DIGESTED = "digest:"  # begins a setting whose value would mean nothing to a reader
_LARGEST = 2**24  # bytes of JSON


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]


def digested(data: bytes) -> str:
    """A setting that is too large to record as it is."""
    return _DIGESTED + digest_of(data).hex()


class _Heading(msgspec.Struct):
    format: str
    version: int


class Recorded(_Heading, Generic[Contents]):
    """What a journal says: the first `done` inputs, with these settings, have given these contents."""

    settings: dict[str, str]
    done: Count
    contents: Contents

    def differences(self, settings: Mapping[str, str]) -> list[str]:
        """The settings that are recorded otherwise, in words. A later release may know of more."""
        return [
            name if _DIGESTED in then + now else f"{name} ({then[:200]} there, {now[:200]} here)"
            for name, now in settings.items()
            if (then := self.settings.get(name, now)) != now
        ]


@dataclass(frozen=True)
class JournalFormat(Generic[Contents]):
    """One kind of run, such as "harvest", and the newest version of what it writes."""

    kind: str
    version: int
    recorded: type[Recorded[Contents]]

    @property
    def name(self) -> str:
        return f"exo-jupyter-{self.kind}"

    def read(self, path: Path) -> Recorded[Contents]:
        """Raises ValueError if the file is damaged."""
        if file_size(path) > _LARGEST:
            raise ValueError(f"{path.name} is too large")
        data = path.read_bytes()
        try:
            heading = msgspec.json.decode(data, type=_Heading)
            if heading.format != self.name:
                raise RequestError(f"{path} was not written by a {self.kind}.")
            if heading.version > self.version:
                raise RequestError(
                    f"{path} has version {heading.version} of the format, and this exo-jupyter reads up to "
                    f"{self.version}. Upgrade exo-jupyter."
                )
            return msgspec.json.decode(data, type=self.recorded)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"{path.name} is not the journal of a {self.kind} ({error})") from None


def digests_beside(path: Path) -> Path:
    return path.with_suffix(".inputs")


class Journal(Generic[Contents]):
    """One run's hold on the journal at `path`. Until it is closed or its process ends, others are refused."""

    def __init__(self, path: Path, form: JournalFormat[Contents], settings: Mapping[str, str]) -> None:
        self._path, self._form, self._settings = path, form, dict(settings)
        self._digests = os.open(digests_beside(path), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(self._digests, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._digests)
            raise RequestError(
                f"Another {form.kind} is writing to {path.parent}. Wait for it, or choose another place."
            ) from None
        except OSError:  # a file system without locks
            pass

    def read(self) -> Recorded[Contents] | None:
        return self._form.read(self._path) if os.path.lexists(self._path) else None

    def digests(self, done: int) -> Iterator[bytes]:
        """Those of the first `done` inputs. Raises ValueError if some are lost."""
        if os.fstat(self._digests).st_size < done * _DIGEST_BYTES:
            raise ValueError(f"{digests_beside(self._path).name} is cut short")
        return (os.pread(self._digests, _DIGEST_BYTES, number * _DIGEST_BYTES) for number in range(done))

    def commit(self, done: int, newest: Sequence[bytes], contents: Contents) -> None:
        """Record that `done` inputs are done, of which the last have the digests `newest`.

        Their results must be on the disk. A commit that was interrupted can be repeated.
        """
        write_at(self._digests, b"".join(newest), (done - len(newest)) * _DIGEST_BYTES)
        os.fsync(self._digests)
        recorded = Recorded(self._form.name, self._form.version, self._settings, done, contents)
        with replacing(self._path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(recorded)) + b"\n")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._digests, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
        os.close(self._digests)
