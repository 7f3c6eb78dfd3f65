"""Lists the models on this host's disk, and removes one.

A name is only ever compared with those that were listed, so none can lead to another path.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from exo_jupyter.agent.leases import HUB_PREFIX, InUseError, copies_folder, exclusively, is_leased
from exo_jupyter.agent.model_store import free_disk, hub_cache, repository_cache
from exo_jupyter.config.adapter_files import adapter_files, has_base
from exo_jupyter.config.model_files import lacking_weights, names_in
from exo_jupyter.protocol.cards import HUB_ID
from exo_jupyter.protocol.errors import ExoError, LoadError, cause_of
from exo_jupyter.protocol.messages.agent import Downloads
from exo_jupyter.protocol.storage import Contents, HostStorage, Stored, StoredKind

_COPY = re.compile(r".*-[0-9a-f]{12}")
_SENT = re.compile(r".*\.(json|txt|jinja|model|tiktoken|py)|tokenizer.*|vocab\..*")
_HUB_FOLDERS = ("blobs", "refs", "trees", ".no_exist")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")


class _Place(NamedTuple):
    name: str
    kind: StoredKind
    path: Path


def list_stored() -> HostStorage:
    return HostStorage(tuple(map(_describe, _places())), free_disk(hub_cache()))


def find_downloads(sources: Sequence[str]) -> Downloads:
    def folders(source: str) -> list[Path]:
        return [Path(source)] if os.path.isabs(source) else _snapshots(repository_cache(source))

    return Downloads({source: _lacking(folders(source)) for source in sources})


def remove_stored(name: str) -> HostStorage:
    """Raises ExoError if it must stay. It may be gone already, where hosts share a disk."""
    return HostStorage(
        tuple(_remove(each) for each in _places() if each.name == name), free_disk(hub_cache())
    )


def _remove(place: _Place) -> Stored:
    path = place.path
    if path.is_symlink():
        raise ExoError(f"{path} is a link to {path.resolve()}, which is not ours to remove")
    described = _describe(place)
    try:
        with exclusively(path):
            if place.kind == "hub" and (own := _saved_there(path)):
                raise ExoError(f"{own} was saved there, and is not from the Hub. Move it elsewhere first")
            files = _files(path)
            _delete(place)
    except InUseError:
        raise ExoError("a model has begun to use it") from None
    except OSError as error:
        raise ExoError(f"{error.filename or path} cannot be locked or deleted ({cause_of(error)})") from None
    freed = sum(size for file, size in files.items() if not file.exists())
    return msgspec.structs.replace(described, bytes=freed, in_use=False)


def _delete(place: _Place) -> None:
    if place.kind == "copy":
        return shutil.rmtree(place.path)
    from huggingface_hub import DeleteCacheStrategy  # slow to import

    # Not `delete_revisions`: two repositories can have one commit, and it would take either.
    nothing: frozenset[Path] = frozenset()
    cache = hub_cache().resolve()
    DeleteCacheStrategy(
        expected_freed_size=0,
        repos=frozenset([cache / place.path.name]),
        blobs=nothing,
        refs=nothing,
        snapshots=nothing,
        cache_dir=cache,  # so that it also frees the shared blobs that no other model has
    ).execute()
    if place.path.exists():  # it only logs that
        raise PermissionError("Permission denied")
    return None


def _places() -> Iterator[_Place]:
    for path in _folders_in(hub_cache()):
        name = path.name.removeprefix(HUB_PREFIX).replace("--", "/")
        if path.name.startswith(HUB_PREFIX) and HUB_ID.fullmatch(name):
            yield _Place(name, "hub", path)
    for path in _folders_in(copies_folder()):
        if _COPY.fullmatch(path.name) and path.name.isprintable():
            yield _Place(path.name, "copy", path)


def _describe(place: _Place) -> Stored:
    folders = _snapshots(place.path) if place.kind == "hub" else [place.path]
    size = sum(_files(place.path).values())
    return Stored(place.name, place.kind, str(place.path), size, _contents(folders), is_leased(place.path))


def _contents(folders: Sequence[Path]) -> Contents:
    if lacking := _lacking(folders):
        return "partial" if all(lacking.values()) else "whole"
    names = [file.name for folder in folders for file in _walk(folder)]
    is_sharded = any(re.search(r"-of-\d+\.safetensors$", name) for name in names)
    return "other" if not is_sharded and any(name.endswith(_WEIGHTS) for name in names) else "partial"


def _lacking(folders: Sequence[Path]) -> dict[str, tuple[str, ...]]:
    """The weight files that each of these checkpoints lacks, for those that lack nothing else."""
    found = {}
    for folder in folders:
        with contextlib.suppress(OSError, LoadError):
            names = names_in(folder)
            is_adapter_alone = adapter_files(names) and not has_base(names)
            if (lacking := () if is_adapter_alone else lacking_weights(folder, names)) is not None:
                found[folder.name] = lacking
    return found


def _files(folder: Path) -> dict[Path, int]:
    """The size of each file, once. A link counts for its target if that is in the same cache."""
    sizes, seen = {}, set()
    roots = folder.resolve(), folder.parent.resolve()
    for path in _walk(folder):
        with contextlib.suppress(OSError):  # a broken link, or a download's temporary file
            found, real = path.stat(), path.resolve()
            if any(map(real.is_relative_to, roots)) and (found.st_dev, found.st_ino) not in seen:
                seen.add((found.st_dev, found.st_ino))
                sizes[real] = found.st_size
    return sizes


def _saved_there(repository: Path) -> Path | None:
    """A file that no download has put there, and so is someone's work.

    A download's are blobs, refs, the empty marks of what the Hub lacks, and snapshots' links. Where links
    cannot be made, a snapshot has the files themselves. So it has the settings that we have sent to a host.
    """
    files = {path: path.relative_to(repository).parts[0] for path in _walk(repository)}
    has_links = any(path.is_symlink() for path in files)
    downloaded = (*_HUB_FOLDERS, *(() if has_links else ("snapshots",)))
    others = {path: top for path, top in files.items() if top not in downloaded and not path.is_symlink()}
    own = (path for path, top in others.items() if top != "snapshots" or not _SENT.fullmatch(path.name))
    return next((path for path in sorted(own) if path.name != ".DS_Store" and path.stat().st_size), None)


def _snapshots(repository: Path) -> list[Path]:
    return _folders_in(repository / "snapshots")


def _folders_in(folder: Path) -> list[Path]:
    return sorted(filter(os.path.isdir, folder.glob("*")))


def _walk(folder: Path) -> Iterator[Path]:
    """Its files, and its links to files."""
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
