import subprocess
import sys

import numpy as np
import pytest

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cpu.survey import survey
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Structure, Survey
from tests.engines.cpu import tiny
from tests.engines.cpu.tiny import decline_reason
from tests.support.engines import surveyed

_LINEAR = {"rope_type": "linear", "factor": 2.0}


def checkpoint(folder, settings=None, extra=None):
    config, tensors = tiny.model("llama")
    config = {name: value for name, value in (config | (settings or {})).items() if value is not ...}
    return Checkpoint(tiny.write(folder, config, tensors | (extra or {})))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "cohere"}, "cohere"),
        ({"quantization": "gptq"}, "quantised"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"model_file": "model.py"}, "own model code"),
        ({"auto_map": {"AutoModelForCausalLM": "model.Model"}}, "own model code"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"residual_multiplier": 0}, "residual_multiplier"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention"] * 4}, "layer_types"),
        ({"num_key_value_heads": 4}, "evenly"),
    ],
)
def test_a_config_that_is_not_understood_is_declined(tmp_path, settings, reason):
    assert reason in decline_reason(checkpoint(tmp_path, settings), "auto")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"rope_scaling": {"type": "longrope"}}, "short_factor"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": "linear"}, "rope_"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_window"),
        (
            {"rope_theta": ..., "rope_parameters": {"rope_theta": 9}, "rope_scaling": _LINEAR},
            "lose rope_theta",
        ),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "60"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"head_dim": 9}, "odd|even"),
    ],
)
def test_a_config_that_is_not_valid_is_refused_for_every_engine(tmp_path, settings, reason):
    with pytest.raises(LoadError, match=f"({reason}).*Mend its config.json"):
        checkpoint(tmp_path, settings)


@pytest.mark.parametrize(
    ("name", "dtype", "reason"),
    [
        ("model.layers.0.self_attn.q_proj.bias", "F32", "unfamiliar tensor model.layers.0"),
        ("model.layers.4.input_layernorm.weight", "F32", "unfamiliar tensor model.layers.4"),
        ("model.norm.weight", "I32", "stored as I32"),
    ],
)
def test_a_tensor_that_is_not_understood_is_declined(tmp_path, name, dtype, reason):
    extra = {name: (dtype, np.zeros(60, np.float32))}
    assert reason in decline_reason(checkpoint(tmp_path, extra=extra), "auto")


def test_float16_is_declined_but_not_bfloat16(tmp_path):
    assert "float16" in decline_reason(checkpoint(tmp_path), "float16")
    assert decline_reason(checkpoint(tmp_path), "bfloat16") is None


def test_what_changes_no_arithmetic_is_accepted(tmp_path):
    settings = {
        "_name_or_path": "a/b",
        "attention_dropout": 0.1,
        "rope_interleaved": False,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        "transformers.js_config": {"kv_cache_dtype": "float16"},
        "unsloth_fixed": True,
    }
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": ("F32", np.ones(5, np.float32))}
    assert decline_reason(checkpoint(tmp_path, settings, extra), "float32") is None


def test_every_cut_is_legal(tmp_path):
    structure, _ = survey(checkpoint(tmp_path), Survey(str(tmp_path)))
    assert structure == Structure(n_layers=4, vocab_size=37, cuts=(1, 2, 3), plain_cuts=(1, 2, 3))


# The unusual settings. `reference/test_stored.py` has the families as they are published.
_UNUSUAL = {"rope-parameters", "yarn-tuned", "yarn-mscale", "yarn-amplitude", "llama3", "interleaved"}
_UNUSUAL |= {"mistral-window", "mistral-alternating", "qwen2-window", "qwen3-window", "smollm3-window"}
_UNUSUAL |= {"gpt2-prefixed", "gpt2-untied", "neox-serial", "qwen3-moe-alternating", "mixed"}


@pytest.mark.parametrize(
    "variant",
    [pytest.param(name, marks=() if name in _UNUSUAL else pytest.mark.exhaustive) for name in tiny.VARIANTS],
)
def test_the_mlx_engine_also_gives_transformers_logits(tmp_path, variant):
    from tests.engines.cpu import driver
    from tests.engines.mlx.pipeline import load_shards, split_logits

    folder = tiny.write(tmp_path, *tiny.model(variant))
    assert surveyed(folder, "float32", every=True).declined == {}
    steps = [(tiny.TOKENS[a:b], list(range(b - a))) for a, b in [(0, 70), (70, 148), (148, 149), (149, 150)]]
    logits = split_logits(load_shards(folder, [0, 2, 4], dtype="float32"), steps)
    assert driver.error_from_reference(variant, logits) < 10 * driver.TOLERANCE


def test_asking_imports_no_compiler_and_no_mlx():
    script = "import sys, exo_jupyter.engines.cpu.survey; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "exo_jupyter.engines.cpu.spec" in modules
    assert not {"numba", "llvmlite", "mlx"} & {*modules}
