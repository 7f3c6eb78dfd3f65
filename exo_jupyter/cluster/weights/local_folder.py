"""Lists the files of a model that is a user's folder, and tells which have changed since."""

import contextlib
from pathlib import Path

from exo_jupyter.config.conversions import refuse_lfs_pointer
from exo_jupyter.config.model_files import files_in
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.load_options import LoadOptions


def folder_manifest(options: LoadOptions) -> Manifest:
    folder, trusted = Path(options.source), options.trust_remote_code
    files = files_in(folder, with_code=trusted, with_data=trusted)
    for file in files:
        with contextlib.suppress(OSError):  # whoever needs an unreadable file names it
            refuse_lfs_pointer(folder / file.name)
    return Manifest(options.source, None, options.source, tuple(files))


def altered_files(manifest: Manifest) -> list[File]:
    """The files of a folder's model that were written or removed, so that it cannot be launched again."""
    folder = Path(manifest.folder)
    return (
        [] if manifest.revision else [file for file in manifest.files if not file.is_at(folder / file.name)]
    )


def require_unaltered(manifest: Manifest) -> None:
    if altered := altered_files(manifest):
        raise LoadError(
            f"{altered[0].name} in {manifest.source} has changed or is gone since the model was loaded. To "
            "run what the folder holds now, load it again, with replace=True (--replace) if it is running."
        )


def changed_files(manifest: Manifest) -> set[str]:
    """The files of a folder's model that were written, added or removed since `manifest` was made."""
    folder = Path(manifest.folder)
    try:
        now = files_in(folder, with_code=any(file.is_code for file in manifest.files))
    except (LoadError, OSError):  # it is no longer a model that would load
        now = []
    # With trusted code, the manifest also has the folder's notes and results. Writing those changes no model.
    gone = {file.name for file in manifest.files if not now or not (folder / file.name).exists()}
    return gone | {file.name for file in now if file not in manifest.files}
