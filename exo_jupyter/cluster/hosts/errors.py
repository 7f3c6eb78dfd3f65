"""Says what is wrong with a host or a network, in parts that a load and the doctor each put in words."""

from collections.abc import Sequence
from typing import Literal

from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import LOCALHOST, Host

Part = Literal["ssh", "Slurm", "Python", "versions"]  # as the doctor's checks are named


class HostError(LoadError):
    """A host cannot be reached, or is not fit for use."""

    def __init__(self, host: str, problem: str, fix: str, part: Part = "ssh") -> None:
        super().__init__(f"The host {host} cannot be used: {problem}. {fix}")
        self.host, self.problem, self.fix, self.part = host, problem, fix, part


class RefusedError(LoadError):
    """A host's agent answers, but cannot do what it was asked."""

    def __init__(self, host: str, reason: str) -> None:
        super().__init__(f"On {host}: {reason}")
        self.reason = reason

    @property
    def last_line(self) -> str:
        """The reason may be a traceback."""
        return self.reason.rpartition("\n")[2]


class _FixableError(LoadError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}")
        self.problem, self.fix = problem, fix


class SlurmError(_FixableError):
    """A Slurm job, or a step of it, cannot be used."""


class NetworkError(_FixableError):
    """The hosts can be reached, but no network serves them all."""


def update_advice(host: Host) -> str:
    """How a remote host gets this machine's exo-jupyter and dependencies. Setup needs ssh."""
    if host.slurm_job:
        return "Run Jupyter from an environment that the nodes have at the same path, as on a shared disk."
    return f"Run `%exo hosts setup {host.address}`."


def local_network_fix(problem: str, macs: Sequence[str]) -> str:
    """A sentence to add to a fix, if one of `macs` may have caused `problem`; else empty.

    From macOS 15, an app without the Local Network permission gets this error for every nearby host.
    """
    if not macs or "No route to host" not in problem:
        return ""
    where = " and ".join("this Mac" if mac == LOCALHOST else mac for mac in macs)
    return (
        f" On {where}, also open System Settings, Privacy & Security, Local Network, allow the app that "
        "started Python there (such as iTerm or VS Code), and restart that app. Or start it from Terminal, "
        "which needs no permission."
    )
