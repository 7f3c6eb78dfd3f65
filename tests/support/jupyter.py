"""A real Jupyter server in a process of its own, and its real kernels."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from http.client import HTTPConnection
from urllib.parse import urlsplit

import requests
import websocket

from tests.support.in_process import startup_code
from tests.support.processes import eventually

# jsonschema would spend two seconds on importing rfc3987_syntax, for a format that nothing here checks.
_MAIN = """
import runpy, sys
sys.modules["rfc3987_syntax"] = None
{}
runpy.run_module({!r}, run_name="__main__", alter_sys=True)
"""
# A server that no browser visits would spend a second on loading these, and another on JupyterLab's yarn.
_FRONT_ENDS = ("jupyterlab", "notebook", "notebook_shim", "jupyter_lsp", "jupyter_server_terminals")


@dataclass
class Cell:
    """What running a cell produced. `outputs` are the IOPub messages, in order."""

    outputs: list = field(default_factory=list)

    @property
    def stdout(self):
        streams = (message["content"] for message in self.outputs if message["msg_type"] == "stream")
        return "".join(stream["text"] for stream in streams if stream["name"] == "stdout")

    @property
    def error(self):
        return next((message["content"] for message in self.outputs if message["msg_type"] == "error"), None)


class Kernel:
    def __init__(self, server, notebook=None):
        self._server = server
        if notebook:
            body = {"path": notebook, "name": notebook, "type": "notebook"}
            self.session = server.request("POST", "api/sessions", json=body).json()
        self.id = (self.session["kernel"] if notebook else server.request("POST", "api/kernels").json())["id"]
        self._connect()

    def _connect(self):
        url = f"{self._server.url.replace('http', 'ws', 1)}api/kernels/{self.id}/channels"
        self._socket = websocket.create_connection(url, header=self._server.headers, timeout=240)

    def start(self, code, silent=False):
        """Send a cell; returns an iterator over its IOPub messages."""
        header = {
            "msg_id": secrets.token_hex(8),
            "msg_type": "execute_request",
            "session": self.id,
            "version": "5.3",
        }
        content = {"code": code, "silent": silent, "stop_on_error": False}
        message = {
            "header": header,
            "parent_header": {},
            "metadata": {},
            "content": content,
            "channel": "shell",
        }
        self._socket.send(json.dumps(message))
        return self._messages(header["msg_id"])

    def _messages(self, parent):
        while True:
            if isinstance(frame := self._socket.recv(), bytes):  # a widget's arrays
                continue
            message = json.loads(frame)
            if message["parent_header"].get("msg_id") == parent and message["channel"] == "iopub":
                if message["content"].get("execution_state") == "idle":
                    return
                yield message

    def run(self, code):
        return Cell(list(self.start(code)))

    def value(self, expression, silent=False):
        """Evaluate an expression whose value is JSON. If `silent`, it does not count as a cell."""
        cell = Cell(list(self.start(f"print(__import__('json').dumps({expression}))", silent)))
        assert not cell.error, cell.error
        return json.loads(cell.stdout)

    def interrupt(self):
        self._server.request("POST", f"api/kernels/{self.id}/interrupt").raise_for_status()

    def restart(self):
        self._socket.close()
        self._server.request("POST", f"api/kernels/{self.id}/restart").raise_for_status()
        self._connect()

    def close(self):
        self._socket.close()
        self._server.request("DELETE", f"api/kernels/{self.id}")


class Server:
    """Serves `root` under a base_url, on loopback, with none of the user's own configuration.

    `machine` is one of the lab's to run on, whose network the caller must have entered.
    """

    def __init__(self, root, *arguments, application="jupyter_server", environment=None, machine=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.root = root
        self.token = secrets.token_hex(16)
        self.headers = {"Authorization": f"token {self.token}"}
        self.url = f"http://127.0.0.1:{port}/base/"
        self.log = root / ".server.log"
        homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
        private = {name: str(root / ".jupyter" / name) for name in homes} | {"JUPYTER_TOKEN": self.token}
        options = [
            f"--port={port}",
            "--ip=127.0.0.1",
            "--ServerApp.base_url=/base/",
            "--no-browser",
            "--allow-root",
            "--LanguageServerManager.autodetect=False",  # the search takes a second
        ]
        if application == "jupyter_server":
            options.append(f"--ServerApp.jpserver_extensions={dict.fromkeys(_FRONT_ENDS, False)}")
        self._command = [
            sys.executable,
            "-c",
            _MAIN.format(startup_code(), application),
            *options,
            *arguments,
        ]
        self._environment = private | (environment or {})
        self._machine = machine
        self.start()

    def start(self):
        """Also once it has stopped: the port and the token stay the same."""
        with self.log.open("w") as log:
            options = {"cwd": self.root, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            if self._machine:
                self.process = self._machine.popen(*self._command, environment=self._environment, **options)
            else:
                self.process = subprocess.Popen(self._command, env=os.environ | self._environment, **options)

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(requests.ConnectionError):
            return self.request("GET", "api/status").ok

    def request(self, method, path, **options):
        return requests.request(
            method, self.url + path, **{"headers": self.headers, "timeout": 240} | options
        )

    def events(self, query="", **options):
        """A listener to exo/api/events, for a `with` block."""
        url = f"{self.url.replace('http', 'ws', 1)}exo/api/events{query}"
        options = {"header": self.headers, "timeout": 60} | options
        return contextlib.closing(websocket.create_connection(url, **options))

    @contextlib.contextmanager
    def posted(self, path, body):
        """Send a request, and hang up at the end of the block without reading its answer."""
        url = urlsplit(self.url)
        with contextlib.closing(HTTPConnection(url.netloc)) as connection:
            connection.request("POST", url.path + path, json.dumps(body), self.headers)
            yield

    @contextlib.contextmanager
    def kernel(self, notebook=None):
        with contextlib.closing(Kernel(self, notebook)) as kernel:
            yield kernel

    def __enter__(self):
        try:
            eventually(self._answers, 120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
