"""The digests by which a saved cache knows its model's weights."""

import os
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from exo_jupyter import LoadError
from exo_jupyter.conformance import checkpoints
from exo_jupyter.engines.checkpoint import identity, weight_digests
from exo_jupyter.engines.checkpoint.folder import Checkpoint


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_digests, "own_cache", lambda: tmp_path / "cache")
    monkeypatch.setattr(weight_digests, "_CHUNK", 1000)


def digests(checkpoint, layers=range(4), report=lambda *_: None):
    return weight_digests.layer_digests(checkpoint, layers, layers.stop == 4, report)


def written(folder, change=lambda weights: weights, **options):
    config, weights = checkpoints.llama()
    return Checkpoint(checkpoints.write(folder, config, change(weights), **options))


def test_they_depend_on_neither_the_split_nor_the_files(tmp_path):
    whole = written(tmp_path / "whole")
    sharded = written(tmp_path / "sharded", file_of=lambda name: len(name) % 3)
    assert digests(whole) == digests(sharded, range(1)) + digests(sharded, range(1, 4))
    assert len(set(digests(whole))) == 4


def test_they_do_not_depend_on_a_type_that_holds_the_same_values(tmp_path):
    def stored(dtype):
        def convert(weights):
            return {name: each.astype(np.float16).astype(dtype) for name, each in weights.items()}

        return digests(written(tmp_path / dtype, convert))

    assert stored("float16") == stored("float32") != digests(written(tmp_path / "unrounded"))


@pytest.mark.parametrize(
    ("name", "layer"),
    [("model.embed_tokens", 0), ("model.layers.2.mlp.up_proj", 2), ("model.norm", 3), ("lm_head", 3)],
)
def test_the_last_bit_of_one_weight_changes_its_layers(tmp_path, name, layer):
    def flip(weights):
        flat = weights[f"{name}.weight"].reshape(-1).view(np.uint32)
        flat[len(flat) // 5] ^= 1
        return weights

    pairs = zip(digests(written(tmp_path / "base")), digests(written(tmp_path / "tuned", flip)), strict=True)
    assert [index for index, (old, new) in enumerate(pairs) if old != new] == [layer]


def test_two_matrices_that_trade_places_change_them(tmp_path):
    def swap(weights):
        keys, values = (f"model.layers.1.self_attn.{each}_proj.weight" for each in "kv")
        return weights | {keys: weights[values], values: weights[keys]}

    assert digests(written(tmp_path / "base")) != digests(written(tmp_path / "swapped", swap))


def test_they_are_kept_until_a_file_changes_even_if_its_time_is_set_back(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_digests, "_LEAST_KEPT_BYTES", 0)
    folder, file = tmp_path / "model", tmp_path / "model" / "model.safetensors"
    first = digests(written(folder))
    assert not (tmp_path / "cache").exists()  # a second write might yet get the same time
    monkeypatch.setattr(weight_digests, "_CLOCK_NS", -(10**9))
    digests(Checkpoint(folder))
    with monkeypatch.context() as patch:
        patch.delattr(weight_digests, "_tensor_digest")
        assert digests(Checkpoint(folder)) == first
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests(Checkpoint(folder)) != first


def test_a_file_that_is_rewritten_during_the_load_fails_it(tmp_path):
    checkpoint = written(tmp_path)
    save_file({"other": np.zeros(3)}, tmp_path / "model.safetensors")
    with pytest.raises(LoadError, match="changed while it was being loaded"):
        digests(checkpoint)


@pytest.mark.parametrize(
    ("settings", "is_right"),
    [
        ({}, True),
        ({"hidden_act": "relu"}, False),
        ({"model_type": "gemma"}, False),
        ({"tie_word_embeddings": True}, False),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, False),
    ],
)
def test_version_1_is_trusted_only_for_what_no_correction_has_touched(tmp_path, settings, is_right):
    checkpoint = Checkpoint(checkpoints.write_random(tmp_path, **settings))
    assert identity.outline(checkpoint, ()).right_in_v1 == is_right


def test_progress_is_reported_within_a_tensor(tmp_path, monkeypatch):
    told = []

    def slow(info, note_done):
        note_done(info, 1)
        while not told:
            time.sleep(0.001)
        return ""

    monkeypatch.setattr(weight_digests, "_tensor_digest", slow)
    monkeypatch.setattr(weight_digests, "_REPORT_SECONDS", 0.01)
    digests(written(tmp_path), report=lambda activity, done, total: told.append((done, total)))
    assert 0 < told[0][0] < told[0][1]
