"""Finds the network that all machines share. Pure.

Left to itself, Open MPI tries every interface, and hangs on one such as docker0 that has the same address
everywhere.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network

from exo_jupyter.cluster.hosts.errors import NetworkError
from exo_jupyter.protocol.messages.agent import HostReport

Reports = Mapping[str, HostReport]  # by host
_WIDEST_PREFIX = 8


@dataclass(frozen=True)
class Network:
    subnets: str  # as Open MPI takes them
    addresses: dict[str, str]  # by host


def shared_networks(reports: Reports) -> list[Network]:
    """The candidates, the likeliest first: one that ssh has already crossed is known to be connected."""
    in_use = {address for report in reports.values() for address in report.ssh_addresses}
    subnets = dict.fromkeys(each.network for report in reports.values() for each in _interfaces(report))
    found = [network for subnet in subnets if (network := _on([subnet], reports))]
    found.sort(key=lambda network: -len(in_use & set(network.addresses.values())))
    if (routed := _routed(reports, in_use)) and not (found and in_use >= set(found[0].addresses.values())):
        found.append(routed)
    return found


def chosen_network(interface: str, reports: Reports) -> Network:
    """The network that a user named by a subnet, or by an interface that at least one machine has."""
    if "/" in interface:
        subnets = [IPv4Network(interface)]
    else:
        named = (each for report in reports.values() for each in report.interfaces if each.name == interface)
        subnets = _subnets_of([IPv4Interface(each.address) for each in named])
    for candidate in (*([subnet] for subnet in subnets), subnets):
        if network := _on(candidate, reports):
            return network
    raise NetworkError(
        f"interface={interface!r} does not give every host an address of its own",
        f"Choose another, or leave it out. They have: {describe(reports)}.",
    )


def identity(report: HostReport) -> object:
    """Equal for two names of one machine."""
    return report.hostname, report.interfaces


def describe(reports: Reports) -> str:
    return "; ".join(
        f"{host}: {', '.join(f'{each.name} {each.address}' for each in report.interfaces) or 'no network'}"
        for host, report in reports.items()
    )


def _interfaces(report: HostReport) -> list[IPv4Interface]:
    return [IPv4Interface(each.address) for each in report.interfaces]


def _on(subnets: list[IPv4Network], reports: Reports) -> Network | None:
    """None unless every machine is in `subnets`, and no two have the same address there."""
    owners: dict[IPv4Address, set[object]] = defaultdict(set)
    addresses: dict[str, str] = {}
    for host, report in reports.items():
        for each in _interfaces(report):
            if any(each.ip in subnet for subnet in subnets):
                owners[each.ip].add(identity(report))
                addresses.setdefault(host, str(each.ip))
    if len(addresses) < len(reports) or any(len(hosts) > 1 for hosts in owners.values()):
        return None
    return Network(",".join(map(str, subnets)), addresses)


def _routed(reports: Reports, in_use: set[str]) -> Network | None:
    """Machines in different subnets, or on a VPN that gives each a /32: the addresses that ssh used."""
    used = [each for report in reports.values() for each in _interfaces(report) if str(each.ip) in in_use]
    return _on(_subnets_of(used), reports)


def _subnets_of(interfaces: list[IPv4Interface]) -> list[IPv4Network]:
    subnets = list(dict.fromkeys(each.network for each in interfaces))
    if all(subnet.prefixlen < 32 for subnet in subnets):
        return subnets
    covering = subnets[0]  # Open MPI cannot match single addresses
    while covering.prefixlen > _WIDEST_PREFIX and not all(each.ip in covering for each in interfaces):
        covering = covering.supernet()
    return [covering]
