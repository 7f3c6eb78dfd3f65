"""The machines that a user names."""

import re
from typing import Any

import msgspec

from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.wire import Record

LOCALHOST = "localhost"
SLURM = "slurm"  # as the whole of `hosts=`
MAX_HOSTS = 256
LEAST_MEMORY = 10**6

_LAST_JOB = 2**32 - 1
_ADDRESS = re.compile(r"(?:\w[\w.+-]{0,63}@)?\w[\w.-]{0,252}", re.ASCII)
_SIZE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([KMGT])(i?)B?", re.IGNORECASE)
_check = Checks(LoadError)


def is_address(text: str) -> bool:
    """Whether ssh would take `text` for a host and nothing else."""
    return _ADDRESS.fullmatch(text) is not None


class Host(Record, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A machine, and how to reach it.

    Attributes:
        address: "localhost", or what you would give ssh: "studio", "me@10.0.0.2", an alias in ~/.ssh/config.
        python: The Python there that has exo-jupyter. Default: the one from `%exo hosts setup`, else the one
            at the same path as here, else python3.
        ssh_options: More arguments for ssh, such as ["-p", "2222"].
        memory: The most that models may use there, in bytes or as "12GB". Default: what is free. On
            a Mac it may be more than that, up to Metal's limit.
        slots: Its share of the ranks, when there are more ranks than hosts.
        slurm_job: Reach it through Slurm and not ssh, as the node called `address` of the job with this id.
    """

    address: str
    python: str | None = None
    ssh_options: tuple[str, ...] = ()
    memory: int | None = None
    slots: int = 1
    slurm_job: int | None = None

    def __post_init__(self) -> None:
        address = _check.text("A host's name", self.address, 320)
        if not is_address(address):
            port = " Give a port in ~/.ssh/config, or in ssh_options." if ":" in address else ""
            raise LoadError(
                f"{address!r} is not a host name. Use letters, digits, dots and dashes, as in 'studio.local' "
                f"or 'me@10.0.0.2', and do not start with a dash.{port}"
            )
        _check.whole("slots", self.slots, 1, 4096)
        options = _check.items("ssh_options", self.ssh_options, 'a list such as ["-p", "2222"]', 100)
        settle = msgspec.structs.force_setattr
        settle(self, "ssh_options", tuple(_check.label("An ssh option", each, 4096) for each in options))
        if self.python is not None:
            settle(self, "python", _check.label("python", str(self.python), 4096))
        if self.memory is not None:
            settle(self, "memory", _byte_count(self.memory))
        if self.slurm_job is not None:
            settle(self, "slurm_job", _check.whole("slurm_job", self.slurm_job, 1, _LAST_JOB))
            if is_local(self) or self.ssh_options or "@" in address:
                raise LoadError(
                    "With slurm_job, give the node's name in Slurm, which must not be localhost, and leave "
                    "out the user and ssh_options."
                )
        if is_local(self) and (self.python or self.ssh_options):
            raise LoadError(
                "localhost uses Jupyter's own Python, without ssh. Leave out python and ssh_options."
            )


def is_local(host: Host) -> bool:
    """Whether it is this machine. This is no method, since all of a Host is public."""
    return host.address == LOCALHOST


class SlurmAllocation(Record, frozen=True):
    """All the nodes of a Slurm job. The caller's environment names the job, and the Manager lists them."""

    slurm_job: int


Hosts = tuple[Host, ...] | SlurmAllocation


class Advertised(Record, frozen=True):
    """A machine that offers ssh by mDNS."""

    name: str
    host: str
    addresses: tuple[str, ...]
    port: int


def _byte_count(value: Any) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    elif isinstance(value, str) and (found := _SIZE.fullmatch(value.strip())):
        value = float(found[1]) * (1024 if found[3] else 1000) ** ("KMGT".index(found[2].upper()) + 1)
    if isinstance(value, bool) or not isinstance(value, int | float) or not LEAST_MEMORY <= value <= 1e15:
        _check.refuse("memory", "a size such as '12GB', or a number of bytes above a million", value)
    return int(value)
