"""A revision's list of files and its weights' headers, kept so that it can be planned offline."""

from pathlib import Path

from exo_jupyter.protocol.files import own_cache

LISTING = "listing.json"
FIRST_LISTING = "files.json"  # of version 0.1.0, which knows of no additional templates or adapters


def outline_folder(source: str, revision: str) -> Path:
    return own_cache() / "outlines" / source.replace("/", "--") / revision
