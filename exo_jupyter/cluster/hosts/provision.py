"""The helper process that installs this build on a host, by talking to `agent.installer` over ssh."""

import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec

from exo_jupyter.agent import installer
from exo_jupyter.cluster.hosts.packages import (
    Files,
    PlatformFacts,
    choose_package_set,
    optional_engines,
    outside_files,
    own_files,
)
from exo_jupyter.cluster.hosts.ssh import PRIVATE_ENVIRONMENT, explain, ssh_command
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.messages.agent import Done
from exo_jupyter.protocol.messages.helper import serve, tell
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.wire import Record

_BLOCK_BYTES = 2**20
_REPORT_SECONDS = 0.1
_NO_PYTHON = "exo-jupyter found no suitable Python"
# This machine's minor version is best, since its packages can then be copied. As in `ssh`, it is one line
# without a backslash or "!". The PATH of an ssh command lacks what a profile adds, hence the usual places.
START_INSTALLER = (
    'root=$1; minor=$2; shift 2; case "$1" in "~/"*) set -- "$HOME/${1#??}";; esac; '
    '[ $# = 0 ] && set -- "python3.$minor" python3 python3.13 python3.12 python3.11 python3.14 '
    "/opt/homebrew/bin/python3.?? /usr/local/bin/python3.?? "
    '/Library/Frameworks/Python.framework/Versions/3.??/bin/python3 "$HOME"/.local/bin/python3.?? '
    '"$HOME"/.pyenv/versions/3.??.*/bin/python3 "$HOME"/.local/share/uv/python/cpython-*/bin/python3 '
    '"$HOME"/miniforge3/bin/python3 "$HOME"/*conda3/bin/python3; '
    'for wanted in "== (3, $minor)" ">= (3, 11)"; do for python; do '
    '"$python" -c "import sys; sys.exit(not sys.version_info[:2] $wanted)" </dev/null >/dev/null 2>&1 && '
    'exec "$python" -I -c "import sys; s = sys.stdin.buffer; exec(s.read(int(s.readline())))" "$root"; '
    'done; done; for python; do "$python" -V </dev/null 2>&1 | grep "^Python [0-9]" >&2; done; '
    f'echo "{_NO_PYTHON}" >&2; exit 127'
)
_FULL = re.compile("No space left|Disk quota exceeded")
_NO_INDEX = re.compile(
    r"ConnectionError|ConnectTimeout|ProxyError|SSLError|Retrying \(|[Ff]ailed to connect|connection"
)


class ProvisionRequest(Record, frozen=True):
    host: Host
    build: str  # the Manager's
    stands_for: tuple[str, ...]  # the values of `Host.python` that will lead to the new environment
    engines: tuple[str, ...] | None = None  # as in `SetUp`


class _Installer:
    """Talks to the installer on a host. A second thread reads its output, so that neither end waits."""

    def __init__(self, process: "subprocess.Popen[bytes]", report: Callable[[Progress], None]) -> None:
        assert process.stdin
        assert process.stdout
        self._input = process.stdin
        self._report = report
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(process.stdout,), daemon=True).start()

    def start(self) -> None:
        source = Path(installer.__file__).read_bytes()
        self._input.write(b"%d\n" % len(source) + source)
        self._input.flush()

    def answer(self) -> dict[str, Any]:
        """Its next message that is not progress; empty once it has gone."""
        return self._messages.get()

    def send(self, message: object) -> None:
        self._send_blocks([json.dumps(message).encode()])
        self._input.flush()

    def send_files(self, files: Files, activity: str) -> None:
        total, done, reported = sum(path.stat().st_size for path in files.values()), 0, 0.0

        def counted(file: IO[bytes]) -> Iterable[bytes]:
            nonlocal done, reported
            while block := file.read(_BLOCK_BYTES):
                yield block
                done += len(block)
                if done == total or time.monotonic() - reported > _REPORT_SECONDS:
                    reported = time.monotonic()
                    self._report(Progress(activity, done, total))

        for name, path in files.items():
            self.send({"name": name, "executable": os.access(path, os.X_OK)})
            with path.open("rb") as file:
                self._send_blocks(counted(file))
        self.send(None)

    def _send_blocks(self, blocks: Iterable[bytes]) -> None:
        for block in map(partial(zlib.compress, level=1), blocks):
            self._input.write(len(block).to_bytes(4) + block)
        self._input.write(bytes(4))

    def _listen(self, output: IO[bytes]) -> None:
        try:
            for line in output:
                if line.startswith(installer.MARK.encode()):
                    message = json.loads(line[len(installer.MARK) :])
                    if "activity" not in message:
                        self._messages.put(message)
                    elif message["activity"]:
                        self._report(Progress(message["activity"]))
        finally:
            self._messages.put({})


def installer_arguments(host: Host) -> list[str]:
    return [PRIVATE_ENVIRONMENT, str(sys.version_info.minor), *([host.python] if host.python else [])]


def install(request: ProvisionRequest, command: Sequence[str], report: Callable[[Progress], None]) -> None:
    """Set a host up through `command`, which runs START_INSTALLER there."""
    host, why_pip = request.host, ""
    with tempfile.TemporaryFile() as said:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=said)
        remote = _Installer(process, report)
        try:
            with contextlib.suppress(BrokenPipeError):  # its answer, or ssh, says why
                remote.start()
            if "facts" in (answer := remote.answer()):
                why_pip = _send_package_set(remote, request, msgspec.convert(answer["facts"], PlatformFacts))
                answer = remote.answer()
        finally:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
            process.wait()
        if "done" not in answer:
            said.seek(0)
            problem, fix = (
                _explain_failure(*answer["failure"], why_pip=why_pip)
                if answer
                else _explain_exit(host, said.read().decode(errors="replace"))
            )
            raise LoadError(f"The host {host.address} could not be set up: {problem}. {fix}")


def _send_package_set(remote: _Installer, request: ProvisionRequest, facts: PlatformFacts) -> str:
    """Returns why pip is needed, if it is."""
    engines = optional_engines(request.engines)
    package_set = choose_package_set(facts, engines)
    reuse = package_set.key == facts.installed
    with contextlib.suppress(BrokenPipeError):
        remote.send(
            {
                "reuse": reuse,
                "key": package_set.key,
                "size": package_set.size,
                "requirements": package_set.requirements,
            }
            | {"build": request.build, "stands_for": request.stands_for}
        )
        if not reuse:
            remote.send_files(
                package_set.files, "sending pip" if package_set.requirements else "sending packages"
            )
        remote.send_files(own_files() | outside_files(engines, facts), "sending exo-jupyter")
    return package_set.why_pip


def _explain_exit(host: Host, said: str) -> tuple[str, str]:
    if _NO_PYTHON not in said:
        error = explain(host, said)
        return error.problem, error.fix
    found = ", ".join(dict.fromkeys(re.findall(r"^Python \S+", said, re.MULTILINE))) or "none"
    where = f"at {host.python}" if host.python else "there"
    return (
        f"it needs Python 3.11 or later, and {found} was found {where}",
        "Install Python {}.{} there, or give its path with python= (--python).".format(*sys.version_info),
    )


def _explain_failure(kind: str, said: str, *, why_pip: str) -> tuple[str, str]:
    last = said.strip().rpartition("\n")[2].rstrip(".")[:300]
    folder = f"~/{Path(PRIVATE_ENVIRONMENT).parent}"
    if kind == "busy":
        return "another setup is running there", "Wait until it ends."
    if kind == "disk" or _FULL.search(said):
        return f"its disk is full ({last})", f"Free some space for {folder}, and run setup again."
    if kind == "files":
        return f"its files cannot be written ({last})", f"Check that you may write to {folder} there."
    if kind == "venv" or "No module named ensurepip" in said:
        return f"its Python is incomplete ({last})", "Install its venv module (on Debian, python3-venv)."
    if kind == "pip" and _NO_INDEX.search(said):
        return (
            f"its pip cannot reach a package index, and this machine's packages do not fit ({why_pip})",
            "Connect it to the internet, or name a mirror in its pip.conf.",
        )
    if kind == "pip":
        return (
            f"pip failed there ({last}), and this machine's packages do not fit ({why_pip})",
            "It must be a Mac with Apple silicon or a recent Linux, with a Python that MLX supports. If an "
            "optional engine is at fault, leave it out with --engines.",
        )
    return f"the new installation does not run ({last})", "Try another Python with python= (--python)."


def _set_up(request: ProvisionRequest) -> Done:
    if request.build != build():
        raise LoadError("exo-jupyter has changed on this machine since it started. Restart Jupyter first.")
    telling = threading.Lock()

    def report(progress: Progress) -> None:
        with telling:
            tell(progress)

    try:
        install(
            request, ssh_command(request.host, START_INSTALLER, installer_arguments(request.host)), report
        )
    except OSError as error:
        raise LoadError(f"Setup cannot use {error.filename} on this machine ({error.strerror}).") from None
    return Done()


if __name__ == "__main__":
    serve(_set_up, ProvisionRequest)
