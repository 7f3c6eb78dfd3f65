import pytest

from exo_jupyter import LoadError
from exo_jupyter.cluster.hosts.network import chosen_network, shared_networks
from exo_jupyter.protocol.messages.agent import HostReport, Interface

DOCKER = {"docker0": "172.17.0.1/16"}


def machine(*ssh, **interfaces):
    named = tuple(Interface(*item) for item in interfaces.items())
    fields = dict.fromkeys(HostReport.__struct_fields__) | {"interfaces": named, "ssh_addresses": ssh}
    return HostReport(**fields)


def subnets(**reports):
    return [network.subnets for network in shared_networks(reports)]


def test_the_network_that_ssh_crossed_comes_first_and_a_shared_address_never():
    desk = machine(**DOCKER, br0="10.8.0.1/24", en0="192.168.1.5/24")
    box = machine("192.168.1.5", "192.168.1.9", **DOCKER, br0="10.8.0.2/24", eth0="192.168.1.9/24")
    assert subnets(desk=desk, box=box) == ["192.168.1.0/24", "10.8.0.0/24"]
    assert shared_networks({"desk": desk, "box": box})[0].addresses == {
        "desk": "192.168.1.5",
        "box": "192.168.1.9",
    }


def test_routed_subnets_and_a_vpn_of_single_addresses():
    desk, box = (
        machine(en0="10.1.0.5/24", **DOCKER),
        machine("10.1.0.5", "10.2.0.9", eth0="10.2.0.9/24", **DOCKER),
    )
    assert subnets(desk=desk, box=box) == ["10.1.0.0/24,10.2.0.0/24"]
    desk, box = machine(vpn="100.70.0.1/32"), machine("100.70.0.1", "100.101.0.2", vpn="100.101.0.2/32")
    assert subnets(desk=desk, box=box) == ["100.64.0.0/10"]
    assert chosen_network("vpn", {"desk": desk, "box": box}).subnets == "100.64.0.0/10"


def test_a_host_behind_address_translation_shares_no_network():
    assert (
        subnets(
            desk=machine(en0="192.168.1.5/24"), box=machine("203.0.113.7", "10.0.0.9", eth0="10.0.0.9/24")
        )
        == []
    )


def test_an_interface_is_chosen_by_a_name_that_one_host_has_or_by_subnet():
    reports = {
        "mac": machine(bridge0="10.9.0.1/24", **DOCKER),
        "box": machine(thunderbolt0="10.9.0.2/24", **DOCKER),
    }
    assert chosen_network("bridge0", reports) == chosen_network("10.9.0.0/24", reports)
    assert chosen_network("bridge0", reports).addresses == {"mac": "10.9.0.1", "box": "10.9.0.2"}
    for interface in ("docker0", "wlan9", "10.9.0.1/32"):
        with pytest.raises(LoadError, match=r"mac: bridge0 10\.9\.0\.1/24"):
            chosen_network(interface, reports)
