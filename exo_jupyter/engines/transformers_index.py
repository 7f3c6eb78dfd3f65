"""Keeps transformers' index of its models on disk, which halves the time that its import takes.

transformers makes that index at every import, by reading the source of all its models.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.files import own_cache

_MODULE, _FUNCTION = "transformers.utils.import_utils", "create_import_structure_from_path"

# A folder has its subfolders by their names, and its modules' public names by the packages that they need.
Index = dict[str | frozenset[str], Any]


class _Folder(msgspec.Struct):
    folders: dict[str, "_Folder"]
    modules: list[tuple[frozenset[str], dict[str, set[str]]]]

    @classmethod
    def of(cls, index: Index) -> "_Folder":
        folders = {key: cls.of(value) for key, value in index.items() if isinstance(key, str)}
        return cls(folders, [(key, value) for key, value in index.items() if not isinstance(key, str)])

    def index(self) -> Index:
        return {**dict(self.modules), **{name: folder.index() for name, folder in self.folders.items()}}


class _Record(msgspec.Struct):
    files: str  # a digest of the names, sizes and times of those that it was made from
    models: _Folder


class _Interceptor:
    """An import hook that finds nothing. It only gives us a turn before transformers uses the function."""

    def __init__(self) -> None:
        self.module: Any = None
        self.original: Any = None

    def find_spec(self, *_: object) -> None:
        if not self.original and (original := getattr(sys.modules.get(_MODULE), _FUNCTION, None)):
            self.module, self.original = sys.modules[_MODULE], original
            setattr(self.module, _FUNCTION, partial(_index_of, original, Path(self.module.__file__)))


@contextlib.contextmanager
def index_from_disk() -> Iterator[None]:
    """For the first import of transformers. A version that makes its index another way is left to do so."""
    interceptor = _Interceptor()
    sys.meta_path = [interceptor, *sys.meta_path]  # a new list, since another thread may be going through it
    try:
        yield
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not interceptor]
        if interceptor.original:
            setattr(interceptor.module, _FUNCTION, interceptor.original)


def _index_of(make: Callable[[Any], Index], maker: Path, path: str | Path) -> Index:
    models = maker.parents[1] / "models"
    if Path(path) not in (models, models / "__init__.py"):
        return make(path)
    files = hashlib.sha256(repr([_stamp(maker), *_stamps(str(models))]).encode()).hexdigest()
    record = own_cache() / "transformers" / f"{hashlib.sha256(os.fsencode(models)).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if (kept := msgspec.json.decode(record.read_bytes(), type=_Record)).files == files:
            return kept.models.index()
    index = make(path)
    with contextlib.suppress(OSError, TypeError):
        write_whole(record, msgspec.json.encode(_Record(files, _Folder.of(index))), private=True)
    return index


def _stamps(folder: str) -> Iterator[tuple[str, int, int]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield _stamp(entry)
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _stamps(entry.path)


def _stamp(file: Path | os.DirEntry[str]) -> tuple[str, int, int]:
    found = file.stat()
    return os.fspath(file), found.st_size, found.st_mtime_ns
