"""Which files of a folder or of the Hugging Face cache are the model, and what is said of other formats."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from safetensors.numpy import save_file

import exo_jupyter as exo
from exo_jupyter.agent.model_store import ModelStore
from exo_jupyter.cluster.weights.fetch import fetch
from exo_jupyter.cluster.weights.local_folder import altered_files, changed_files, folder_manifest
from exo_jupyter.cluster.weights.transfer_plan import plan_transfers
from exo_jupyter.config.load_options import load_options
from exo_jupyter.config.model_files import names_in, select
from exo_jupyter.conformance import checkpoints
from exo_jupyter.engines.checkpoint.weight_files import WeightFiles

pytestmark = pytest.mark.ranks_in_threads

INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
TEMPLATE = "additional_chat_templates/tool_use.jinja"


def index_of(files):
    return {"weight_map": {f"in {file}": file for file in files}}


def write(folder, files):
    """`files` maps names to JSON objects or text. A weight file holds one tensor that is named after it."""
    for name, content in ({"config.json": {}} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None and name.endswith(".safetensors"):
            save_file({f"in {name}": np.ones(1, np.float32)}, folder / name)
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def present(*names):
    return dict.fromkeys(names)


def manifest_of(source, **options):
    given = load_options({"source": source} | options)
    return folder_manifest(given) if given.is_folder else fetch(given)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (present("model.safetensors", "model_old.safetensors"), ["model.safetensors"]),
        (present("model.safetensors", *SHARDS) | {INDEX: index_of(SHARDS)}, ["model.safetensors"]),
        (present(*SHARDS, "model_old.safetensors") | {INDEX: index_of(SHARDS)}, SHARDS),
        (present("a.safetensors", "b.safetensors") | {INDEX: index_of(["a.safetensors"])}, ["a.safetensors"]),
        (
            present("model.safetensors", "ema.safetensors")
            | {"config.json": {"transformers_weights": "ema.safetensors"}},
            ["ema.safetensors"],
        ),
        (
            present("model.safetensors", *SHARDS)
            | {"config.json": {"transformers_weights": f"ema.{INDEX}"}, f"ema.{INDEX}": index_of(SHARDS)},
            SHARDS,
        ),
        (present(*SHARDS, "model_old.safetensors") | {INDEX: index_of(["gone.safetensors"])}, SHARDS),
        (present("model.safetensors") | {INDEX: index_of(SHARDS)}, ["model.safetensors"]),
        (present("weights.00.safetensors"), ["weights.00.safetensors"]),
        (present("model.fp16.safetensors"), ["model.fp16.safetensors"]),
        (present("model.safetensors", "adapter_config.json"), ["model.safetensors"]),
    ],
    ids=[
        *("a backup", "shards of an earlier save", "a backup beside shards", "an index of any names"),
        *("transformers_weights", "its index", "converted shards", "a converted file", "early mlx-lm"),
        *("a variant alone", "a merged adapter's config"),
    ],
)
def test_only_the_chosen_weights_are_sent_and_a_host_reads_the_same(files, chosen, tmp_path):
    folder = write(tmp_path / "here", files)
    manifest = manifest_of(folder)
    assert [file.name for file in manifest.files if file.is_weights] == chosen
    (tmp_path / "there").mkdir()
    for file in manifest.files:
        shutil.copy(folder / file.name, tmp_path / "there")
    for place in (folder, tmp_path / "there"):
        assert list(WeightFiles(place).tensors) == [f"in {name}" for name in chosen]


def test_a_backup_does_not_stand_in_for_missing_shards(tmp_path):
    weights = WeightFiles(write(tmp_path, present("model_old.safetensors") | {INDEX: index_of(SHARDS)}))
    assert (weights.tensors, [file.name for file in weights.damaged]) == ({}, SHARDS)


def test_a_tensor_in_two_files_is_refused_by_name(tmp_path):
    write(tmp_path, present(SHARDS[0]))
    shutil.copy(tmp_path / SHARDS[0], tmp_path / "model-00001-of-00003.safetensors")
    with pytest.raises(exo.LoadError, match=r"tensor in model-00001.* is in both .*00002.* and .*00003"):
        WeightFiles(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (present("pytorch_model.bin", "model_old.safetensors"), r"PyTorch pickle \(pytorch_model\.bin\)"),
        (present("tiny.Q4_K_M.gguf"), r"tiny\.Q4_K_M\.gguf .* GGUF"),
        (present("consolidated.safetensors"), r"no model\.safetensors .*only consolidated\.safetensors"),
        (
            present("model.safetensors", "adapter_config.json", "adapter_model.bin"),
            r"(?s)adapter only as a PyTorch pickle.*weights_only=True",
        ),
        (
            {"model.safetensors": "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"},
            r"(?s)model\.safetensors is a Git LFS pointer.*git lfs pull",
        ),
        ({INDEX: index_of(["../model.safetensors"])}, r"names '\.\./model\.safetensors' as weights"),
        ({INDEX: {"weight_map": []}}, "weight_map .* is no JSON object"),
        (
            present("model.safetensors") | {"config.json": {"transformers_weights": "ema.safetensors"}},
            r"names ema\.safetensors as its transformers_weights, and there is no such file",
        ),
    ],
)
def test_what_is_no_checkpoint_is_named_with_a_remedy(files, message, tmp_path):
    with pytest.raises(exo.LoadError, match=message):
        manifest_of(write(tmp_path, files))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("https://huggingface.co/lab/tiny?library=mlx", r"Hub id: 'lab/tiny'\.$"),
        ("hf.co/lab/tiny/blob/v2/config.json", r"Hub id: 'lab/tiny', with revision='v2'\.$"),
        ("https://huggingface.co/gpt2/tree/main", r"Hub id: 'gpt2'\.$"),
        ("runs/tiny.gguf", "GGUF"),
        ("runs/lora", "adapter only as a PyTorch pickle"),
    ],
)
def test_a_source_of_another_kind_is_named(source, message, tmp_path, monkeypatch):
    write(tmp_path / "runs", present("tiny.gguf", "lora/adapter_config.json", "lora/adapter_model.bin"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(exo.LoadError, match=message):
        manifest_of(source)


def test_no_name_in_a_repository_leads_out_of_the_models_folder():
    strays = [f"../{TEMPLATE}", f"/{TEMPLATE}", "additional_chat_templates/../../a.jinja", "/config.json"]
    names = ["model.safetensors", TEMPLATE, "additional_chat_templates/notes.txt", *strays]
    assert select("lab/tiny", names, dict, with_code=True, with_data=True) == [TEMPLATE, "model.safetensors"]


@pytest.mark.parametrize(
    "name", ["generation_config.json", "chat_template.jinja", TEMPLATE, "tokenizer.json"]
)
def test_adding_editing_or_removing_a_file_changes_the_model(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    without = manifest_of(write(tmp_path, present("model.safetensors")))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("0.6")
    os.utime(tmp_path / name, (1e9, 1e9))
    assert changed_files(without) == {name}
    stock = ModelStore(without, remote=False).stock()  # a relaunch runs the same model
    assert plan_transfers(without, {}, {"localhost": stock}) == []
    assert names_in(Path(stock.folder)) == {"config.json", "model.safetensors"}
    before = manifest_of(tmp_path)
    (tmp_path / name).write_text("0.7")
    assert changed_files(before) == {name}
    with pytest.raises(exo.LoadError, match="has changed"):
        plan_transfers(before, {}, {"localhost": ModelStore(before, remote=False).stock()})
    (tmp_path / name).unlink()
    assert changed_files(before) == {name}


def test_weights_that_are_overwritten_within_a_second_have_changed_but_a_copy_may_lose_the_fraction(tmp_path):
    weights = write(tmp_path, present("model.safetensors")) / "model.safetensors"
    os.utime(weights, (1e9, 1e9 + 0.25))
    manifest = manifest_of(tmp_path)
    assert not changed_files(manifest)
    for written in (1e9 + 0.5, 1e9):
        os.utime(weights, (1e9, written))
        assert changed_files(manifest) == {file.name for file in altered_files(manifest)} == {weights.name}
    assert ModelStore(manifest, remote=False).stock().held == {weights.name: 0}
    assert ModelStore(manifest, remote=True).stock().folder == str(tmp_path)


def test_results_that_are_written_beside_trusted_code_do_not_change_the_model(tmp_path):
    folder = write(tmp_path, present("model.safetensors", "code.py", "results.json"))
    manifest = manifest_of(folder, trust_remote_code=True)
    (folder / "results.json").write_text("[1, 2, 3]")
    assert not changed_files(manifest)
    (folder / "code.py").write_text("changed")
    assert changed_files(manifest) == {"code.py"}


def test_an_edited_template_is_used_after_replacing_a_model_in_a_folder_with_wide_spaces(tmp_path):
    folder = checkpoints.write_random(tmp_path / "10.00\u202fPM" / "実験\u3000一\u200c", layers=1)
    question = [{"role": "user", "content": "Hi"}]
    exo.load(folder)
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(320))}))
    with pytest.raises(exo.LoadError, match="files that have changed since"):
        exo.load(folder)
    with exo.load(folder, replace=True):
        reply = exo.get(folder.name).generate(question, max_tokens=5)
    assert (reply.usage.prompt_tokens, reply.finish_reason) == (len("Q: Hi"), "stop")


def test_a_hosts_own_folder_is_not_used_if_it_has_further_files_of_a_model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = write(tmp_path / "model", present(*SHARDS))
    manifest = manifest_of(folder)
    assert ModelStore(manifest, remote=True).stock().folder == str(folder)
    save_file({}, folder / "model.safetensors")
    assert ModelStore(manifest, remote=True).stock().folder.startswith(str(tmp_path / "cache"))


def test_a_file_that_xet_fetched_passes_its_checksum_on_another_host(tmp_path, monkeypatch):
    repository, data = tmp_path / "here" / "models--lab--tiny", b"weights" * 100
    snapshot = write(repository / "snapshots" / ("a" * 40), present("tokenizer.json"))
    blob = repository / "blobs" / hashlib.sha256(data).hexdigest()
    blob.parent.mkdir()
    blob.write_bytes(data)
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")
    assert publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="e" * 64, cache_dir=tmp_path / "here", expected_size=len(data)
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "here"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    manifest = manifest_of("lab/tiny", revision="a" * 40)
    (file,) = (file for file in manifest.files if file.is_weights)
    sent = ModelStore(manifest, remote=False).read(file, 0, file.size)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "there"))
    store = ModelStore(manifest, remote=True)
    store.write(file, 0, sent)
    assert store.commit(file, file.sha256) == file.sha256 == blob.name
    assert file.name not in store.stock().held
