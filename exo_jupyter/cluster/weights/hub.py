"""Everything that is asked of the Hugging Face Hub. Only the Jupyter machine does so, in helper processes."""

import contextlib
import difflib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from huggingface_hub import HfApi, errors, get_session, hf_hub_url, snapshot_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from exo_jupyter.cluster.weights.references import remember
from exo_jupyter.cluster.weights.selection import WEIGHTS, is_wanted, outline_folder
from exo_jupyter.protocol.control import Progress
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.helper import tell
from exo_jupyter.protocol.options import LoadOptions
from exo_jupyter.protocol.replacing import write_whole
from exo_jupyter.protocol.shelf import read_shelf

_SILENT_SECONDS = 60
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def outline(options: LoadOptions) -> Manifest:
    """Fetch the small files, and of the weights only their headers."""
    source = options.source
    tell(Progress("asking the Hub"))
    with explained(source, options.revision):
        api = HfApi()
        revision = api.model_info(source, revision=options.revision, timeout=_SILENT_SECONDS).sha
        assert revision
        listed = [
            File(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else "")
            for entry in api.list_repo_tree(source, revision=revision, recursive=True)
            if isinstance(entry, RepoFile) and is_wanted(entry.path, with_code=True)
        ]
        files = [file for file in listed if is_wanted(file.name, options.trust_remote_code)]
        if not any(file.is_weights for file in files):
            raise LoadError(
                f"{source} has no {WEIGHTS} file. Only safetensors weights are read: choose a "
                "repository that has them, or convert this one with mlx_lm.convert."
            )
        tell(Progress("fetching the config and the tokenizer"))
        small = [file.name for file in files if not file.is_weights]
        folder = Path(snapshot_download(source, revision=revision, allow_patterns=small))
        headers = outline_folder(source, revision)
        manifest = Manifest(source, revision, str(folder), tuple(files), str(headers))
        lacking = [
            file for file in files if not (folder / file.name).exists() and not (headers / file.name).exists()
        ]
        with ThreadPoolExecutor(8) as threads:
            for file, header in zip(
                lacking, threads.map(lambda file: _header(manifest, file), lacking), strict=True
            ):
                tell(Progress(f"reading the header of {file.name}"))
                write_whole(headers / file.name, header)
        write_whole(headers / "files.json", msgspec.json.encode(listed))
        remember(manifest, options.revision, unless_known=True)
    return manifest


def read(manifest: Manifest, file: File, start: int, stop: int, block: int) -> Iterator[bytes]:
    """The bytes of `file` from `start` up to `stop`, in pieces of up to `block`."""
    url = hf_hub_url(manifest.source, file.name, revision=manifest.revision)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=_SILENT_SECONDS
    ) as response:
        hf_raise_for_status(response)
        position = start if response.status_code == 206 else 0  # a mirror may ignore the range
        for piece in response.iter_bytes(block):
            if wanted := piece[max(0, start - position) : stop - position]:
                yield wanted
            position += len(piece)
            if position >= stop:
                return
    raise ConnectionError(f"{file.name} ended after {position:,} of {stop:,} bytes")


@contextlib.contextmanager
def explained(source: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(_explain(source, revision, error) + _similar_name(source)) from None


def _header(manifest: Manifest, file: File) -> bytes:
    prefix = b"".join(read(manifest, file, 0, 8, 8))
    length = int.from_bytes(prefix, "little")
    if not 0 < length <= min(file.size - 8, _MAX_HEADER_BYTES):
        raise LoadError(
            f"{file.name} of {manifest.source} is not a safetensors file. Choose another repository."
        )
    return prefix + b"".join(read(manifest, file, 8, 8 + length, 2**20))


def _similar_name(source: str) -> str:
    names = [] if "/" in source else [card.name for card in read_shelf().cards]
    close = difflib.get_close_matches(source.lower(), names, n=1)
    return f" Did you mean {close[0]!r}, from the catalog?" if close else ""


def _explain(source: str, revision: str | None, error: Exception) -> str:
    match error:
        case errors.GatedRepoError():
            return f"{source} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        case errors.RevisionNotFoundError():
            return f"{source} has no revision {revision!r}. Give a branch, a tag or a commit."
        case errors.HFValidationError():
            return f"{source!r} is neither a model's folder nor a Hub id: {error}"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"There is no folder with a config.json at {source!r}, and the Hub offers no such model "
                f"(HTTP {error.response.status_code}). Check the spelling; for a private one, "
                "run `hf auth login`."
            )
        case errors.OfflineModeIsEnabled():
            return (
                f"{source} is not wholly in the cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
            )
    return (
        f"{source} is not wholly in the cache, and fetching it failed ({type(error).__name__}: {error}). "
        "Check the connection and the disk and load it again, or give a folder."
    )
