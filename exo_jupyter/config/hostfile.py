"""Reads `hosts=`: a list, names with commas, an Open MPI hostfile, mlx.launch's JSON one, or "slurm"."""

import json
import os
import re
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import decode_text
from exo_jupyter.protocol.hosts import LOCALHOST, MAX_HOSTS, SLURM, Host, Hosts, SlurmAllocation

_LARGEST_FILE = 2**20
_FILE_LIKE = re.compile(r".*/.*|.*\.(json|txt)|.*hostfile", re.IGNORECASE | re.DOTALL)
_SLOTS = ("slots", "count", "cpu")
_IGNORED = ("max_slots", "max-slots", "slots_max", "slots-max")
_check = Checks(LoadError)


def read_hosts(value: object) -> Hosts:
    """The hosts, each once and in the order given. As in Open MPI, naming one again adds a slot.

    This machine's other names stay, since only the Manager knows whether one is a saved host's.
    """
    if isinstance(value, str):
        _check.text("hosts", value, 100_000)
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _is_file(value)):
        return merged(_read_file(Path(value).expanduser()))
    if isinstance(value, str):
        if value.strip() == SLURM:
            return _current_allocation()
        value = [name.strip() for name in value.split(",")]
    elif isinstance(value, Host):
        value = [value]
    return merged(map(_host, _check.items("hosts", value, "a list of hosts, or a hostfile", 16 * MAX_HOSTS)))


def _current_allocation() -> SlurmAllocation:
    job = os.environ.get("SLURM_JOB_ID", "").strip()
    if not job:
        raise LoadError(
            "hosts='slurm' needs a Slurm allocation, and this process is in none: SLURM_JOB_ID is not set. "
            "Start Jupyter inside sbatch or salloc, or set SLURM_JOB_ID to a running job of yours. For a "
            "machine that is called slurm, write hosts=['slurm'] or --hosts USER@slurm."
        )
    if not re.fullmatch("[1-9][0-9]{0,8}", job):
        _check.refuse("SLURM_JOB_ID", "the number of a job, as `squeue --me -o %A` shows it", job)
    return SlurmAllocation(int(job))


def _is_file(text: str) -> bool:
    return os.path.isfile(text) or _FILE_LIKE.fullmatch(text) is not None


def _host(value: Any) -> Host:
    if isinstance(value, dict):  # from JSON
        _check.known_options(value, Host.__struct_fields__)
        return Host(**{"address": "", **value})
    if not isinstance(value, str | Host):
        _check.refuse("A host", "a name or an exo.Host", value)
    return Host(value) if isinstance(value, str) else value


def is_this_machine(address: str) -> bool:
    here = socket.gethostname().lower()
    short = here.removesuffix(".local")
    return address.lower() in (LOCALHOST, "127.0.0.1", here, short, f"{short}.local")


def normalised(host: Host) -> Host:
    """Calls this machine "localhost" under any of its names, unless it is to be reached in another way."""
    if is_this_machine(host.address) and not (host.python or host.ssh_options or host.slurm_job):
        return msgspec.structs.replace(host, address=LOCALHOST)
    return host


def merged(hosts: Iterable[Host]) -> tuple[Host, ...]:
    """The hosts, with the slots of those that are named again added up."""
    named: dict[str, Host] = {}
    for host in hosts:
        if earlier := named.get(host.address):
            if msgspec.structs.replace(host, slots=earlier.slots) != earlier:
                raise LoadError(f"The host {host.address} is given twice, with other settings. Give it once.")
            host = msgspec.structs.replace(earlier, slots=earlier.slots + host.slots)
        named[host.address] = host
    if not named:
        raise LoadError("No host is chosen. Choose at least one.")
    if len(named) > MAX_HOSTS:
        raise LoadError(f"hosts names {len(named):,} machines. Give from 1 to {MAX_HOSTS}.")
    return tuple(named.values())


def _read_file(path: Path) -> list[Host]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LoadError(f"The hostfile {str(path)!r} cannot be read ({reason}). Check the path.") from None
    if len(data) > _LARGEST_FILE:
        raise LoadError(f"The hostfile {path} is larger than the limit of 1 MiB. Is it the right file?")
    try:
        return parse_hostfile(data)
    except LoadError as error:
        raise LoadError(f"In the hostfile {path}: {error}") from None


def parse_hostfile(data: bytes) -> list[Host]:
    text = decode_text(data, errors="replace")  # only a comment can hold bytes that do not decode
    return list(_from_json(text) if text.lstrip().startswith(("[", "{")) else _from_lines(text))


def _from_json(text: str) -> Iterator[Host]:
    shape = 'Write it as mlx.launch does: [{"ssh": "studio"}, {"ssh": "me@lab"}].'
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"it is not valid JSON ({error}). {shape}") from None
    entries = entries.get("hosts") if isinstance(entries, dict) else entries
    if not isinstance(entries, list):
        raise LoadError(f"it has no list of hosts. {shape}")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not isinstance(entry.get("ssh"), str):
            raise LoadError(f'entry {number} has no "ssh" name. {shape}')
        yield Host(entry["ssh"].strip())


def _from_lines(text: str) -> Iterator[Host]:
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        before_comment = re.split(r"#|//", line, maxsplit=1)[0]
        if words := "=".join(part.strip() for part in before_comment.split("=")).split():
            try:
                yield _from_words(*words)
            except LoadError as error:
                raise LoadError(f"line {number}: {error}") from None


def _from_words(address: str, *settings: str) -> Host:
    slots = 1
    options: tuple[str, ...] = ()
    for setting in settings:
        key, _, value = setting.lower().partition("=")
        if key not in (*_SLOTS, *_IGNORED, "port") or not re.fullmatch("[0-9]{1,5}", value):
            raise LoadError(
                f"{setting[:100]!r} is not understood. Write one host on each line, and after it only "
                "slots=N, max_slots=N or port=N."
            )
        if key in _SLOTS:
            slots = int(value)
        elif key == "port":
            options = ("-p", value)
    return Host(address, ssh_options=options, slots=slots)
