"""Keeps a Hub model's list of files, its weights' headers and its branches' commits, for offline planning.

Other tools expect the Hugging Face cache's own references to lead to whole snapshots, and ours may have
their weights on other hosts. So we keep references too, and the newer of the two counts.
"""

import contextlib
from pathlib import Path

from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.files import Manifest, own_cache

LISTING = "listing.json"
FIRST_LISTING = "files.json"  # older caches have this one, without additional templates or adapters


def header_folder(source: str, revision: str) -> Path:
    return own_cache() / "outlines" / source.replace("/", "--") / revision


def known_commits(source: str, repository: Path, name: str) -> list[str]:
    """The commits that `name` has stood for, the latest first. Last comes `name`, which may be one itself."""
    references = [path for path in (_own(source, name), repository / "refs" / name) if path.is_file()]
    references.sort(key=lambda path: -path.stat().st_mtime)
    return [*(path.read_text().strip() for path in references), name]


def remember(manifest: Manifest, name: str | None, *, unless_known: bool = False) -> None:
    """Note the commit of `name`. A plan passes `unless_known`, lest it move from weights that are at hand."""
    if manifest.revision in (None, name):
        return
    folder, name = Path(manifest.folder), name or "main"
    if unless_known and len(known_commits(manifest.source, folder.parents[1], name)) > 1:
        return
    whole = all(file.is_at(folder / file.name) for file in manifest.files)
    with contextlib.suppress(OSError):  # a read-only cache
        write_whole(
            folder.parents[1] / "refs" / name if whole else _own(manifest.source, name), folder.name.encode()
        )


def _own(source: str, name: str) -> Path:
    return header_folder(source, "refs") / name
