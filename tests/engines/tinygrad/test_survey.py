"""What the tinygrad engine accepts. None of this needs tinygrad."""

import numpy as np
import pytest

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.tinygrad.survey import read_architecture, survey
from exo_jupyter.protocol.model_spec import Survey
from tests.engines.cpu import tiny

NORM = "model.layers.1.input_layernorm.weight"


def ask(folder, config, tensors, **options):
    request = Survey(str(folder), **options)
    return survey(Checkpoint(tiny.write(folder, config, tensors)), request)


@pytest.mark.parametrize(("variant", "scale"), [("mistral-alternating", 2), ("float32", 1)])
def test_it_states_the_size_of_float32_weights_and_caches(tmp_path, variant, scale):
    config, tensors = tiny.model(variant)
    structure, facts = ask(tmp_path, config, tensors)
    assert (structure.n_layers, structure.vocab_size, structure.cuts) == (4, 37, (1, 2, 3))
    assert facts.weight_scale == scale
    windows = [16, 0, 16, 0] if "layer_types" in config else [0] * 4
    assert [(cost.per_token, cost.window) for (cost,) in facts.caches] == [(160, each) for each in windows]


@pytest.mark.parametrize(
    ("variant", "changes", "reason"),
    [
        ("gemma2", {}, "gemma2, is not one of"),
        ("interleaved", {}, "unfamiliar setting rope_traditional"),
        ("llama", {"hidden_act": "gelu"}, "sets hidden_act to 'gelu'"),
        ("llama", {"residual_multiplier": 0.5}, "unfamiliar setting residual_multiplier"),
        ("llama", {"is_causal": False}, "sets is_causal to False"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("llama", {"model_file": "own.py"}, "its own model code"),
        ("llama", {"partial_rotary_factor": 0.4}, "whole heads"),
        ("llama", {"num_key_value_heads": 4}, "evenly"),
        ("llama", {"quantization": {"bits": 4, "group_size": 64}}, "quantised"),
        ("mistral", {"attention_bias": True}, "unfamiliar setting attention_bias"),
        ("qwen3", {"mlp_bias": True}, "unfamiliar setting mlp_bias"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 4}, "sets layer_types"),
    ],
)
def test_a_setting_that_it_does_not_honour_is_declined_by_name(tmp_path, variant, changes, reason):
    with pytest.raises(Unsupported, match=reason):
        ask(tmp_path, *tiny.model(variant, **changes))


@pytest.mark.parametrize(
    ("name", "stored", "reason"),
    [
        ("model.layers.2.mlp.up_proj.bias", ("F32", np.ones(83, np.float32)), "unfamiliar tensor"),
        (NORM, ("I32", np.ones(60, np.int32)), "stored as I32"),
        (NORM, ("F32", np.ones(1, np.float32)), r"is \(1,\), and its config calls for \(60,\)"),
    ],
)
def test_so_is_a_tensor(tmp_path, name, stored, reason):
    config, tensors = tiny.model("llama")
    with pytest.raises(Unsupported, match=reason) as declined:
        ask(tmp_path, config, tensors | {name: stored})
    assert name in str(declined.value)


@pytest.mark.parametrize(("option", "value"), [("dtype", "bfloat16"), ("cache_bits", 16)])
def test_and_an_option(tmp_path, option, value):
    with pytest.raises(Unsupported, match=f"^{option} is"):
        ask(tmp_path, *tiny.model("llama"), **{option: value})


def test_a_shard_needs_only_its_own_tensors(tmp_path):
    config, tensors = tiny.model("tied")
    model = read_architecture(Checkpoint(tiny.write(tmp_path, config, tensors)))
    assert set(model.shapes(range(1, 3))) == {name for name in tensors if ".1." in name or ".2." in name}
    ends = {"model.embed_tokens.weight", "model.norm.weight"}
    assert set(model.shapes(range(3, 4))) == {name for name in tensors if ".3." in name} | ends
