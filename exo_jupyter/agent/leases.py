"""Keeps a stored model from being removed while anything of ours uses it.

A *place* is a model's folder in a cache. Its users hold a shared lock, and a removal needs the exclusive one.
The locks lie in that cache, so they reach all who share it, and they end with their process.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from exo_jupyter.protocol.files import own_cache
from exo_jupyter.protocol.storage import own_name

HUB_PREFIX = "models--"
_MOST_LINKS = 40  # in a chain, as on Linux


class InUseError(Exception):
    pass


def copies_folder() -> Path:
    return own_cache() / "folders"


def repository_name(source: str) -> str:
    return HUB_PREFIX + source.replace("/", "--")


def hub_cache_in(environment: Mapping[str, str]) -> Path:
    """The cache that huggingface_hub has in a process with this environment. It reads that only once."""
    home = os.path.join(environment.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    usual = os.path.join(environment.get("HF_HOME", home), "hub")
    path = environment.get("HF_HUB_CACHE", environment.get("HUGGINGFACE_HUB_CACHE", usual))
    return Path(os.path.expandvars(os.path.expanduser(path)))


class Leases:
    """The places that one load, or one agent, uses. Whoever makes one must `release` it, or exit."""

    def __init__(self, hub_cache: Path) -> None:
        self._hub_cache = hub_cache
        self._held: dict[Path, int] = {}

    def take(self, source: str, *, wait: bool) -> bool:
        """Lease all that a Hub id or a folder stands for. False if some of it is being removed.

        A cache that cannot be locked is used all the same, since nothing is removed from such a one.
        """
        for place in self._places(source) - self._held.keys():
            try:
                self._held[place] = _lock(_lock_file(place), fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                return False
            except OSError:
                continue
        return True

    def release(self) -> None:
        while self._held:
            _unlock(self._held.popitem()[1])

    def _places(self, source: str) -> set[Path]:
        """A user's folder may itself lie in a cache, or hold links into one."""
        if os.path.isabs(source):
            own, paths = copies_folder() / own_name(source), [Path(source)]
            with contextlib.suppress(OSError):  # the load names that
                paths += [Path(each.path) for each in os.scandir(source) if each.is_symlink()]
        else:
            own = self._hub_cache / repository_name(source)
            paths = [own]
        copies = Path(os.path.realpath(copies_folder()))
        passed = {each for path in paths for hop in _hops(path) for each in (hop, *hop.parents)}
        return {own, *(each for each in passed if _is_repository(each) or each.parent == copies)}


def is_leased(place: Path) -> bool:
    if not os.path.exists(_lock_file(place)):
        return False
    try:
        with exclusively(place):
            return False
    except InUseError:
        return True
    except OSError:
        return False


@contextlib.contextmanager
def exclusively(place: Path) -> Iterator[None]:
    """Loads wait until the block ends. Raises InUseError, or OSError if the place cannot be locked."""
    path = _lock_file(place)
    with contextlib.ExitStack() as locks:
        # One at a time, or two who only look would each take the other for a user.
        locks.callback(_unlock, _lock(path.with_name("turn"), fcntl.LOCK_EX))
        try:
            locks.callback(_unlock, _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise InUseError from None
        yield


def _is_repository(folder: Path) -> bool:
    return folder.name.startswith(HUB_PREFIX) and os.path.isdir(folder / "snapshots")


def _hops(path: Path) -> Iterator[Path]:
    """`path`, and each that it links on to."""
    for _ in range(_MOST_LINKS):
        yield (path := Path(os.path.realpath(path.parent), path.name))
        try:
            path = path.parent / path.readlink()
        except OSError:
            return


def _lock_file(place: Path) -> Path:
    """It stays for good, since whoever waits for a deleted file would get a lock that nobody else sees."""
    return place.parent / ".locks" / "exo-jupyter" / f"{place.name}.lock"


def _lock(path: Path, how: int) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except PermissionError:  # another user's. Only NFS needs more than this
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, how)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _unlock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may have it open too
    os.close(descriptor)
