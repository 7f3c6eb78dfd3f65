"""Reads, writes and verifies this host's copy of a model's files."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from exo_jupyter.agent import checksums
from exo_jupyter.agent.leases import copies_folder, repository_name
from exo_jupyter.config.model_files import files_in
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File, Manifest, own_cache
from exo_jupyter.protocol.messages.agent import Stock
from exo_jupyter.protocol.storage import own_name


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE)


def repository_cache(source: str) -> Path:
    return hub_cache() / repository_name(source)


def free_disk(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


class ModelStore:
    """One model's files on this host. A Hub model's are in the Hugging Face cache, which other tools share.

    A folder is used where it is if this host has it too, and is otherwise copied into our own cache.
    A file gets its name only once it is whole and verified. Nothing in a user's folder is ever changed.
    """

    def __init__(self, manifest: Manifest, remote: bool) -> None:
        self._manifest = manifest
        self._remote = remote
        self._blobs: Path | None = None
        self._is_copy = False  # of a folder
        if manifest.revision:
            repository = repository_cache(manifest.source)
            self._folder, self._blobs = repository / "snapshots" / manifest.revision, repository / "blobs"
        else:
            self._folder = Path(manifest.source)
            is_here = all(map(self._has, manifest.files))
            if is_here and self._has_further_files():
                self._folder = self._linked_view()
            elif remote and not is_here:
                self._folder, self._is_copy = copies_folder() / own_name(manifest.source), True

    def stock(self, *, prune: bool = False) -> Stock:
        """Which files this host lacks. Outdated copies count as free space, since a load prunes them."""
        if prune:
            for path in self._outdated():
                path.unlink(missing_ok=True)
        held = {}
        for file in self._manifest.files:
            if not self._has(file) and _size(self._home(file)) == file.size and self._blobs and file.sha256:
                self._link(file)  # another revision has the same file
            if not self._has(file):
                held[file.name] = min(_size(self._partial(file)) or 0, file.size)
        reclaimable = sum(_size(path) or 0 for path in self._outdated())
        return Stock(str(self._folder), held, free_disk(self._folder) + reclaimable)

    def read(self, file: File, offset: int, length: int) -> bytes:
        with self._explained(file), (self._folder / file.name).open("rb") as stream:
            return os.pread(stream.fileno(), length, offset)

    def write(self, file: File, offset: int, data: bytes) -> None:
        with self._explained(file):
            self._partial(file).parent.mkdir(parents=True, exist_ok=True)
            # Never truncated: another load may be writing the same bytes to the same places.
            with open(os.open(self._partial(file), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as stream:
                stream.seek(offset)
                stream.write(data)

    @contextlib.contextmanager
    def staging(self, file: File) -> Iterator[Path]:
        """An empty folder on the cache's disk, for the Hub's client to download `file` into."""
        with self._explained(file):
            self._staging(file).mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(dir=self._staging(file), ignore_cleanup_errors=True)
        with folder:
            yield Path(folder.name)

    def keep(self, file: File, staged: Path) -> int:
        """Take what has arrived in the staging folder as the partial file, and return the bytes now held.

        The Hub's client resumes nothing, and deletes its draft on an error. A second link outlives that.
        """
        partial, arrived = self._partial(file), 0
        with contextlib.suppress(OSError):  # it is linked already, or this file system has no links
            if (staged / file.name).exists():
                (staged / file.name).replace(partial)
            for draft in staged.rglob("*.incomplete"):
                arrived = draft.stat().st_size
                partial.hardlink_to(draft)
        return file.size if self._has(file) else min(arrived or _size(partial) or 0, file.size)

    def digest(self, file: File) -> str:
        with self._explained(file):
            return checksums.sha256(self._folder / file.name)

    def verify(self, file: File, sha256: str) -> str:
        """Discard `file` unless it has this digest. Returns the one that it has."""
        if (found := self.digest(file)) == sha256:
            return found
        path = self._folder / file.name
        if not (self._blobs or self._is_copy):
            raise LoadError(
                f"{Path(self._manifest.source, file.name)} differs from the Jupyter machine's, though it has "
                "the same size and date. Copy it there again, or delete it."
            )
        if self._home(file) != path and not path.is_symlink():  # someone may have saved their own work there
            raise LoadError(f"{path} is not the file that the Hub has under that name. Move it elsewhere.")
        with self._explained(file):
            self._home(file).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        return found

    def commit(self, file: File, sha256: str) -> str:
        partial = self._partial(file)
        with self._explained(file), _turn(partial.parent):
            shutil.rmtree(self._staging(file), ignore_errors=True)  # a killed download leaves its folder
            if self._has(file):  # that other load was quicker
                partial.unlink(missing_ok=True)
                return sha256
            self.write(file, 0, b"")  # an empty file has had no write
            found = checksums.read_sha256(partial)
            if sha256 not in ("", found):
                partial.unlink()
                return found
            if file.modified:
                os.utime(partial, ns=(file.modified, file.modified))
            partial.replace(self._home(file))
            checksums.remember(self._home(file), found)
            self._link(file)
        return found

    def _has_further_files(self) -> bool:
        """A further template, adapter or weight file would change what a rank reads."""
        files = self._manifest.files
        try:
            now = files_in(self._folder, with_code=any(file.is_code for file in files))
        except (LoadError, OSError):
            return True
        return not {file.name for file in now} <= {file.name for file in files}

    def _linked_view(self) -> Path:
        """A folder of links to the model's own files, and to no others."""
        names = [file.name for file in self._manifest.files]
        view = own_cache() / "views" / own_name(self._manifest.source, *names)
        for file in self._manifest.files:
            with self._explained(file), contextlib.suppress(FileExistsError):
                (view / file.name).parent.mkdir(parents=True, exist_ok=True)
                (view / file.name).symlink_to(self._folder / file.name)
        return view

    def _has(self, file: File) -> bool:
        return file.is_at(self._folder / file.name, remote=self._remote)

    def _home(self, file: File) -> Path:
        return self._blobs / file.sha256 if self._blobs and file.sha256 else self._folder / file.name

    def _partial(self, file: File) -> Path:
        home = self._home(file)
        return home.with_name(f"{home.name}.{file.size}-{file.modified}.incomplete")

    def _staging(self, file: File) -> Path:
        return self._partial(file).with_suffix(".staging")

    def _link(self, file: File) -> None:
        home, link = self._home(file), self._folder / file.name
        if home != link:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(home, link.parent))

    def _outdated(self) -> list[Path]:
        """Copies from before the folder changed, which would be read as part of the model."""
        if not self._is_copy:
            return []
        files = self._manifest.files
        current = {self._home(file) for file in files if self._has(file)} | set(map(self._partial, files))
        return [path for path in self._folder.rglob("*") if path not in current and path.is_file()]

    @contextlib.contextmanager
    def _explained(self, file: File) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise LoadError(
                    f"The disk is full while {file.name} is written to {self._folder}. Free some space and "
                    "load again: the transfer will resume."
                ) from None
            raise LoadError(f"{self._folder / file.name} cannot be used ({error.strerror}).") from None


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """One process at a time, where the file system can lock."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None
