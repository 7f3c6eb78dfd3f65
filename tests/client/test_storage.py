"""Listing and freeing models, in caches of the tests' own."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants, scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

import exo_jupyter as exo
from exo_jupyter.agent import leases, storage
from exo_jupyter.client import loading
from exo_jupyter.commands.cli import main
from exo_jupyter.config.load_options import load_options
from exo_jupyter.protocol.files import own_cache
from exo_jupyter.protocol.storage import own_name
from tests.support.loras import write_peft

pytestmark = pytest.mark.ranks_in_threads

COMMIT = "c" * 40
SMALL = {"config.json": b"{}", "tokenizer.json": b"{ }"}
WHOLE = SMALL | {"model.safetensors": bytes(50_000)}
INDEX = json.dumps({"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}})
HALF = SMALL | {"model.safetensors.index.json": INDEX.encode(), "model-1-of-2.safetensors": bytes(9_000)}
ABSENT = exo.Host("attic", ssh_options=["-F", "none", "-o", "ProxyCommand=false"])  # contacts nothing


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The Hugging Face cache, for this process and for its agents. Only the compiled kernels are shared."""
    (kernels := own_cache() / "kernels").mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    own_cache().mkdir(parents=True)
    (own_cache() / "kernels").symlink_to(kernels)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "hub"


def download(source, files):
    """Lay out a repository as huggingface_hub does, and return its snapshot."""
    if isinstance(files, Path):
        files = {path.name: path.read_bytes() for path in files.iterdir()}
    repository = Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}")
    for folder in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    for name, data in files.items():
        (repository / "blobs" / (blob := hashlib.sha256(data).hexdigest())).write_bytes(data)
        (repository / "snapshots" / COMMIT / name).symlink_to(f"../../blobs/{blob}")
    return repository / "snapshots" / COMMIT


def write(folder, files):
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def sizes_by_the_hubs_client():
    return {each.repo_id: each.size_on_disk for each in scan_cache_dir(constants.HF_HUB_CACHE).repos}


def in_use():
    return {each.name for each in storage.list_stored().models if each.in_use}


def test_models_are_listed_with_their_sizes_and_an_absent_host_is_named(cache):
    download("lab/whole", WHOLE)
    download("lab/half", HALF)
    download("lab/planned", SMALL)
    download("pickled", SMALL | {"pytorch_model.bin": bytes(700)})
    write(own_cache() / "folders" / "<b>mine-0123456789ab", WHOLE | {"model.safetensors": bytes(95)})
    sizes = {name: size + len(COMMIT) for name, size in sizes_by_the_hubs_client().items()}  # refs/main
    write(cache / "datasets--lab--texts", SMALL)
    listed = exo.storage(hosts=["localhost", ABSENT])
    assert [(each.name, each.bytes, each.contents, each.kind) for each in listed] == [
        ("lab/whole", sizes["lab/whole"], "whole", "hub"),
        ("lab/half", sizes["lab/half"], "partial", "hub"),
        ("pickled", sizes["pickled"], "other", "hub"),
        ("<b>mine-0123456789ab", 100, "whole", "copy"),
        ("lab/planned", sizes["lab/planned"], "partial", "hub"),
    ]
    assert repr(listed[0]) == "<StoredModel 'lab/whole' on localhost: 50 kB>"
    assert all("attic is left out" in each for each in (*listed.problems, str(listed), listed._repr_html_()))
    assert all("&lt;b&gt;mine" in each._repr_html_() for each in (listed, listed[3]))


def test_only_the_named_model_goes_though_another_has_its_commit(capsys):
    for source in ("gpt2", "openai-community/gpt2", "openai-community/gpt2-large"):
        download(source, WHOLE)
    assert main(["storage", "remove", "openai-community/gpt2"]) == 0
    assert capsys.readouterr().out.startswith("Removed openai-community/gpt2 · 50 kB freed")
    assert set(sizes_by_the_hubs_client()) == {"gpt2", "openai-community/gpt2-large"}


def test_a_short_name_is_removed_where_that_can_be_done():
    download("HuggingFaceTB/SmolLM2-135M-Instruct", HALF)
    with pytest.raises(exo.ExoError, match="Did you mean HuggingFaceTB/SmolLM2-135M-Instruct"):
        exo.remove_stored("SmolLM2")
    removed = exo.remove_stored("smollm2-135m", hosts=[ABSENT, "localhost"])
    assert ([each.host for each in removed], len(removed.problems)) == (["localhost"], 1)
    assert sizes_by_the_hubs_client() == {}


def test_a_folders_path_removes_its_copy_and_never_the_folder(tmp_path, monkeypatch):
    folder = write(tmp_path / "gpt2", WHOLE)
    copy = write(own_cache() / "folders" / own_name(str(folder)), WHOLE)
    download("openai-community/gpt2", WHOLE)  # whose short name is the folder's
    monkeypatch.chdir(tmp_path)
    assert [each.path for each in exo.remove_stored("gpt2")] == [str(copy)]
    with pytest.raises(exo.ExoError, match="A folder of your own is never removed"):
        exo.remove_stored(folder)
    assert (copy.exists(), len(list(folder.iterdir())), len(sizes_by_the_hubs_client())) == (False, 3, 1)


def test_no_name_or_link_leads_out_of_the_caches(tmp_path, cache):
    mine = write(tmp_path / "mine", WHOLE)
    snapshot = download("lab/tiny", SMALL)
    (snapshot / "model.safetensors").symlink_to(mine / "model.safetensors")
    (snapshot / "extra").symlink_to(mine)
    (cache / "models--lab--moved").symlink_to(mine)
    write(own_cache() / "folders" / "notes", SMALL)
    (own_cache() / "folders" / "mine-0123456789ab").symlink_to(mine)
    for name in ("", "..", "../mine", str(mine), "lab", "lab/*", "lab--tiny", "lab/tiny/..", "notes"):
        assert storage.remove_stored(name).models == ()
    for name in ("lab/moved", "mine-0123456789ab"):
        with pytest.raises(exo.ExoError, match="is a link to"):
            storage.remove_stored(name)
    assert [each.bytes for each in storage.remove_stored("lab/tiny").models] == [5 + len(COMMIT)]
    assert {path.name: path.read_bytes() for path in mine.iterdir()} == WHOLE


def test_a_model_stays_if_someone_has_saved_weights_into_its_cache():
    write(download("lab/tiny", WHOLE) / "tuned", WHOLE)
    with pytest.raises(exo.ExoError, match=r"was not removed.\n.*tuned/model.safetensors was saved there"):
        exo.remove_stored("lab/tiny")


@pytest.mark.parametrize("place", ["final/model.safetensors", "snapshots/*/adapters.npz"])
def test_a_model_stays_whatever_was_saved_there(cache, place):
    if "*" in place:
        place = place.replace("*", download("lab/tiny", WHOLE).name)
    file = cache / "models--lab--tiny" / place
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"a week of training")
    with pytest.raises(exo.ExoError, match=f"{file.name} was saved there"):
        exo.remove_stored("lab/tiny")
    assert file.exists()


def test_the_settings_that_a_host_was_sent_are_nobodys_work():
    snapshot = download("lab/tiny", WHOLE)
    (snapshot / "generation_config.json").write_text("{}")  # the Hub gives no digest to name a blob by
    exo.remove_stored("lab/tiny")
    assert not snapshot.exists()


def test_a_blob_that_two_models_share_is_freed_with_the_second(cache):
    for source in ("lab/one", "lab/two"):
        blob = (download(source, WHOLE) / "model.safetensors").resolve()
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="e" * 64, cache_dir=cache, expected_size=50_000
        )
    first, second = (storage.remove_stored(name).models[0].bytes for name in ("lab/one", "lab/two"))
    assert second - first == 50_000


@pytest.mark.slow
def test_what_a_loaded_model_uses_stays_until_it_is_unloaded(tiny_folder, tmp_path):
    """Its source is an adapter that names its base, and its draft is a folder of links into the cache."""
    download("lab/base", tiny_folder)
    download("lab/spare", WHOLE)
    download("lab/tuned", write_peft(tmp_path / "tuned", tiny_folder, 1, base_model_name_or_path="lab/base"))
    other = download("lab/other", write_peft(tmp_path / "other", tiny_folder, 2))
    (draft := tmp_path / "draft").mkdir()
    for path in download("lab/draft", tiny_folder).iterdir():
        (draft / path.name).symlink_to(path)
    with exo.load("lab/tuned", draft=draft, adapters={"other": other}):
        assert in_use() == {"lab/base", "lab/tuned", "lab/other", "lab/draft"}
        with pytest.raises(exo.ExoError, match="lab/base is in use") as raised:
            exo.remove_stored("lab/base")
        assert raised.value.code == "model_in_use"
        with pytest.raises(exo.ExoError, match="a model has begun to use it"):  # as if after that check
            storage.remove_stored("lab/base")
    assert in_use() == set()


def test_a_load_waits_for_a_removal_and_holds_its_files_from_before_it_looks(tiny_folder):
    repository, seen = download("lab/tiny", tiny_folder).parents[1], []

    def watch(info):
        activities = " ".join(stage.activity for stage in info.stages)
        if "waiting for its removal" in activities:
            seen.append("waiting")
            removal.close()
        elif "looking for its files" in activities:
            seen.append(in_use())
            raise KeyboardInterrupt

    with contextlib.ExitStack() as removal:
        removal.enter_context(leases.exclusively(repository))
        with pytest.raises(KeyboardInterrupt):
            loading.start(load_options({"source": "lab/tiny"}), "never", watch)
    assert (seen[0], seen[-1]) == ("waiting", {"lab/tiny"})


def test_another_process_holds_a_model_until_it_is_killed(cache):
    download("lab/tiny", WHOLE)
    code = (
        "import os; from exo_jupyter.agent.leases import *\n"
        "print(Leases(hub_cache_in(os.environ)).take('lab/tiny', wait=True), flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as user:
        assert user.stdout.readline() == b"True\n"
        assert in_use() == {"lab/tiny"}
        user.kill()
    with ThreadPoolExecutor(4) as threads:  # those who only look do not count as users
        assert not any(threads.map(leases.is_leased, [cache / "models--lab--tiny"] * 400))


def test_without_locks_a_model_loads_but_is_not_removed(cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    snapshot = download("lab/tiny", WHOLE)
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert leases.Leases(cache).take("lab/tiny", wait=False)
    with pytest.raises(exo.ExoError, match=r"cannot be locked or deleted \(No locks available\)"):
        storage.remove_stored("lab/tiny")
    assert snapshot.exists()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"XDG_CACHE_HOME": "/x", "HF_HOME": "~/hf"},
        {"XDG_CACHE_HOME": "/x"},
        {"HF_HOME": "/h", "HUGGINGFACE_HUB_CACHE": "$HOME/old"},
        {"HUGGINGFACE_HUB_CACHE": "/old", "HF_HUB_CACHE": "/new"},
    ],
)
def test_a_lease_is_taken_in_the_cache_that_the_hubs_client_would_use(settings, monkeypatch):
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, settings[name]) if name in settings else monkeypatch.delenv(name, False)
    theirs = runpy.run_path(constants.__file__)["HF_HUB_CACHE"]
    assert leases.hub_cache_in(os.environ) == Path(theirs)


def test_its_help_has_its_flags_and_the_way_to_remove(capsys):
    assert main(["storage", "--help"]) == 0
    shown = capsys.readouterr().out
    assert ("storage remove" in shown, "--hosts HOST" in shown) == (True, True)


def test_the_catalog_calls_only_a_whole_model_downloaded():
    download("HuggingFaceTB/SmolLM2-135M-Instruct", WHOLE)
    download("HuggingFaceTB/SmolLM2-360M-Instruct", HALF)
    (download("openai-community/gpt2", WHOLE) / "model.safetensors").resolve().unlink()
    catalog = exo.catalog()
    assert [card.name for card in catalog if card.downloaded] == ["smollm2-135m"]
    assert [
        line.split()[0] for line in str(catalog).splitlines() if " MB  " in line and "  yes  " in line
    ] == ["smollm2-135m"]
