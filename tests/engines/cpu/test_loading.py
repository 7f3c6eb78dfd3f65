import numpy as np
import pytest

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import LoadError
from tests.engines.cpu import driver, tiny
from tests.engines.cpu.tiny import decline_reason

LATE = "model.layers.3.mlp.up_proj.weight"


def assert_only_the_last_shard_fails(folder, message):
    assert decline_reason(Checkpoint(folder), "auto") is None
    driver.load(folder, range(1))
    reports = []
    with pytest.raises(LoadError, match=message):
        driver.load(folder, range(1, 4), report=lambda *report: reports.append(report))
    assert reports == []


def test_a_missing_tensor_fails_its_own_shard_before_any_reading(tmp_path):
    config, tensors = tiny.model("llama")
    del tensors[LATE]
    assert_only_the_last_shard_fails(tiny.write(tmp_path, config, tensors), f"lacks the tensor {LATE}")


def test_a_wrong_shape_fails_its_own_shard_before_any_reading(tmp_path):
    config, tensors = tiny.model("llama")
    tensors[LATE] = "BF16", np.zeros((60, 83), np.uint16)
    assert_only_the_last_shard_fails(tiny.write(tmp_path, config, tensors), r"\[60, 83\].*\[83, 60\]")


def test_a_truncated_file_fails_its_own_shard_before_any_reading(tmp_path):
    file = tiny.write(tmp_path, *tiny.model("llama"), n_files=2) / "model-1.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    assert_only_the_last_shard_fails(tmp_path, "model-1.safetensors is truncated")


def test_a_file_that_shrinks_during_the_load_is_an_error(tmp_path):
    file = tiny.write(tmp_path, *tiny.model("llama")) / "model.safetensors"
    half = file.read_bytes()[: file.stat().st_size // 2]
    with pytest.raises(LoadError, match="ends inside"):
        driver.load(tmp_path, report=lambda *_: file.write_bytes(half))


def test_a_declined_model_is_a_load_error(tmp_path):
    with pytest.raises(LoadError, match="computes in float32"):
        driver.load(tiny.write(tmp_path, *tiny.model("llama")), dtype="float16")


@pytest.mark.parametrize(
    ("layers", "parts"),
    [
        (range(4), ("model.",)),
        (range(1), ("model.embed", "model.layers.0.")),
        (range(1, 3), ("model.layers.1.", "model.layers.2.")),
        (range(3, 4), ("model.embed", "model.layers.3.", "model.norm")),
    ],
)
def test_a_shard_reads_its_own_tensors_once_and_keeps_them_narrow(tmp_path, layers, parts):
    config, tensors = tiny.model("whole-vectors")
    del tensors["lm_head.weight"]
    tiny.write(tmp_path, {**config, "tie_word_embeddings": True}, tensors)
    reports = []
    engine = driver.load(tmp_path, layers, report=lambda *report: reports.append(report))
    owned = sum(array.nbytes for name, (_, array) in tensors.items() if name.startswith(parts))
    assert reports[-1] == ("reading weights", owned, owned)
    assert owned <= engine.weight_bytes < 1.02 * owned


def test_a_matrix_larger_than_one_read_arrives_whole(tmp_path):
    config, tensors = tiny.model("llama")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = "BF16", np.tile(tensors[name][1], (201, 1))
    engine = driver.load(tiny.write(tmp_path, {**config, "vocab_size": 37 * 201}, tensors), threads=2)
    logits = driver.logits([engine], [token + 37 * 200 for token in tiny.TOKENS], starts=[149])
    assert np.abs(logits[tiny.ROWS] - np.tile(driver.REFERENCE["llama"], 201)).max() < driver.TOLERANCE
