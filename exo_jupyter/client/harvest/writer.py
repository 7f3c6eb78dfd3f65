"""Appends texts to the files of a harvest, so that they are whole wherever the writing stops.

Rows go to the arrays first. Once they are on the disk the journal counts them, and then the headers do.
"""

import contextlib
import errno
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from exo_jupyter.client.harvest.layout import (
    FORMAT,
    INDEX,
    JOURNAL,
    PIECES,
    TEXTS,
    TOKENS,
    Counts,
    Manifest,
    mapped_arrays,
    reading,
)
from exo_jupyter.client.journal import Journal, Recorded, digests_beside, named
from exo_jupyter.client.user_files import write_at
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import RequestError, cause_of

_COMMIT_SECONDS = 1.0  # the most work that a killed kernel loses
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Harvested(NamedTuple):
    """What one text adds to a harvest."""

    digest: bytes
    length: int  # in tokens, before it was cut
    tokens: Sequence[int] = ()
    pieces: Sequence[bytes] = ()
    positions: Sequence[int] = ()  # of its rows
    activations: Mapping[int, Floats] = {}  # by layer


class HarvestWriter:
    """One run's hold on a folder. It refuses one that holds something else, and leaves that as it is.

    Attributes:
        earlier: The digests of the texts that are there already.
        counts: What has been added so far, with those.
    """

    def __init__(self, folder: Path, manifest: Manifest, settings: Mapping[str, str]) -> None:
        self._folder, self._manifest, self._settings = folder, manifest, settings
        self._descriptors: dict[str, int] = {}
        self._pending: list[tuple[bytes, Counts]] = []  # each text since the last commit
        self._due = time.monotonic() + _COMMIT_SECONDS
        self.earlier: Iterable[bytes] = ()

    @property
    def counts(self) -> Counts:
        return self._pending[-1][1] if self._pending else self._manifest.counts

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack, self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(journal := self._folder / JOURNAL):
                digests = digests_beside(journal)  # a run that was killed at its start leaves it empty
                is_used = digests.exists() and digests.stat().st_size > 0
                self._check_free(*[digests] * is_used, *self._paths(self._manifest))
            self._journal = stack.enter_context(contextlib.closing(Journal(journal, FORMAT, self._settings)))
            with reading(self._folder):
                recorded = self._journal.read()
            if recorded and recorded.contents.counts.texts:
                self._go_on(recorded)
            else:
                self._begin(recorded.contents if recorded else None)
            for path in self._paths(self._manifest):
                self._descriptors[path.name] = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, self._descriptors[path.name])
            self._cut()
            self._write_headers()
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def add(self, text: Harvested) -> None:
        before, positions = self.counts, np.array(text.positions, np.int64)
        tokens, pieces = np.array(text.tokens, np.int64), np.frombuffer(b"".join(text.pieces), np.uint8)
        after = Counts(
            texts=before.texts + 1,
            rows=before.rows + len(positions),
            tokens=before.tokens + len(tokens),
            bytes=before.bytes + len(pieces),
            cut=before.cut + (text.length > (self._manifest.max_tokens or text.length)),
            empty=before.empty + (not len(positions)),
            longest=max(before.longest, text.length),
        )
        ends = before.bytes + np.cumsum(list(map(len, text.pieces)), dtype=np.int64)
        additions: dict[str, ArrayLike] = {
            **{self._manifest.name_of(layer): rows for layer, rows in text.activations.items()},
            INDEX: np.column_stack([np.full_like(positions, before.texts), positions, tokens[positions]]),
            TEXTS: [[before.tokens, after.tokens]],
            TOKENS: np.column_stack([tokens, ends]),
            PIECES: pieces,
        }
        with self._writing():
            for file, grown in zip(self._manifest.files(before), self._manifest.files(after), strict=True):
                if count := grown.length - file.length:
                    rows = np.asarray(additions[file.name], file.dtype).reshape(count, *file.row_shape)
                    write_at(self._descriptors[file.name], Tensor.of(rows).data, file.nbytes)
            self._pending.append((text.digest, after))
            if time.monotonic() >= self._due:
                self._commit(complete=False)

    def finish(self) -> None:
        """Note that there are no more texts."""
        if self._pending or not self._manifest.complete:
            with self._writing():
                self._commit(complete=True)

    def salvage(self) -> None:
        """After a failure, keep the whole texts. On a full disk the last ones make room for the journal."""
        with contextlib.suppress(OSError, ValueError):
            if recorded := self._journal.read():  # an interrupt may have come in the middle of a commit
                self._pending = [each for each in self._pending if each[1].texts > recorded.done]
                self._manifest = replace(self._manifest, counts=recorded.contents.counts)
            for tries in itertools.count():
                self._cut()
                if not self._pending:
                    break
                try:
                    self._commit(complete=False)
                except OSError:
                    del self._pending[-(2**tries) :]
            self._write_headers()

    def _begin(self, unused: Manifest | None) -> None:
        """`unused` is that of an earlier run which finished no text, and so binds this one to nothing."""
        own = self._paths(unused) if unused else []
        self._check_free(*(path for path in self._paths(self._manifest) if path not in own))
        for path in own:
            path.unlink(missing_ok=True)
        self._journal.commit(0, [], self._manifest)

    def _go_on(self, recorded: Recorded[Manifest]) -> None:
        then, limit = recorded.contents, self._manifest.max_tokens
        differences = recorded.differences(self._settings)
        # Another limit will do if it leaves every text so far as it is.
        if limit != then.max_tokens and (then.counts.cut or (limit and limit < then.counts.longest)):
            differences.append(f"max_tokens ({then.max_tokens} there, {limit} here)")
        if differences:
            raise RequestError(
                f"{self._folder} holds a harvest of {then.model[:200]} that differs from this one in: "
                f"{named(differences)}. Repeat its call to go on with it, or "
                "harvest into another folder."
            )
        with reading(self._folder):
            if (then.site, then.row_shapes) != (self._manifest.site, self._manifest.row_shapes):
                raise ValueError(f"{JOURNAL} contradicts itself")
            mapped_arrays(self._folder, recorded)
            self.earlier = self._journal.digests(recorded.done)
        self._manifest = replace(then, max_tokens=limit)

    def _check_free(self, *paths: Path) -> None:
        if taken := [path.name for path in paths if os.path.lexists(path)]:
            raise RequestError(
                f"{self._folder} has {', '.join(taken[:5])}, which no {JOURNAL} there lists, and which this "
                "harvest would overwrite. Choose another folder."
            )

    def _commit(self, *, complete: bool) -> None:
        manifest = replace(self._manifest, counts=self.counts, complete=complete)
        try:
            for descriptor in self._descriptors.values():
                os.fsync(descriptor)
        except OSError:  # a second try would succeed, though the rows are lost
            self._pending = []
            raise
        self._journal.commit(manifest.counts.texts, [digest for digest, _ in self._pending], manifest)
        self._manifest, self._pending = manifest, []
        self._write_headers()
        self._due = time.monotonic() + _COMMIT_SECONDS

    def _cut(self) -> None:
        """Drop whatever follows the last whole text."""
        for file in self._manifest.files(self.counts):
            os.ftruncate(self._descriptors[file.name], file.nbytes)

    def _write_headers(self) -> None:
        for file in self._manifest.files():
            write_at(self._descriptors[file.name], file.header(file.length), 0)

    def _paths(self, manifest: Manifest) -> list[Path]:
        return [self._folder / file.name for file in manifest.files()]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = (
                "Make room there, and repeat the call."
                if error.errno in _NO_ROOM
                else "Choose a folder that you can write to. exo.open_harvest only reads."
            )
            raise RequestError(
                f"The harvest cannot be written to {self._folder} ({cause_of(error)}). {remedy}"
            ) from None
