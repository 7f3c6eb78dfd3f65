import subprocess
import sys

import pytest

from exo_jupyter.protocol.atomic_write import replacing, write_whole

KILLED = """
import os, pathlib, sys
from exo_jupyter.protocol.atomic_write import replacing
with replacing(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), 9)
"""


def test_the_next_save_clears_the_draft_of_a_killed_writer_and_no_other(tmp_path):
    (tmp_path / ".exo-notes").touch()
    with replacing(tmp_path / "slow") as slow:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path / "killed"])
        assert len(list(tmp_path.iterdir())) == 3
        write_whole(tmp_path / "next", b"")
        slow.write(b"whole")
    assert {each.name for each in tmp_path.iterdir()} == {".exo-notes", "slow", "next"}
    assert (tmp_path / "slow").read_bytes() == b"whole"


def test_a_read_only_file_is_not_replaced(tmp_path):
    write_whole(path := tmp_path / "kept", b"old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        write_whole(path, b"new")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])
