"""The bridge that joins the machines, and the faults that a network can have."""

import contextlib
import socket

from tests.support.lab.namespaces import Namespaces
from tests.support.processes import eventually

_ETH_P_ALL, _SO_RCVBUFFORCE = 3, 33
_RULES = """
add table bridge lab
add chain bridge lab cuts { type filter hook forward priority 0; }
"""


class Switch:
    """Lives in namespaces of its own and has no address. Each port is named after its machine."""

    def __init__(self, scratch):
        self.namespaces = Namespaces("switch", scratch=scratch)
        self._configure = self.namespaces.configure

    def start(self):
        # With snooping and no querier, multicast would depend on timers.
        self._configure("ip", "link", "add", "name", "switch", "up", "type", "bridge", "mcast_snooping", 0)
        self._configure("nft", "-f", "-", script=_RULES)

    def attach(self, port, namespaces, ip):
        cable = f"link add name {port} master switch type veth peer name eth0 netns {namespaces.pid}\n"
        self._configure("ip", "-batch", "-", script=cable)
        interfaces = [
            "link set dev lo up",
            "link add name docker0 up type bridge",
            "address add 172.17.0.1/16 broadcast + dev docker0",
            f"address add {ip}/24 broadcast + dev eth0",
            "link set dev eth0 up",
        ]
        namespaces.configure("ip", "-batch", "-", script="\n".join(interfaces) + "\n")

    def plug(self, port, namespaces):
        self._configure("ip", "link", "set", "dev", port, "up")
        # The kernel may take a second to tell either end that there is a carrier.
        eventually(lambda: "state UP" in namespaces.configure("ip", "link", "show", "dev", "eth0"))
        eventually(lambda: "state forwarding" in self._configure("ip", "-d", "link", "show", "dev", port))

    def unplug(self, port):
        self._configure("ip", "link", "set", "dev", port, "down")

    def throttle(self, port, namespaces, bits_per_second):
        queue = ["pfifo", "limit", 1000]
        if bits_per_second:
            burst = max(4096, int(bits_per_second / 8 / 100))  # bytes; 10 ms spans a tick of any kernel
            queue = ["tbf", "rate", f"{int(bits_per_second)}bit", "burst", burst, "latency", "100ms"]
        for end, device in ((self.namespaces, port), (namespaces, "eth0")):  # a queue shapes only what leaves
            end.configure("tc", "qdisc", "replace", "dev", device, "root", *queue)

    def cut(self, port, other=None):
        rules = ""
        for near, far in (("iifname", "oifname"), ("oifname", "iifname")):
            ends = f'{near} "{port}"' + (f' {far} "{other}"' if other else "")
            # ARP passes, or else the sender's own kernel would soon report "No route to host".
            rules += f"add rule bridge lab cuts {ends} ether type != arp drop\n"
        self._configure("nft", "-f", "-", script=rules)

    @contextlib.contextmanager
    def captured(self):
        frames = bytearray()
        with self.namespaces.entered():
            tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL))
        with tap:
            tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**29)  # the kernel keeps them until the end
            yield frames
            with contextlib.suppress(BlockingIOError):
                while True:
                    frames += tap.recv(2**17, socket.MSG_DONTWAIT)

    def heal(self):
        self._configure("nft", "flush", "chain", "bridge", "lab", "cuts")
