"""Multicast must stay inside the lab, so both ends run on its machines and never in the test process."""

import contextlib
import json
import subprocess

import pytest

from exo_jupyter.cluster.hosts.discovery import MOST_MACHINES
from tests.support.processes import eventually

_ADVERTISE = """
import asyncio, json, sys
from zeroconf import ServiceInfo
from zeroconf.asyncio import AsyncZeroconf

async def advertise(name, host, addresses, port=22, kind="_ssh._tcp.local."):
    service = ServiceInfo(kind, f"unnamed.{kind}", port, server=f"{host}.", parsed_addresses=addresses)
    service.name = f"{name}.{kind}"  # unchecked, as another implementation might send it
    zeroconf.zeroconf.registry.async_add(service)

async def main():
    global zeroconf
    async with AsyncZeroconf(interfaces=[sys.argv[1]]) as zeroconf:
        await zeroconf.zeroconf.async_wait_for_start()
        for service in json.loads(sys.argv[2]):
            await advertise(**service)
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""

_DISCOVER = """
import asyncio, json
from exo_jupyter.cluster.hosts.discovery import discover
from exo_jupyter.protocol.errors import ExoError

try:
    print(json.dumps([[each.name, each.host, each.addresses, each.port] for each in asyncio.run(discover())]))
except ExoError as error:
    print(json.dumps(str(error)))
"""


def service(machine, **changes):
    return {"name": machine.name, "host": f"{machine.name}.local", "addresses": [machine.ip]} | changes


@pytest.fixture
def advertise():
    with contextlib.ExitStack() as stack:

        def start(machine, *services):
            command = [machine.python, "-c", _ADVERTISE, machine.ip, json.dumps(services)]
            process = machine.popen(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert stack.enter_context(process).stdout.readline() == b"ready\n"

        yield start


def discover(machine, *wrapper, first=""):
    done = machine.run(*wrapper, machine.python, "-c", first + _DISCOVER)
    assert not done.stderr
    return json.loads(done.stdout)


def connections(machine):
    return machine.sshd.log.read_text().count("Connection from")


def test_machines_that_advertise_ssh_are_listed_and_none_is_connected_to(lab, advertise):
    advertise(lab.studio, service(lab.studio, name="Zoë's Mac Studio"))
    advertise(lab.lab, service(lab.lab, port=2222))
    advertise(lab.attic, service(lab.attic, kind="_http._tcp.local."))
    before = connections(lab.studio), connections(lab.lab)

    assert discover(lab.desk) == [
        ["lab", "lab.local", [lab.lab.ip], 2222],
        ["Zoë's Mac Studio", "studio.local", [lab.studio.ip], 22],
    ]

    # The log shows even a connection that says nothing, and would have shown an earlier one by then.
    for machine, port in ((lab.studio, 22), (lab.lab, 2222)):
        lab.attic.run("bash", "-c", f"read -r banner </dev/tcp/{machine.ip}/{port}")
    eventually(lambda: connections(lab.studio) > before[0] and connections(lab.lab) > before[1])
    assert (connections(lab.studio), connections(lab.lab)) == (before[0] + 1, before[1] + 1)


def test_this_machine_is_left_out_but_not_another_with_the_same_docker_address(lab, advertise):
    for machine in (lab.desk, lab.studio):
        advertise(machine, service(machine, addresses=["172.17.0.1", "127.0.1.1", machine.ip]))
    assert discover(lab.desk) == [["studio", "studio.local", [lab.studio.ip], 22]]
    assert discover(lab.studio) == [["desk", "desk.local", [lab.desk.ip], 22]]


def test_unsafe_hosts_are_dropped_and_names_are_made_printable(lab, advertise):
    hosts = ["-oProxyCommand=id.local", "a;b.local", "a b.local", "$(id).local", "root@a.local", "a.example"]
    advertise(
        lab.attic,
        *(service(lab.attic, name=f"bad {number}", host=host) for number, host in enumerate(hosts)),
        service(lab.attic, name="no port", host="closed.local", port=0),
        service(lab.attic, name="clear\x1b[2J", host="escape.local"),
        service(lab.attic, name="at\u202etic\x9b"),
    )
    assert discover(lab.desk) == [["at\ufffdtic\ufffd", "attic.local", [lab.attic.ip], 22]]


def test_a_flood_of_advertisements_gives_a_bounded_list(lab, advertise):
    names = [f"node-{number}" for number in range(MOST_MACHINES + 50)]
    advertise(lab.attic, *(service(lab.attic, name=name, host=f"{name}.local") for name in names))
    assert len(discover(lab.desk)) == MOST_MACHINES


def test_a_silent_network_gives_an_empty_list(lab, advertise):
    advertise(lab.studio, service(lab.studio))
    lab.partition(lab.desk)
    assert discover(lab.desk) == []


def test_a_machine_without_multicast_is_told_what_to_do_instead(lab):
    message = discover(lab.desk, "unshare", "--net")
    assert "no network that carries multicast" in message
    assert "%exo hosts add" in message


def test_a_port_that_another_program_keeps_to_itself_is_named(lab):
    taken = "import socket; other = socket.socket(type=socket.SOCK_DGRAM); other.bind(('', 5353))"
    assert "5353, cannot be used" in discover(lab.desk, first=taken)
