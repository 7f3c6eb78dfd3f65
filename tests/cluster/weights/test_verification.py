"""What a host does about files that are damaged or outdated."""

import asyncio
import contextlib
import hashlib
import os
import shutil
from pathlib import Path

import pytest

import exo_jupyter as exo
from exo_jupyter.agent import checksums
from exo_jupyter.agent.model_store import ModelStore
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.model_log import LoadProgress, ModelLog
from exo_jupyter.cluster.weights.local_folder import folder_manifest
from exo_jupyter.cluster.weights.verify import verify_copies
from exo_jupyter.config.load_options import load_options
from exo_jupyter.conformance import checkpoints
from exo_jupyter.protocol.files import File, Manifest
from tests.support.damage import damage

WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def elsewhere(folder):
    """The folder's manifest, under a path at which this host has nothing."""
    manifest = folder_manifest(load_options({"source": folder}))
    return Manifest(f"{folder}-elsewhere", None, f"{folder}-elsewhere", manifest.files)


def copied(folder):
    store = ModelStore(manifest := elsewhere(folder), remote=True)
    for file in manifest.files:
        store.write(file, 0, data := (folder / file.name).read_bytes())
        store.commit(file, hashlib.sha256(data).hexdigest())
    return store, next(file for file in manifest.files if file.is_weights)


def test_a_copy_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    folder, read = checkpoints.write_random(tmp_path / "model", layers=1), []
    (store, file), right = copied(folder), checksums.read_sha256(folder / WEIGHTS)
    original = checksums.read_sha256
    monkeypatch.setattr(checksums, "read_sha256", lambda path: read.append(path) or original(path))
    assert (store.verify(file, right), read, store.stock().held) == (right, [], {})
    damage(Path(store.stock().folder, WEIGHTS))
    assert store.verify(file, right) != right
    assert store.stock().held == {WEIGHTS: 0}


def test_a_hosts_own_folder_that_differs_is_named_and_left_alone(tmp_path):
    folder = checkpoints.write_random(tmp_path / "model", layers=1)
    manifest, right = folder_manifest(load_options({"source": folder})), checksums.sha256(folder / WEIGHTS)
    (file,) = (file for file in manifest.files if file.is_weights)
    damage(folder / WEIGHTS)
    with pytest.raises(exo.LoadError, match=r"model\.safetensors differs from the Jupyter machine's"):
        ModelStore(manifest, remote=True).verify(file, right)
    assert (folder / WEIGHTS).exists()


def test_taking_stock_for_a_plan_deletes_nothing_and_for_a_load_prunes(tmp_path):
    folder = checkpoints.write_random(tmp_path / "model", layers=1)
    copy = Path(copied(folder)[0].stock().folder, WEIGHTS)
    os.utime(checkpoints.write_random(folder, layers=2) / WEIGHTS, (1e9, 1e9))
    assert WEIGHTS in ModelStore(elsewhere(folder), remote=True).stock().held
    assert copy.exists()
    ModelStore(elsewhere(folder), remote=True).stock(prune=True)
    assert not copy.exists()


def test_a_launch_discards_a_damaged_blob_but_not_a_file_that_someone_saved_there(tmp_path):
    data = b"weights" * 100
    file, repository = File(WEIGHTS, len(data), hashlib.sha256(data).hexdigest()), tmp_path / "models--a--b"
    blob, link = repository / "blobs" / file.sha256, repository / "snapshots" / ("a" * 40) / WEIGHTS
    manifest = Manifest("a/b", link.parent.name, str(link.parent), (file,))
    blob.parent.mkdir(parents=True)
    blob.write_bytes(data)

    async def launches():
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((pool := AgentPool({"HF_HUB_CACHE": str(tmp_path)})).close)
            await pool.gather([])

            async def launch():
                await verify_copies(pool, manifest, {"localhost": {WEIGHTS}}, LoadProgress(ModelLog()))

            await launch()
            assert link.read_bytes() == data
            damage(blob)
            shutil.copy(blob, tmp_path / "other")
            await launch()
            assert (blob.exists(), link.is_symlink()) == (False, False)
            shutil.copy(tmp_path / "other", link)
            with pytest.raises(exo.LoadError, match="is not the file that the Hub has"):
                await launch()
            assert link.exists()

    asyncio.run(launches())
