"""Where the peers' environment and their copies of the models are kept."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from exo_jupyter.protocol.files import own_cache

ENVIRONMENT = own_cache() / "peers" / "environment"


def place(source: str, suffix: str) -> Path:
    return ENVIRONMENT.parent / f"{source.replace('/', '--')}-{suffix}"


def kept(source: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """A file or folder that `make` derives from the model `source`, the first time that it is wanted."""
    path = place(source, suffix)
    if not path.exists():
        make(draft := path.with_name(f"{path.name}.part"))
        draft.replace(path)
    return path


@cache
def checkpoint(source: str) -> Path:
    with disable_progress_bars():
        return Path(
            snapshot_download(source, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
        )
