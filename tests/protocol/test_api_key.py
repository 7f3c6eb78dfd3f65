import json
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import exo_jupyter as exo
from exo_jupyter.commands import cli

FIXTURE = Path(__file__).parents[1] / "fixtures" / "api-key-v1.json"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "exo-jupyter" / "api-key.json"


def test_it_is_made_once_and_privately_and_kept_until_it_is_rotated(path, capsys):
    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(lambda _: exo.api_key(), range(8)))
    assert [cli.main(words) for words in (["key"], ["key", "--rotate"])] == [0, 0]
    assert capsys.readouterr().out.splitlines() == [key, exo.api_key()] != [key, key]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_version_1_opens(path):
    path.parent.mkdir()
    path.write_bytes(FIXTURE.read_bytes())
    assert exo.api_key() == json.loads(FIXTURE.read_bytes())["key"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "damaged"), ('{"version": 1, "key": "exo-"}', "damaged"), ('{"version": 2}', "newer")],
)
def test_a_file_that_cannot_be_read_is_replaced_only_when_asked(path, text, cause):
    path.parent.mkdir()
    path.write_text(text)
    with pytest.raises(exo.ExoError, match=f"{cause}.*key --rotate"):
        exo.api_key()
    assert exo.api_key(rotate=True) == exo.api_key()
