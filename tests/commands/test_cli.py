import contextlib
import io
import os
import pty
import signal
import subprocess
import sys

import pytest

import exo_jupyter as exo
from exo_jupyter.commands.cli import main
from exo_jupyter.conformance import checkpoints
from tests.support.processes import alive, descendants

pytestmark = pytest.mark.ranks_in_threads

COMMAND = [sys.executable, "-m", "exo_jupyter.commands.cli", "generate"]
ENDLESS = ["Go on", "--ignore-eos", "--max-tokens", "100000"]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Already running, so that `main` finds it at once."""
    folder = tmp_path_factory.mktemp("cli") / "cli-scripted"
    checkpoints.write_scripted(folder, {"]": ["Hello", " there", "\nmore"], ":": [" raw"]})
    with exo.load(folder) as model:
        yield str(folder)
        assert model.status == "ready", "the command unloaded a model that it had not started"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["Say:"], "Hello there\nmore\n"),
        (["Say:", "--max-tokens", "1"], "Hello\n"),
        (["Say:", "--stop", r"\n"], "Hello there\n"),
        (["--raw", "Say:"], " raw\n"),
        (["-", "--raw"], " raw\n"),
        (["--raw", "--stop=---", "--", "-h:"], " raw\n"),
    ],
)
def test_the_answer_alone_is_printed(scripted, capsys, monkeypatch, words, expected):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Say:\n")))
    assert main(["generate", scripted, *words]) == 0
    assert capsys.readouterr() == (expected, "")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "generate"),
        (["--version"], exo.__version__),
        (["generate", "--help"], "--max-tokens N"),
        (["hosts", "-h"], "hosts discover"),
    ],
)
def test_help_and_version(capsys, words, expected):
    assert main(words) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["genrate"], "Did you mean generate?"),
        (["generate", "m"], "required: PROMPT"),
        (["generate", "m", "Hi", "--stop", "---"], "write --stop=---"),
        (["hosts", "ad"], "Did you mean hosts add?"),
        (["hosts", "add", "a", "--ssh-options", "'"], "expected words for ssh"),
        (["generate", "m", ""], "The prompt is empty"),
        (["generate", "m", "Hi", "--ranks", "0"], "ranks must be"),
        (["generate", "m", "Hi", "--temperature", "-1"], "temperature must be"),
    ],
)
def test_a_usage_error_is_found_before_anything_loads(capsys, words, expected):
    assert main(words) == 2
    assert expected in capsys.readouterr().err


def test_after_two_dashes_a_help_flag_is_a_prompt(scripted, capsys):
    assert main(["generate", scripted, "--raw", "--max-tokens", "1", "--", "-h"]) == 0
    assert "usage" not in capsys.readouterr().out


def test_hosts_are_saved_listed_and_removed(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert main(["hosts", "add", "localhost", "--memory", "12GB", "--slots", "2"]) == 0
    assert main(["hosts"]) == 0
    assert capsys.readouterr().out.count("localhost  –       –            12.0 GB  2") == 2
    assert main(["hosts", "remove", "localhost"]) == 0
    assert "exo-jupyter hosts add HOST" in capsys.readouterr().out


def test_a_failure_exits_with_1(scripted, capsys):
    assert main(["generate", scripted, "x" * 600]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert err.startswith("exo-jupyter: The prompt has")


def test_a_closed_pipe_ends_it_quietly(tiny_folder):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, tiny_folder, *ENDLESS], **pipes) as process:
        assert process.stdout.read(1)
        started = descendants(process.pid)
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() == 141
    assert not alive(started)


def test_a_terminal_shows_progress_and_ctrl_c_ends_it_quietly(tiny_folder):
    screen, terminal = pty.openpty()
    settings = {"env": os.environ | {"TERM": "xterm"}, "process_group": 0}
    command = [*COMMAND, tiny_folder, *ENDLESS, "--ranks", "2"]
    shown = b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, **settings) as process:
        os.close(terminal)
        while b"ready" not in shown:
            shown += os.read(screen, 4096)
        assert process.stdout.read(1)
        started = descendants(process.pid)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        with contextlib.suppress(OSError):  # Linux's way to say that the other end has closed
            while data := os.read(screen, 4096):
                shown += data
        assert process.wait() == 130
    os.close(screen)
    for words in ("› rank 1", "2–3", "cancelled]"):
        assert words in shown.decode()
    assert b"Traceback" not in shown
    assert not alive(started)
