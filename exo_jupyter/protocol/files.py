"""The files that make up one revision of a model, how text files are read, and where our own are kept."""

import json
import os
from pathlib import Path
from typing import Any

from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.wire import Message, Record


class File(Record, frozen=True):
    name: str  # within the model's folder
    size: int
    sha256: str = ""  # where the Hub states it
    # For a folder's file, its `stamp`. With the size, this tells whether it has changed.
    modified: int = 0

    @property
    def is_weights(self) -> bool:
        return self.name.endswith(".safetensors")

    @property
    def is_code(self) -> bool:
        return self.name.endswith(".py")

    def is_at(self, path: Path, *, remote: bool = False) -> bool:
        """A `remote` copy may have lost the fraction of its second. Its checksum is compared before use."""
        try:
            found = path.stat()
        except OSError:
            return False
        unit = 10**9 if remote else 1
        is_current = not self.modified or self.modified // unit == stamp(found) // unit
        return found.st_size == self.size and is_current


def stamp(found: os.stat_result) -> int:
    """When a file was written, in nanoseconds, since checkpoints can share a size and a second. Never 0."""
    return max(1, found.st_mtime_ns)


class Manifest(Message, frozen=True):
    source: str  # a Hub id, or an absolute path
    revision: str | None  # a commit; None for a folder
    folder: str  # on the Jupyter machine. It holds all the small files, but perhaps not the weights
    files: tuple[File, ...]
    headers: str | None = None  # a folder with just the headers of the weights that `folder` lacks

    @property
    def names(self) -> set[str]:
        return {file.name for file in self.files}


def decode_text(data: bytes, errors: str = "strict") -> str:
    """The text of a file that a user may have written: UTF-8 or UTF-16, with a byte order mark or without."""
    return data.decode(json.detect_encoding(data), errors)


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from a model's folder; empty if there is no such file."""
    try:
        value = json.loads(decode_text(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{path} cannot be read as JSON ({error}). Mend it or download it again.") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path} must hold a JSON object. Mend it or download it again.")
    return value


def own_cache() -> Path:
    """Everything here can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "exo-jupyter"


def own_config() -> Path:
    """The saved hosts and the user's model cards."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "exo-jupyter"
