"""Checks every host, the network that they share, and the links between them."""

from collections.abc import Callable, Mapping, Sequence

from exo_jupyter.cluster.hosts.checkup import examine
from exo_jupyter.cluster.hosts.crew import Crew, Wiring
from exo_jupyter.cluster.hosts.faults import HostError, NetworkError, RefusedError, local_network_fix
from exo_jupyter.cluster.hosts.latency import pairs
from exo_jupyter.cluster.selftest.runner import self_test
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.cluster.transports import choose_transport
from exo_jupyter.protocol.agent import LinkSpeed, Listen, Listening, TimeLink
from exo_jupyter.protocol.calls import Diagnose
from exo_jupyter.protocol.control import Progress
from exo_jupyter.protocol.doctor import Check, Diagnosis
from exo_jupyter.protocol.hosts import LOCALHOST, Host

_SLOW_BYTES_PER_SECOND, _SLOW_ROUND_TRIP = 10e6, 0.01
_STOP_SECONDS = 1.5


async def diagnose(
    hosts: Sequence[Host], question: Diagnose, on_progress: Callable[[Progress], None]
) -> Diagnosis:
    crew = Crew(question.hub_settings)
    doctor = _Doctor(crew, question.interface)
    try:
        checks = await doctor.run(hosts)
    finally:
        await crew.close(_STOP_SECONDS)
    if question.self_test:
        reports = {host: crew.members[host.address].report for host in hosts if host.address in doctor.usable}
        # Over a broken link a split would only wait for its launch to time out.
        linked = not any(check.outcome == "failed" and check.name == "link" for check in checks)
        checks += await self_test(
            reports, question.interface, question.hub_settings, on_progress, linked=linked
        )
    return Diagnosis(tuple(checks))


class _Doctor:
    def __init__(self, crew: Crew, interface: str | None) -> None:
        self._crew = crew
        self._interface = interface
        self._checks: dict[str, list[Check]] = {}  # by subject
        self._fit: list[str] = []  # the hosts that can still be asked

    async def run(self, hosts: Sequence[Host]) -> list[Check]:
        self._fit = [host.address for host in hosts]
        self._checks = {address: [] for address in self._fit}
        await self._crew.gather([])  # this machine first, since each host is compared with it
        await all_of(map(self._examine, hosts))
        if wiring := await self._wire():
            for address in self._fit:
                back = "" if address == LOCALHOST else ", and it can connect back to this machine"
                detail = f"{wiring.data.addresses[address]} on {wiring.data.subnets}{back}"
                self._add(Check(address, "network", "ok", detail))
            for pair in pairs(self._fit):  # one at a time, or they would share the bandwidth
                if set(pair) <= set(self._fit):
                    await self._time(pair, wiring.data.addresses)
        if self._fit:
            self._add(await _transport(self._fit))
        return [check for checks in self._checks.values() for check in checks]

    @property
    def usable(self) -> list[str]:
        """After `run`: the hosts on which a load could start ranks."""
        return list(self._fit)

    def _add(self, check: Check) -> None:
        self._checks.setdefault(check.subject, []).append(check)

    def _drop(self, check: Check) -> None:
        self._add(check)
        if check.subject in self._fit:
            self._fit.remove(check.subject)

    async def _examine(self, host: Host) -> None:
        crew, address = self._crew, host.address
        try:
            await crew.gather([host])
            if address in crew.absent:
                raise crew.absent[address]
            await examine(host, crew.members[address], crew.members[LOCALHOST].report, self._checks[address])
        except HostError as error:
            self._drop(_unusable(error))

    async def _wire(self) -> Wiring | None:
        """As a load would. If that fails, the hosts at fault are found, and the others go on without them."""
        try:
            return await self._crew.wire(self._fit, self._interface)
        except HostError as error:
            self._drop(_unusable(error))
        except NetworkError as error:
            before = list(self._fit)
            await all_of(self._wire_alone(address) for address in before if address != LOCALHOST)
            if self._fit == before:
                self._add(_network_failure(LOCALHOST, error))
                return None
        return await self._wire()

    async def _wire_alone(self, address: str) -> None:
        try:
            await self._crew.wire(
                [host for host in self._fit if host in (LOCALHOST, address)], self._interface
            )
        except HostError as error:
            self._drop(_unusable(error))
        except NetworkError as error:
            self._drop(_network_failure(address, error))

    async def _time(self, pair: tuple[str, str], addresses: Mapping[str, str]) -> None:
        """Both ways, since either rank may be the one that connects."""
        subject, speeds = " ↔ ".join(pair), []
        for near, far in (pair, pair[::-1]):
            members, asked = self._crew.members, far
            try:
                peer = await members[far].link.ask(Listen(addresses[far]), Listening)
                asked = near
                speeds.append(await members[near].link.ask(TimeLink(addresses[near], peer), LinkSpeed))
            except HostError as error:
                return self._drop(_unusable(error))
            except RefusedError as error:
                fix = (
                    f"Let Python accept connections from {near} in the firewall of {far}, check that the "
                    "router does not isolate its clients, or choose another network with interface=."
                ) + local_network_fix(error.reason, [asked] if members[asked].report.is_mac else [])
                return self._add(Check(subject, "link", "failed", f"{asked} {error.last_line}", fix))
        return self._add(_judged(subject, speeds))


async def _transport(hosts: Sequence[str]) -> Check:
    """The one that a load takes by default for a rank on each of `hosts`, or for two on the only one."""
    taken = await choose_transport("auto", [*hosts, hosts[0]], {})
    if taken.confined:
        how = "Open MPI runs in a private network, which no other machine or user can reach"
    elif len(hosts) > 1:
        how = "TLS between the hosts, with a key for each launch"
    else:
        how = (
            "private Unix sockets, since Open MPI is confined only on a Linux Jupyter machine that allows it"
        )
    return Check("ranks", "transport", "ok", f"{taken.name}: {how}")


def _judged(subject: str, speeds: Sequence[LinkSpeed]) -> Check:
    trip, rate = min(each.round_trip for each in speeds), min(each.bytes_per_second for each in speeds)
    detail = f"{trip * 1e3:.2f} ms there and back, {rate / 1e6:,.1f} MB/s"
    costs = {
        "every token waits for it": trip > _SLOW_ROUND_TRIP,
        "prompts will be slow": rate < _SLOW_BYTES_PER_SECOND,
    }
    if found := [cost for cost, applies in costs.items() if applies]:
        fix = "Connect them by Ethernet or Thunderbolt, and choose that network with interface=."
        return Check(subject, "link", "warning", f"{detail}: {', and '.join(found)}", fix)
    return Check(subject, "link", "ok", detail)


def _unusable(error: HostError) -> Check:
    return Check(error.host, error.part, "failed", error.problem, error.fix)


def _network_failure(subject: str, error: NetworkError) -> Check:
    return Check(subject, "network", "failed", error.problem, error.fix)
