"""Reads and edits the user's saved hosts, and completes a load's hosts from them."""

import contextlib
import fcntl
import functools
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from exo_jupyter.cluster.hosts.slurm import read_job
from exo_jupyter.config.hostfile import is_this_machine, merged, normalised
from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.errors import LoadError, cause_of
from exo_jupyter.protocol.files import decode_text, own_config
from exo_jupyter.protocol.hosts import LEAST_MEMORY, LOCALHOST, MAX_HOSTS, Host, Hosts, SlurmAllocation
from exo_jupyter.protocol.model_spec import less_headroom

_VERSION = 1


class _Versioned(msgspec.Struct):
    version: int


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    """A host as a person may write it: each setting also in the form that `hosts add` takes."""

    address: str
    python: str | None = None
    ssh_options: tuple[str, ...] | str = ()
    memory: int | float | str | None = None
    slots: int = 1

    def host(self) -> Host:
        options = shlex.split(self.ssh_options) if isinstance(self.ssh_options, str) else self.ssh_options
        memory: Any = self.memory  # Host reads a size
        return Host(self.address.strip(), self.python, tuple(options), memory, self.slots)


class _File(_Versioned, forbid_unknown_fields=True):
    hosts: list[_Entry | str]


def saved_path() -> Path:
    return own_config() / "hosts.json"


def read_saved() -> list[Host]:
    return list(map(normalised, _read().values()))


def _read() -> dict[str, Host]:
    """The hosts as written, by their normalised address. As with `hosts add`, a later entry replaces one.

    Machines may share the file, so this one's own name must not be written back as "localhost".
    """
    path = saved_path()
    try:
        text = decode_text(path.read_bytes())
        if (version := msgspec.json.decode(text, type=_Versioned, strict=False).version) != _VERSION:
            raise LoadError(f"it has version {version}, which needs a newer exo-jupyter")
        entries = msgspec.json.decode(text, type=_File, strict=False).hosts
        hosts = [(_Entry(each) if isinstance(each, str) else each).host() for each in entries]
        return {normalised(host).address: host for host in hosts}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.DecodeError, RecursionError, LoadError) as error:
        reason = str(error).rstrip(".")
        raise LoadError(
            f"The saved hosts in {path} cannot be read: {reason}. Mend or delete the file."
        ) from None


def add_saved(host: Host) -> list[Host]:
    """Save a host. An entry with its address is replaced where it stands: the order is that of the ranks."""
    if host.slurm_job:
        raise LoadError("A Slurm job does not last, so it is not saved. Save the node without slurm_job.")
    with _editing() as hosts:
        hosts[host.address] = host
        if len(hosts.keys() | {LOCALHOST}) > MAX_HOSTS:
            raise LoadError(f"The limit is {MAX_HOSTS} hosts, with this machine. Remove one first.")
    return list(map(normalised, hosts.values()))


def remove_saved(address: str) -> list[Host]:
    with _editing() as hosts:
        if not (hosts.pop(address, None) or (is_this_machine(address) and hosts.pop(LOCALHOST, None))):
            known = f"The saved hosts are {', '.join(hosts)}." if hosts else "There are none."
            raise LoadError(f"{address!r} is not a saved host. {known}")
    return list(map(normalised, hosts.values()))


@contextlib.contextmanager
def _editing() -> Iterator[dict[str, Host]]:
    """The hosts by address, saved again unless there is an error. Other threads and processes wait."""
    path = Path(os.path.realpath(saved_path()))  # dotfile managers make it a link
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with saved_path().with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            hosts = _read()
            yield hosts
            text = msgspec.json.format(msgspec.json.encode({"version": _VERSION, "hosts": [*hosts.values()]}))
            write_whole(path, text + b"\n", private=True)
    except OSError as error:
        raise LoadError(f"The hosts cannot be saved in {path} ({cause_of(error)}).") from None


def with_this_machine(saved: Iterable[Host]) -> list[Host]:
    """The hosts of a load that names none. This machine comes first, with its saved settings."""
    return list(({LOCALHOST: Host(LOCALHOST)} | {host.address: host for host in saved}).values())


def canonical(given: Sequence[Host]) -> tuple[Host, ...]:
    """The hosts, with this machine called "localhost" under any of its names that no saved host has.

    A saved 127.0.0.1 with a port is the far end of a tunnel.
    """
    if all(normalised(host) == host for host in given):
        return tuple(given)
    saved = {host.address for host in read_saved()}
    return merged(host if host.address in saved else normalised(host) for host in given)


def are_the_same(one: Hosts | None, other: Hosts | None) -> bool:
    """Whether two loads name the same hosts, if only under other names for this machine."""
    if one != other and isinstance(one, tuple) and isinstance(other, tuple):
        with contextlib.suppress(LoadError):  # whoever resolves them reports it
            return canonical(one) == canonical(other)
    return one == other


def resolve(given: Sequence[Host] | SlurmAllocation | None) -> list[Host]:
    """The hosts to use: by default this machine and the saved ones.

    What a named host leaves unset comes from its entry. It may wait for Slurm, or for a home on the network.
    """
    saved = {host.address: host for host in read_saved()}
    if given is None:
        return with_this_machine(saved.values())
    resources = functools.cache(read_job)
    if isinstance(given, SlurmAllocation):
        job = given.slurm_job
        if len(resources(job)) > MAX_HOSTS:
            raise LoadError(
                f"Slurm job {job} has {len(resources(job)):,} nodes, and the limit is {MAX_HOSTS}. Name some "
                f"of them, each as exo.Host(NODE, slurm_job={job})."
            )
        # A Slurm on one workstation often calls it localhost, whose ranks the Manager always starts itself.
        given = [Host(node, slurm_job=None if node == LOCALHOST else job) for node in resources(job)]
    else:
        given = canonical(given)
    hosts = []
    for host in given:
        entry, settings = saved.get(host.address, host), msgspec.to_builtins(host)
        if host.slurm_job:
            settings["ssh_options"] = ()
            if (held := resources(host.slurm_job).get(host.address)) and held.memory:
                # Slurm may end a job that exceeds its memory, so leave the same headroom as of free memory.
                limit = max(LEAST_MEMORY, less_headroom(held.memory))
                settings["memory"] = min(limit, host.memory or entry.memory or limit)
        hosts.append(msgspec.structs.replace(entry, **settings))
    return hosts
