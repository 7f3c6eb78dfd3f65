"""The host's side of `%exo hosts setup`. It is sent as text, and so uses only the standard library.

It describes the host, reads a request, and carries it out. JSON and files alike come as zlib blocks.
Under the root, `env` links to a virtual environment, in which a .pth file names a folder with our code.
Each is switched by one rename once its successor has been tried, so a failure leaves what worked.
"""

import errno
import fcntl
import importlib.util
import json
import os
import platform
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

MARK = "exo-jupyter setup "

_SILENT_SECONDS = 120  # after a partition, nothing else would release the lock
_LOCK_SECONDS = 10  # an interrupted setup may still be tidying up
_TRIAL = (
    "import sys; sys.path.insert(0, sys.argv[1]); import exo_jupyter.agent.__main__, {}; "
    "from exo_jupyter.protocol.build import build; "
    "sys.exit(build() != sys.argv[2] and 'the code arrived changed')"
)
_PIP_OPTIONS = "--only-binary=:all: --no-input --disable-pip-version-check --retries=1 --progress-bar=off"


class SetupError(Exception):
    """A set-up that has failed. Its arguments are the kind of failure, and the details."""


def tell(**message: Any) -> None:
    os.write(1, f"\n{MARK}{json.dumps(message)}\n".encode())


def install(root: Path) -> None:
    link = root / "env"
    root.mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:
        _acquire(lock.fileno())
        _sweep(root, "env-*", {link.resolve()})
        tell(facts=_facts(link))
        request = _read_json()
        try:
            environment = link.resolve() if request["reuse"] else _make_environment(root, request)
            _install_code(environment, request)
            if not request["reuse"]:
                _switch(link, environment)
        finally:
            _sweep(root, "env-*", {link.resolve()})
    tell(done=True)


def _acquire(lock: int) -> None:
    for _ in range(10 * _LOCK_SECONDS):
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.1)
    raise SetupError("busy", "")


def _facts(environment: Path) -> dict[str, Any]:
    libc, libc_version = platform.libc_ver()
    return {
        "python": os.path.realpath(sys.executable),
        "abi": sysconfig.get_config_var("SOABI") or "",
        "system_version": platform.mac_ver()[0] or (libc_version if libc == "glibc" else ""),
        "has_pip": importlib.util.find_spec("ensurepip") is not None,
        "installed": _key_if_whole(environment),
        "markers": {
            "implementation_name": sys.implementation.name,
            "implementation_version": platform.python_version(),
            "os_name": os.name,
            "platform_machine": platform.machine(),
            "platform_python_implementation": platform.python_implementation(),
            "platform_release": platform.release(),
            "platform_system": platform.system(),
            "platform_version": platform.version(),
            "python_full_version": platform.python_version(),
            "python_version": "{}.{}".format(*sys.version_info),
            "sys_platform": sys.platform,
        },
    }


def _key_if_whole(environment: Path) -> str:
    """What the environment was made from, unless some of it has since been removed or replaced."""
    try:
        key, sizes = json.loads((environment / "contents.json").read_text())
        return key if all(os.path.getsize(f"{environment}/{name}") == sizes[name] for name in sizes) else ""
    except (OSError, ValueError):
        return ""


def _make_environment(root: Path, request: dict[str, Any]) -> Path:
    environment = Path(tempfile.mkdtemp(prefix="env-", dir=root)).resolve()
    if (free := shutil.disk_usage(environment).free) < request["size"]:
        raise SetupError(
            "disk", f"{request['size'] / 1e6:,.0f} MB are needed, and {free / 1e6:,.0f} MB are free"
        )
    _run("venv", [os.path.realpath(sys.executable), "-I", "-m", "venv", "--without-pip", environment], root)
    _receive(_site(environment), environment)
    if request["requirements"]:
        _pip_install(environment, request["requirements"])
    files = (path for path in environment.rglob("*") if path.is_file() and path.suffix != ".pyc")
    sizes = {str(path.relative_to(environment)): path.stat().st_size for path in files}
    (environment / "contents.json").write_text(json.dumps([request["key"], sizes]))
    return environment


def _pip_install(environment: Path, requirements: list[str]) -> None:
    python = environment / "bin/python"
    pip: list[str | Path] = ["-m", "pip"]
    if sent := next(_site(environment).glob("pip-*.whl"), None):
        pip = [sent / "pip"]
    else:
        _run("pip", [python, "-I", "-m", "ensurepip"], environment)
    _run("pip", [python, "-I", *pip, "install", *_PIP_OPTIONS.split(), "--", *requirements], environment)


def _install_code(environment: Path, request: dict[str, Any]) -> None:
    pointer = _site(environment) / "exo_jupyter.pth"

    def in_use() -> Path:
        return (pointer.parent / (pointer.read_text().strip() if pointer.exists() else "")).resolve()

    previous = in_use()  # it stays, since a model that runs now may yet import from it
    try:
        code = Path(tempfile.mkdtemp(prefix="code-", dir=environment))
        _receive(code, code)
        tell(activity="trying the installation")
        trial = _TRIAL.format("zmq" if request["reuse"] else "zmq, mlx_lm")
        _run("trial", [environment / "bin/python", "-I", "-c", trial, code, request["build"]], environment)
        _replace(environment / "stands-for", "".join(f"{name}\n" for name in request["stands_for"]))
        _replace(pointer, f"{os.path.relpath(code, pointer.parent)}\n")
    finally:
        _sweep(environment, "code-*", {previous, in_use()})


def _site(environment: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


def _switch(link: Path, environment: Path) -> None:
    if link.exists() and not link.is_symlink():  # somebody made it by hand
        link.rename(link.with_name(f"env.before-{int(time.time())}"))
    draft = environment / "link"
    draft.symlink_to(environment.name)
    draft.replace(link)


def _replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".new")
    draft.write_text(text)
    draft.replace(path)


def _sweep(folder: Path, pattern: str, keep: set[Path]) -> None:
    for path in folder.glob(pattern):
        if path.resolve() not in keep:
            shutil.rmtree(path, ignore_errors=True)


def _receive(folder: Path, boundary: Path) -> None:
    while header := _read_json():
        path = Path(os.path.normpath(folder / header["name"]))
        if not path.is_relative_to(boundary):
            raise SetupError("files", f"{header['name']} lies outside the environment")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(_read_blocks())
        if header["executable"]:
            path.chmod(0o755)


def _read_blocks() -> Iterator[bytes]:
    while length := int.from_bytes(_read(4)):
        yield zlib.decompress(_read(length))


def _read_json() -> Any:
    return json.loads(b"".join(_read_blocks()))


def _read(length: int) -> bytes:
    signal.alarm(_SILENT_SECONDS)
    data = sys.stdin.buffer.read(length)
    signal.alarm(0)
    if len(data) < length:
        raise EOFError
    return data


def _run(kind: str, command: list[str | Path], folder: Path) -> None:
    """Ends `command` if the connection closes: that is seen when a report cannot be written."""
    with tempfile.TemporaryDirectory(prefix="env-scratch-", dir=folder) as scratch:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TMPDIR": scratch, "PIP_USER": "0"},
            start_new_session=True,
        )
        assert process.stdout
        said = b""
        try:
            while True:
                if select.select([process.stdout], [], [], 0.2)[0]:
                    if not (data := os.read(process.stdout.fileno(), 2**16)):
                        break
                    said = (said + data)[-20_000:]
                last = said.decode(errors="replace").strip().rpartition("\n")[2].strip()
                tell(activity=f"pip: {last[:100]}" if kind == "pip" and last else "")
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            process.wait()
    if process.returncode:
        raise SetupError(kind, said.decode(errors="replace").strip() or f"status {process.returncode}")


def _give_up(*_: object) -> NoReturn:
    raise EOFError


def main() -> None:
    for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _give_up)
    try:
        install((Path.home() / sys.argv[1]).parent)
    except (EOFError, BrokenPipeError):
        sys.exit(1)
    except SetupError as error:
        tell(failure=error.args)
    except OSError as error:
        tell(failure=("disk" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "files", str(error)))


if __name__ == "__main__":
    main()
