"""A Hugging Face Hub on loopback, serving one repository from a folder and counting what it sends."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "lab/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
        self.commit = "a" * 40
        self.sent = Counter()  # bytes, by file name
        self.requests = 0
        self.ranges = Counter()  # requests for a part of a file, by its name
        self.flowing = threading.Event()  # while it is clear, weights stop half-way
        self.flowing.set()
        self.drops = 0  # how many more connections break there
        self.corrupt = False  # whether zeros follow
        self.refusals = []  # (pattern, status, headers): each answers the next "METHOD path" that it matches
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed in mid-download on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = urlsplit(self.path).path
        api = path.removeprefix(f"/api/models/{REPOSITORY}")
        name = unquote(path).split("/", 5)[-1]
        if refusal := next((r for r in hub.refusals if re.search(r[0], f"{self.command} {path}")), None):
            hub.refusals.remove(refusal)
            self._head(refusal[1], 0, refusal[2])
        elif path.startswith(f"/{REPOSITORY}/resolve/") and name in hub.files:
            self._file(name, hub.files[name])
        elif api.startswith("/tree/"):
            deep = "recursive=true" in self.path.lower()
            self._json([_entry(name, data) for name, data in hub.files.items() if deep or "/" not in name])
        elif api in ("", "/revision/main", f"/revision/{hub.commit}"):
            self._json(
                {"id": REPOSITORY, "sha": hub.commit, "siblings": [{"rfilename": n} for n in hub.files]}
            )
        else:
            self._head(404, 0, {"X-Error-Code": "RevisionNotFound" if api != path else "RepoNotFound"})

    do_HEAD = do_GET

    def _file(self, name, data):
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start, stop = int(first), int(last) + 1 if last else len(data)
        headers = {"ETag": f'"{_tag(data)}"', "X-Repo-Commit": self.server.commit}
        if "Range" in self.headers:
            self.server.ranges[name] += 1
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        self._head(206 if "Range" in self.headers else 200, stop - start, headers)
        if self.command == "GET":
            hub, middle = self.server, min(stop, max(start, len(data) // 2))
            self._send(name, data[start:middle])
            if name.endswith(".safetensors") and middle < stop:
                hub.flowing.wait()
                if hub.drops:
                    hub.drops -= 1
                    return
                if hub.corrupt:
                    data = bytes(len(data))
            self._send(name, data[middle:stop])

    def _send(self, name, data):
        self.wfile.write(data)
        self.server.sent[name] += len(data)

    def _json(self, value):
        body = json.dumps(value).encode()
        self._head(200, len(body), {"Content-Type": "application/json"})
        self.wfile.write(body)

    def _head(self, status, length, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": _tag(data)}
    stored = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry | {"lfs": stored} if name.endswith(".safetensors") else entry


def header_bytes(name, data):
    """What planning reads of a file."""
    return 8 + int.from_bytes(data[:8], "little") if name.endswith(".safetensors") else 0


def _tag(data):
    return hashlib.sha1(data).hexdigest()
