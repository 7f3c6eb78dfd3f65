"""What the families beyond Llama do differently: at the sites, in a tensor split, and when quantised."""

import numpy as np
import pytest
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from numpy.testing import assert_allclose, assert_array_equal

import exo_jupyter as exo
from exo_jupyter.conformance.checkpoints import write_tokenizer
from exo_jupyter.engines.base import Segment, TensorShare
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.model_spec import Portion
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.runtime.vitals import Vitals
from tests.engines.cpu import driver, tiny
from tests.engines.cpu.tiny import decline_reason
from tests.engines.mlx.conftest import _no_kernel_compiler  # noqa: F401
from tests.rank.distributed.tensor_parallel.tour import Case, tour
from tests.support.memory_transport import MemoryTransport
from tests.support.ranks import in_threads

VARIANTS = ("gemma2", "gemma3", "granite", "neox", "neox-serial", "olmo2", "phi3")
PHI3_CODE = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModel": "modeling_phi3.Phi3ForCausalLM"}


def variants(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.exhaustive) for name in VARIANTS]


@pytest.mark.parametrize("variant", variants("gemma2", "granite", "neox"))
def test_sites_edits_caches_and_the_lens_mean_the_same_as_on_mlx(tmp_path, variant):
    folder = str(tiny.write(tmp_path, *tiny.model(variant, num_hidden_layers=2)))
    ours, theirs = (tour(Case(folder, engine, None, 2, []).load(), 2) for engine in ("cpu", "mlx"))
    assert {"attention 1", "attention_output 1", "keys 1", "edited", "lens"} < theirs.keys() <= ours.keys()
    for key in theirs.keys() - {"facts"}:
        assert_allclose(ours[key], theirs[key], rtol=0, atol=driver.TOLERANCE, strict=True, err_msg=key)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tensor_split_gives_transformers_logits(tmp_path, variant):
    heads = 4 if variant.startswith("neox") else 3  # the others have two key-value heads
    portions = [Portion((0, heads), (0, 48), (0, 16)), Portion((heads, 6), (48, 83), (16, 37))]
    case = Case(str(tiny.write(tmp_path, *tiny.model(variant))), "cpu", None, 4, portions)

    def columns(transport):
        engine = case.load(TensorShare(portions[transport.rank], Collectives(transport, Vitals())))
        return engine.forward([Segment(0, 0, tiny.TOKENS, range(len(tiny.TOKENS)))])[0]

    logits = np.hstack(in_threads(columns, MemoryTransport.group(2, "tensor")))
    assert driver.error_from_reference(variant, logits) < driver.TOLERANCE


@pytest.mark.parametrize("variant", variants("neox", "phi3"))
def test_bits_give_the_weights_that_mlx_lm_saves(tmp_path, variant):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    whole_heads = {"rope_scaling": None, "partial_rotary_factor": 0.5} if variant == "phi3" else {}
    gemma = {"head_dim": 32} if variant.startswith("gemma") else {}
    source = tiny.write(tmp_path / "plain", *tiny.model(variant, **sizes, **whole_heads, **gemma))
    model, config = quantize_model(*load_model(source), 64, 8)
    save_model(folder := tmp_path / "packed", model)
    save_config(config, folder / "config.json")

    def logits(folder, bits=None):
        return driver.logits([driver.load(folder, dtype="float32", bits=bits)], tiny.TOKENS[:24])

    assert_array_equal(logits(folder), logits(source, bits=8))
    assert 1e-3 < np.abs(logits(folder) - logits(source)).max() < 0.3


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("gemma2", {"hidden_act": "gelu", "sliding_window_size": 4096}),
        ("gemma3", {"attn_logit_softcapping": 0.1}),
        ("neox", {"rope_theta": 90, "custom_pipelines": {}}),
        ("qwen3-moe", {"use_qk_norm": True, "shared_expert_intermediate_size": 0, "qkv_bias": False}),
        ("phi3", {"auto_map": PHI3_CODE, "full_attn_mod": 1, "interpolate_factor": 1, "mlp_bias": False}),
    ],
)
def test_settings_that_transformers_passes_over_change_nothing(tmp_path, variant, settings):
    engine = driver.load(tiny.write(tmp_path, *tiny.model(variant, **settings)))
    assert driver.error_from_reference(variant, driver.logits([engine])) < driver.TOLERANCE


@pytest.mark.parametrize(
    ("variant", "settings", "reason"),
    [
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("granite", {"partial_rotary_factor": 0.4}, "partial_rotary_factor"),
        ("neox", {"rotary_pct": 0.5}, "partial_rotary_factor"),  # five dimensions
        ("neox", {"head_dim": 16}, "head_dim"),
        ("neox", {"rope_theta": 77}, "rope_theta"),
        ("qwen3-moe", {"use_qk_norm": False}, "use_qk_norm"),
        ("olmo2", {"layer_types": ["sliding_attention"] * 4, "sliding_window": 8}, "layer_types"),
        ("phi3", {"auto_map": {"AutoModel": "modeling_mine.Phi3ForCausalLM"}}, "own model code"),
        ("llama", {"auto_map": PHI3_CODE}, "own model code"),
    ],
)
def test_what_is_not_implemented_is_declined(tmp_path, variant, settings, reason):
    config, tensors = tiny.model(variant)
    assert reason in decline_reason(Checkpoint(tiny.write(tmp_path, config | settings, tensors)), "auto")


@pytest.mark.exhaustive
def test_a_cache_that_mlx_saved_goes_on_here(tmp_path):
    write_tokenizer(folder := tiny.write(tmp_path / "model", *tiny.model("gemma3", vocab_size=320)))
    with exo.load(folder, engine="mlx", dtype="float32") as model:
        model.prefill(tiny.TOKENS[:40]).save(tmp_path / "cache")  # past the windows
    with exo.load(folder, ranks=2) as model:
        assert [rank.engine for rank in model.ranks] == ["cpu", "cpu"]
        logits = model.restore(tmp_path / "cache").extend(tiny.TOKENS[40:50], all_logits=True)
        assert_allclose(logits, model.logits(tiny.TOKENS[:50])[40:], rtol=0, atol=driver.TOLERANCE)
