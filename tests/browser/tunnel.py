"""A relay on loopback between the browser and the server, which can fail as an ssh tunnel does."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit


class Tunnel:
    """Open `url` instead of the server's own."""

    def __init__(self, url):
        self._port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}", f":{self._listener.getsockname()[1]}")
        self._flowing = threading.Event()
        self._flowing.set()
        self._links = {}  # each browser's socket, and the server's
        self._upgraded, self._swallowed = set(), set()
        threading.Thread(target=self._accept, daemon=True).start()

    def hang(self):
        """Nothing passes, and nothing closes."""
        self._flowing.clear()

    def thaw(self):
        """What was held up arrives."""
        self._flowing.set()

    def cut(self):
        """Close every connection, and lose what was held up. New ones work."""
        for near, far in list(self._links.items()):
            self._end(near, far)
        self._flowing.set()

    def forget_websockets(self):
        """Lose all that the open WebSockets carry, as a router that has forgotten them does."""
        self._swallowed |= self._upgraded

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = self._links[near] = socket.create_connection(("127.0.0.1", self._port))
                except ConnectionError:
                    near.close()
                    continue
                for source, sink in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(near, far, source, sink), daemon=True).start()

    def _carry(self, near, far, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                self._flowing.wait()
                if near not in self._swallowed:
                    sink.sendall(data)
                if data.startswith(b"HTTP/1.1 101"):
                    self._upgraded.add(near)
        self._flowing.wait()
        self._end(near, far)
        source.close()

    def _end(self, near, far):
        self._links.pop(near, None)
        for each in (near, far):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
