"""The helper process that lists a Hub model's files, and brings its small files and headers here."""

import contextlib
import re
from pathlib import Path

import msgspec
from huggingface_hub import constants

from exo_jupyter.agent.model_store import repository_cache
from exo_jupyter.cluster.weights.header_cache import FIRST_LISTING, LISTING, header_folder, known_commits
from exo_jupyter.config.adapter_files import ADAPTER_CONFIG, adapter_files, has_base
from exo_jupyter.config.model_files import files_in, lacking_weights, names_in
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.helper import serve


def fetch(options: LoadOptions) -> Manifest:
    """List a Hub model's files: from the cache if it can, unless a named revision may have moved."""
    manifest = _cached(options)
    if manifest and options.revision in (None, manifest.revision):
        assert manifest.revision
        headers = header_folder(options.source, manifest.revision)
        if (headers / LISTING).exists() or not (headers / FIRST_LISTING).exists():
            return manifest
        options = msgspec.structs.replace(options, revision=manifest.revision)  # to be listed anew
    from exo_jupyter.cluster.weights import hub  # the Hub's client takes half a second to import

    try:
        return hub.fetch_headers(options, has_copy=manifest is not None)
    except LoadError as error:
        if manifest is None:
            raise
        print(f"Using the cached copy of {options.revision}. {error}")
        return manifest


def _cached(options: LoadOptions) -> Manifest | None:
    repository = repository_cache(options.source)
    for commit in known_commits(options.source, repository, options.revision or "main"):
        folder, headers = repository / "snapshots" / commit, header_folder(options.source, commit)
        listing = next(filter(Path.exists, (headers / LISTING, headers / FIRST_LISTING)), None)
        if listing != headers / LISTING and (folder / ADAPTER_CONFIG).exists():
            # Only the Hub can tell whether the adapter's weights and tokenizer were left out.
            if not (constants.HF_HUB_OFFLINE and adapter_files(names_in(folder))):
                continue
            listing = None
        with contextlib.suppress(OSError, ValueError, LoadError):
            if manifest := _listed(options, folder, listing) if listing else _unlisted(options, folder):
                return manifest
    return None


def _listed(options: LoadOptions, snapshot: Path, listing: Path) -> Manifest | None:
    listed = msgspec.json.decode(listing.read_bytes(), type=list[File])
    files = tuple(file for file in listed if options.trust_remote_code or not file.is_code)
    if all((snapshot / file.name).exists() or (listing.parent / file.name).exists() for file in files):
        return Manifest(options.source, snapshot.name, str(snapshot), files, str(listing.parent))
    return None


def _unlisted(options: LoadOptions, snapshot: Path) -> Manifest | None:
    """List a snapshot that another tool made, where only the files can tell whether it is whole."""
    names = names_in(snapshot)
    is_adapter_alone = adapter_files(names) and not has_base(names)
    if not (is_adapter_alone or _has_whole_model(options, snapshot, names)):
        return None
    files = files_in(snapshot, with_code=options.trust_remote_code, with_data=True)
    hashed = tuple(File(file.name, file.size, _sha256(snapshot / file.name)) for file in files)
    return Manifest(options.source, snapshot.name, str(snapshot), hashed)


def _has_whole_model(options: LoadOptions, snapshot: Path, names: set[str]) -> bool:
    has_code = not options.trust_remote_code or any(snapshot.glob("*.py")) or constants.HF_HUB_OFFLINE
    return lacking_weights(snapshot, names) == () and bool(has_code)


def _sha256(path: Path) -> str:
    """A large file links to a blob named by its SHA-256. That may link on, to one named by Xet's hash."""
    blob = path.readlink().name if path.is_symlink() else ""
    return blob if re.fullmatch("[0-9a-f]{64}", blob) else ""


if __name__ == "__main__":
    serve(fetch, LoadOptions)
