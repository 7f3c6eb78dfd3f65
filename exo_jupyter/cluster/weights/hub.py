"""Makes every request to the Hugging Face Hub. Only the Jupyter machine does so, in helper processes."""

import contextlib
import difflib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import (
    HfApi,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    set_client_factory,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, parse_ratelimit_headers  # type: ignore[attr-defined]
from huggingface_hub.utils._http import hf_request_event_hook

from exo_jupyter.agent.model_store import repository_cache
from exo_jupyter.cluster.weights.header_cache import LISTING, header_folder, remember
from exo_jupyter.config.model_cards import read_card_files
from exo_jupyter.config.model_files import select
from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.errors import NO_SUCH_SOURCE, LoadError
from exo_jupyter.protocol.files import File, Manifest, read_json
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.helper import tell
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.safetensors_header import header_length

_SILENT_SECONDS = 60
_PAUSES = (2, 4, 8, 15, 30)  # seconds before each further try, where the Hub names no time
_OUTAGES = (500, 502, 503, 504)
_LONGEST_SECONDS = 900  # the Hub counts requests in windows of five minutes
_REMINDER_SECONDS = 10  # the Manager ends a helper that stays silent


class DeniedError(LoadError):
    """The Hub has answered, and would answer the same again."""


def fetch_headers(options: LoadOptions, *, has_copy: bool) -> Manifest:
    """Fetch the small files, and of the weights only their headers. With a copy, no outage is waited for."""
    source = options.source
    tell(Progress("asking the Hub"))
    wait_when_refused(lambda activity: tell(Progress(activity)), through_outages=not has_copy)
    with explained(source, options.revision), ThreadPoolExecutor(8) as threads:
        api = HfApi()
        revision = api.model_info(source, revision=options.revision, timeout=_SILENT_SECONDS).sha
        assert revision
        tree = {
            entry.path: File(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else "")
            for entry in api.list_repo_tree(source, revision=revision, recursive=True)
            if isinstance(entry, RepoFile)
        }

        def get(name: str) -> Path:
            return Path(hf_hub_download(source, name, revision=revision))

        tell(Progress("fetching the config and the tokenizer"))
        names = select(
            source,
            tree,
            lambda name: read_json(get(name)),
            with_code=True,
            with_data=True,
            revision=options.revision,
        )
        listed = [tree[name] for name in names]
        files = tuple(file for file in listed if options.trust_remote_code or not file.is_code)
        list(threads.map(get, (file.name for file in files if not file.is_weights)))
        folder, headers = repository_cache(source) / "snapshots" / revision, header_folder(source, revision)
        manifest = Manifest(source, revision, str(folder), files, str(headers))
        lacking = [
            file for file in files if not (folder / file.name).exists() and not (headers / file.name).exists()
        ]
        for file, header in zip(lacking, threads.map(partial(_header, manifest), lacking), strict=True):
            tell(Progress(f"reading the header of {file.name}"))
            write_whole(headers / file.name, header)
        write_whole(headers / LISTING, msgspec.json.encode(listed))
        remember(manifest, options.revision, unless_known=True)
    return manifest


def download(manifest: Manifest, file: File, folder: Path) -> None:
    """Fetch all of `file` into `folder`, through Xet where the Hub offers that."""
    source, revision = manifest.source, manifest.revision
    with explained(source, revision):
        # The client tries for half a minute before it says that it is offline. This says so at once.
        get_hf_file_metadata(hf_hub_url(source, file.name, revision=revision), timeout=_SILENT_SECONDS)
        hf_hub_download(source, file.name, revision=revision, local_dir=folder)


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
        # The client reports some of the Hub's answers as a file that the cache lacks.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        code = NO_SUCH_SOURCE if _may_be_mistyped(cause or error) else None
        if denial := _denial(source, revision, cause or error):
            raise DeniedError(denial + _similar_name(source), code=code) from None
        raise LoadError(_fault(source, cause or error) + _similar_name(source), code=code) from None


def _header(manifest: Manifest, file: File) -> bytes:
    prefix = b"".join(read(manifest, file, 0, 8, 8))
    if not (length := header_length(prefix, file.size)):
        raise LoadError(
            f"{file.name} of {manifest.source} is not a safetensors file. Choose another repository."
        )
    return prefix + b"".join(read(manifest, file, 8, 8 + length, 2**20))


def _similar_name(source: str) -> str:
    names = [] if "/" in source else [card.name for card in read_card_files().cards]
    close = difflib.get_close_matches(source.lower(), names, n=1)
    return f" Did you mean {close[0]!r}, from the catalog?" if close else ""


def _denial(source: str, revision: str | None, error: BaseException) -> str | None:
    match error:
        case RateLimitError():
            return (
                f"The Hub's rate limit keeps {source} from being fetched ({error}). Load it again later, or "
                "run `hf auth login`: an account has a higher limit."
            )
        case OutageError():
            return f"The Hub is out of order ({error}), so {source} cannot be fetched. Load it again later."
        case errors.GatedRepoError():
            return (
                f"{source} is gated ({_answer(error)}). Accept its terms on huggingface.co, then run "
                "`hf auth login` with that account."
            )
        case errors.RevisionNotFoundError():
            return f"{source} has no revision {revision!r}. Give a branch, a tag or a commit."
        case errors.HFValidationError():
            return f"{source!r} is neither a model's folder nor a Hub id: {error}"
        case errors.HfHubHTTPError() if _is_absent(error):
            return (
                f"There is no folder with a config.json at {source!r}, and the Hub offers no such model "
                f"({_answer(error)}). Check the spelling; for a private one, run `hf auth login`."
            )
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return (
                f"The Hub denies access to {source} ({_answer(error)}). If it is gated, accept its terms on "
                "huggingface.co. Then run `hf auth login` with a token that may read it; a fine-grained one "
                "needs the permission for gated repositories."
            )
    return None


def _may_be_mistyped(error: BaseException) -> bool:
    """Whether the source may have been meant as a folder's path."""
    if isinstance(error, errors.GatedRepoError | errors.RevisionNotFoundError):
        return False
    if isinstance(error, errors.HfHubHTTPError):
        return _is_absent(error)
    return isinstance(error, errors.HFValidationError | errors.OfflineModeIsEnabled)


def _is_absent(error: errors.HfHubHTTPError) -> bool:
    return isinstance(error, errors.RepositoryNotFoundError) or error.response.status_code == 404


def _answer(error: errors.HfHubHTTPError) -> str:
    reason = (error.server_message or "").strip().rstrip(".")
    return f"HTTP {error.response.status_code}{f': {reason}' * bool(reason)}"


def _fault(source: str, error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{source} is not wholly in the cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
    return (
        f"{source} is not wholly in the cache, and fetching it failed ({type(error).__name__}: {error}). "
        "Check the connection and the disk and load it again, or give a folder."
    )


def wait_when_refused(say: Callable[[str], None], *, through_outages: bool = True) -> None:
    """Make every request wait out a rate limit or an outage. The library does so only in some, silently."""

    class PatientClient(httpx.Client):
        def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
            for tries, pause in enumerate((*_PAUSES, _PAUSES[-1]), 1):
                response = super().send(request, **options)
                is_limited = (status := response.status_code) == httpx.codes.TOO_MANY_REQUESTS
                if not (is_limited or status in _OUTAGES):
                    return response
                response.close()
                seconds = _reset(response.headers) or pause
                if tries > len(_PAUSES) or seconds > _LONGEST_SECONDS or not (is_limited or through_outages):
                    break
                outage = f"the Hub answers HTTP {status}; retry {tries} of {len(_PAUSES)} after {seconds} s"
                for left in range(seconds, 0, -_REMINDER_SECONDS):
                    say(f"waiting {seconds} s for the Hub's rate limit" if is_limited else outage)
                    time.sleep(min(left, _REMINDER_SECONDS))
            raise RateLimitError(seconds) if is_limited else OutageError(f"HTTP {status}")

    set_client_factory(
        lambda: PatientClient(
            event_hooks={"request": [hf_request_event_hook]}, follow_redirects=True, timeout=None
        )
    )


class RateLimitError(Exception):
    """Waiting did not help, or would take too long. The library would retry an error of its own."""

    def __init__(self, seconds: int) -> None:
        super().__init__(f"HTTP 429, for another {seconds:,} s")


class OutageError(Exception):
    """The Hub has gone on answering with an error of its own."""


def _reset(headers: httpx.Headers) -> int | None:
    """Seconds until requests are taken again."""
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    after = headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else None
