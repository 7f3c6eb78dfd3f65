"""The helper process that lists a model's files, and makes sure that its small files and headers are here."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
from huggingface_hub import constants

from exo_jupyter.agent.store import repository_cache
from exo_jupyter.cluster.weights.references import known_commits
from exo_jupyter.cluster.weights.selection import TEMPLATES, is_wanted, outline_folder
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.helper import serve
from exo_jupyter.protocol.options import LoadOptions


def fetch(options: LoadOptions) -> Manifest:
    """What is cached is used without asking the Hub, unless a revision is named that may have moved."""
    if options.is_folder:
        return Manifest(options.source, None, options.source, tuple(_files_in(Path(options.source), options)))
    manifest = _cached(options)
    if manifest is None or options.revision not in (None, manifest.revision):
        from exo_jupyter.cluster.weights.hub import outline  # the Hub's client takes half a second to import

        try:
            return outline(options)
        except LoadError as error:
            if manifest is None:
                raise
            print(f"Using the cached copy of {options.revision}. {error}")
    return manifest


def _files_in(folder: Path, options: LoadOptions) -> Iterator[File]:
    for path in sorted([*folder.glob("*"), *folder.glob(f"{TEMPLATES}/*")]):
        name = path.relative_to(folder).as_posix()
        if is_wanted(name, options.trust_remote_code, options.is_folder) and path.is_file():
            found = path.stat()
            if options.is_folder:
                yield File(name, found.st_size, modified=max(1, int(found.st_mtime)))
            else:  # the cache names a large file's blob by its digest
                blob = path.resolve().name
                yield File(name, found.st_size, blob if re.fullmatch("[0-9a-f]{64}", blob) else "")


def _cached(options: LoadOptions) -> Manifest | None:
    repository = repository_cache(options.source)
    commits = known_commits(options.source, repository, options.revision or "main")
    return next(filter(None, (_snapshot(options, repository, commit) for commit in commits)), None)


def _snapshot(options: LoadOptions, repository: Path, revision: str) -> Manifest | None:
    folder, outline = repository / "snapshots" / revision, outline_folder(options.source, revision)
    files = {file.name: file for file in _files_in(folder, options)}
    with contextlib.suppress(OSError, ValueError):
        listed = msgspec.json.decode((outline / "files.json").read_bytes(), type=list[File])
        wanted = [file for file in listed if is_wanted(file.name, options.trust_remote_code)]
        if all(file.name in files or (outline / file.name).exists() for file in wanted):
            return Manifest(options.source, revision, str(folder), tuple(wanted), str(outline))
        return None
    # Another tool filled the cache, and only the files themselves can tell whether it is whole.
    others = "config.json" in files and any(name.startswith("tokenizer") for name in files)
    code = not options.trust_remote_code or any(folder.glob("*.py")) or constants.HF_HUB_OFFLINE
    if others and code and ("model.safetensors" in files or _indexed(folder) <= files.keys()):
        return Manifest(options.source, revision, str(folder), tuple(files.values()))
    return None


def _indexed(folder: Path) -> set[str]:
    with contextlib.suppress(OSError, ValueError, KeyError):
        if names := set(
            json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values()
        ):
            return names
    return {"model.safetensors"}


if __name__ == "__main__":
    serve(fetch, LoadOptions)
