"""The user's machines: saving, finding, checking and setting them up. The Manager does the work."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from exo_jupyter.client.loading import hub_settings
from exo_jupyter.client.rpc.connection import shared_connection
from exo_jupyter.config.hostfile import normalised, read_hosts
from exo_jupyter.config.load_options import read_interface
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.diagnosis import Diagnosis
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import Advertised, Host
from exo_jupyter.protocol.messages import client
from exo_jupyter.protocol.messages.rank import Progress

_CANCEL_SECONDS = 3.0  # how long an interrupt waits for the hosts to confirm that they have stopped

Expected = TypeVar("Expected")
OnProgress = Callable[[Progress], None]


def saved() -> tuple[Host, ...]:
    return _ask(client.ListHosts(), client.SavedHosts).hosts


def add(host: Host) -> tuple[Host, ...]:
    """Save `host`, in place of any entry with its address, and return the list. It connects to nothing."""
    return _ask(client.AddHost(normalised(host)), client.SavedHosts).hosts


def remove(address: str) -> tuple[Host, ...]:
    """Forget a saved host, and return the list."""
    return _ask(client.RemoveHost(Checks(LoadError).label("address", address, 320)), client.SavedHosts).hosts


def discover() -> tuple[Advertised, ...]:
    """The machines that advertise ssh by mDNS. It connects to none of them."""
    return _ask(client.Discover(), client.Discovered).machines


def doctor(
    hosts: object = None,
    interface: str | None = None,
    *,
    self_test: bool = False,
    on_progress: OnProgress = lambda progress: None,
) -> Diagnosis:
    """Check each host and each link. The first two arguments are those of `load`, with the same defaults.

    `self_test` also runs a tiny model on them, and compares its logits with stored ones.
    """
    question = client.Diagnose(
        None if hosts is None else read_hosts(hosts),
        None if interface is None else read_interface(interface),
        hub_settings(),
        Checks(LoadError).flag("self_test", self_test),
    )
    return _ask(question, Diagnosis, on_progress)


def setup(host: Host, on_progress: OnProgress, *, engines: Sequence[str] | None = None) -> str:
    """Install this build on `host`, and return its Python's path. `on_progress` runs on this thread.

    Beside the engines of a plain install, it gets `engines`: by default, all that are installed here.
    """
    question = client.SetUp(host, None if engines is None else tuple(engines))
    return _ask(question, client.Installed, on_progress).python


def _ask(question: client.Question, expected: type[Expected], tell: OnProgress = lambda _: None) -> Expected:
    def report(response: client.Response) -> None:
        if isinstance(response, Progress):
            tell(response)

    return shared_connection().ask(question, expected, report, cancel_seconds=_CANCEL_SECONDS)
