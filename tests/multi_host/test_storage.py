"""Models on the disks of real hosts."""

import contextlib
import shutil

import pytest

import exo_jupyter as exo
from exo_jupyter.commands.cli import main
from tests.multi_host.test_transfer import PAIR, weights_on, write
from tests.support.hub import REPOSITORY, Hub

HOSTS = PAIR["hosts"]


@pytest.fixture
def hub(lab, tmp_path, monkeypatch):
    for machine in lab.machines:
        for folder in ("huggingface/hub/models--lab--tiny", "exo-jupyter/folders", "exo-jupyter/outlines"):
            shutil.rmtree(machine.home / ".cache" / folder, ignore_errors=True)
    with lab.desk.entered():
        hub = Hub(write(tmp_path / "source"))
    with contextlib.closing(hub):
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "desk-cache"))  # the desk has the real one
        yield hub


@pytest.mark.exhaustive
def test_shards_are_listed_kept_while_any_manager_uses_them_and_then_freed(lab, hub, tmp_path, monkeypatch):
    with lab.manager(), exo.load(REPOSITORY, **PAIR), lab.manager(), monkeypatch.context() as other:
        other.setenv("HF_HUB_CACHE", str(tmp_path / "other-cache"))  # so that only the hosts can know
        listed = [each for each in exo.storage(hosts=HOSTS) if each.name == REPOSITORY]
        assert [(each.host, each.contents, each.in_use) for each in listed] == [
            ("me@studio", "partial", True),
            ("attic", "partial", True),
        ]
        with pytest.raises(exo.ExoError, match="is in use"):
            exo.remove_stored(REPOSITORY, hosts="attic")
    with lab.manager():
        assert main(["storage", "remove", REPOSITORY, "--hosts", "nobody@studio,attic"]) == 1
    assert (weights_on(lab.studio), weights_on(lab.attic)) == ([1, 2], [])


@pytest.mark.exhaustive
def test_a_model_is_downloaded_while_its_hosts_together_have_all_of_it(lab, hub, tmp_path, monkeypatch):
    def is_downloaded(hosts):
        return next(card.downloaded for card in exo.catalog(hosts=hosts) if card.id == REPOSITORY)

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "exo-jupyter/cards").mkdir(parents=True)
    (tmp_path / "exo-jupyter/cards/mine.toml").write_text(f'version = 1\nid = "{REPOSITORY}"')
    with lab.manager():
        exo.load(REPOSITORY, **PAIR).unload()
        assert (is_downloaded(HOSTS), is_downloaded("attic")) == (True, False)
        assert len(exo.remove_stored("mine", hosts=f"localhost,{HOSTS}")) == 3
        assert not is_downloaded(HOSTS)
        exo.load(REPOSITORY, **PAIR).unload()  # what we remember of it misleads no later load


def test_a_folders_copies_go_and_the_folder_stays(lab, hub, tmp_path):
    folder = tmp_path / "source"
    size = sum(path.stat().st_size for path in folder.iterdir())
    with lab.manager():
        with exo.load(folder, hosts="attic"), pytest.raises(exo.ExoError, match="is in use"):
            exo.remove_stored(folder, hosts="attic")
        removed = exo.remove_stored(folder, hosts="localhost,attic")
    assert [(each.host, each.kind, each.bytes) for each in removed] == [("attic", "copy", size)]
    assert weights_on(lab.attic, ".cache/exo-jupyter/folders") == []
    assert sum(path.stat().st_size for path in folder.iterdir()) == size
